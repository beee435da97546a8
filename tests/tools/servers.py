"""Builds the layer of the nginx and PostgreSQL test images: `servers.py FOLDER` leaves `layer.tar.gz` there,
and the ids of the user `postgres` in a file of that name.

It needs root. Like those of the usual images, the entry points start as root, chown their data and switch user.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from debian import bootstrap

NGINX = """\
#!/bin/sh -e
mkdir -p /var/cache/nginx
chown -R www-data:www-data /var/cache/nginx
echo served by nginx >/var/www/html/index.html
sed -i '/\\[::\\]/d' /etc/nginx/sites-available/default
exec nginx -g 'daemon off;'
"""
POSTGRES = """\
#!/bin/sh -e
export PGDATA=/var/lib/postgresql/data/cluster PATH="$(echo /usr/lib/postgresql/*/bin):$PATH"
mkdir -p $PGDATA
if [ "$(id -u)" = 0 ]; then
    chown -R postgres:postgres $PGDATA
    exec setpriv --reuid=postgres --regid=postgres --init-groups "$0"
fi
test -s $PGDATA/PG_VERSION || initdb --no-sync --locale=C --auth=trust
exec postgres -c jit=off -c fsync=off -c shared_buffers=16MB -c ssl=off
"""
IDS = "id -u postgres; id -g postgres"
NO_CLUSTER = "mkdir -p /etc/postgresql-common; echo create_main_cluster = false >/etc/postgresql-common/createcluster.conf"
# Large, and used by neither server here.
LEFT_OUT = ["./dev/*", "./usr/share/doc", "./usr/share/man", "./usr/share/locale", "./usr/share/i18n", "./usr/share/perl"]
LEFT_OUT += ["libLLVM*", "libz3*", "libperl*", "bitcode", "gconv", "./usr/lib/*/perl", "./var/cache/*"]


def build(folder: Path, root: Path) -> None:
    hook = f"--essential-hook=chroot \"$1\" sh -ec '{NO_CLUSTER}'"
    bootstrap(root, ["nginx", "passwd", "postgresql"], [hook, "--dpkgopt=force-confold"])
    for name, script in (("start-nginx", NGINX), ("start-postgres", POSTGRES)):
        (root / "usr/bin" / name).write_text(script)
        (root / "usr/bin" / name).chmod(0o755)
    excluded = [f"--exclude={pattern}" for pattern in LEFT_OUT]
    packed = ["--use-compress-program=gzip -1", "--numeric-owner", "-cf", folder / "layer.tar.gz"]
    subprocess.run(["tar", "-C", root, *excluded, *packed, "."], check=True)
    (folder / "postgres").write_text(subprocess.check_output(["chroot", root, "sh", "-c", IDS], text=True))


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination) as temporary:
        build(destination, Path(temporary) / "root")
