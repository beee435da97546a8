//! The rules of a test site: accounting in MariaDB, and a submit filter.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use tokio::net::TcpStream;

use super::hpc::tool;
use super::{Launch, Program, free_port, log_file, output};

const FILTER: &str = r#"
function slurm_job_submit(job, partitions, uid)
    if job.min_mem_per_node ~= nil and job.min_mem_per_node ~= slurm.NO_VAL64 then
        slurm.log_user("--mem is only for the QOS standby")
        return slurm.ERROR
    end
    return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, uid) return slurm.SUCCESS end
"#;
const SMALL: [&str; 3] = ["--innodb-buffer-pool-size=16M", "--innodb-log-file-size=8M", "--innodb-flush-method=nosync"];

/// Adds the rules to the site in `folder`, and starts its database. Returns that, and the port for slurmdbd.
pub(super) async fn prepare(folder: &Path) -> Result<(Program, u16)> {
    let (dir, database_port, port) = (folder.display(), free_port(), free_port());
    let lines = |words: String| words.split_whitespace().flat_map(|word| [word, "\n"]).collect::<String>();
    let controller = format!(
        "AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=127.0.0.1 AccountingStoragePort={port}
        AccountingStoragePass={dir}/munge.sock AccountingStorageEnforce=associations,limits JobSubmitPlugins=lua"
    );
    fs::File::options().append(true).open(folder.join("slurm.conf"))?.write_all(lines(controller).as_bytes())?;
    let own = format!(
        "DbdHost=localhost DbdPort={port} SlurmUser=root PidFile={dir}/slurmdbd.pid AuthInfo=socket={dir}/munge.sock
        StorageType=accounting_storage/mysql StorageHost=127.0.0.1 StoragePort={database_port} StorageUser=root"
    );
    fs::write(folder.join("slurmdbd.conf"), lines(own))?;
    fs::set_permissions(folder.join("slurmdbd.conf"), Permissions::from_mode(0o600))?;
    fs::write(folder.join("job_submit.lua"), FILTER)?;

    let data = format!("--datadir={dir}/database");
    let common = [&["--no-defaults", &data, "--skip-name-resolve"], &SMALL[..]].concat();
    output(&fs::canonicalize(tool("mariadb-install-db"))?.to_string_lossy(), &[&common[..], &["--force"]].concat())
        .await?;
    let launch =
        Launch::new(tool("mariadbd"), log_file("mariadbd")).args(common).args(["--user=root", "--skip-grant-tables"]);
    let launch = launch.flag("bind-address", "127.0.0.1").flag("port", database_port.to_string());
    let database = launch.flag("socket", folder.join("database.sock")).start().await?;
    listens(&database, database_port).await?;
    Ok((database, port))
}

pub(super) async fn listens(program: &Program, port: u16) -> Result<()> {
    Program::wait_until(&[program], async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await
}
