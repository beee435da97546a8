"""Builds the layer of the nginx and PostgreSQL test images: `servers.py FOLDER` leaves `layer.tar.gz` there,
and the ids of the user `postgres` in a file of that name.

It needs root. Like those of the usual images, the entry points start as root, chown their data and switch user.
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from debian import bootstrap, build_layer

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
COMMON = "/etc/postgresql-common"
NO_CLUSTER = f"mkdir -p {COMMON}; echo create_main_cluster = false >{COMMON}/createcluster.conf"
SOCKETS = "install -d -m 3777 -o postgres -g postgres /run/postgresql"


def build(folder: Path, root: Path) -> None:
    hook = f"--essential-hook=chroot \"$1\" sh -ec '{NO_CLUSTER}'"
    bootstrap(root, ["nginx", "passwd", "postgresql"], [hook, "--dpkgopt=force-confold"])
    for name, script in (("start-nginx", NGINX), ("start-postgres", POSTGRES)):
        (root / "usr/bin" / name).write_text(script)
        (root / "usr/bin" / name).chmod(0o755)
    ids = subprocess.check_output(["chroot", root, "sh", "-ec", f"{SOCKETS}; {IDS}"], text=True)
    (folder / "postgres").write_text(ids)


if __name__ == "__main__":
    build_layer(Path(sys.argv[1]), build)
