//! An ordinary user's account with subordinate ids, for tests that run as root.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::json;

use super::{BINARY, Backend, Cluster, Finished, Launch, NodeBuilder, Shared, log_file, output, piped, scratch};

/// Debian and Ubuntu have this user, which `newuidmap` needs, and no other test uses it.
const USER: &str = "news";
pub(crate) const UID: u32 = 9;
/// The machine's id for id 1 in a container.
pub(crate) const FIRST_SUBORDINATE_ID: u32 = 200_000;

/// A home folder of its own, and a way to run the program under test as the user.
pub(crate) struct Account {
    pub(crate) home: PathBuf,
    /// What follows `setpriv`.
    words: Vec<String>,
}

/// Gives the user its ids on the tests' machine, and returns a path at which it can run the program.
async fn prepare_machine() -> Result<String> {
    let folder = scratch("account");
    fs::set_permissions(folder.join(".."), Permissions::from_mode(0o755))?;
    let script = format!(
        r#"cd "$0"; echo {USER}:{FIRST_SUBORDINATE_ID}:65536 >ids; touch outrigger
        mount --bind ids /etc/subuid; mount --bind ids /etc/subgid; mount --bind "$1" outrigger"#
    );
    output("sh", &["-ec", &script, &folder.display().to_string(), *BINARY]).await?;
    Ok(folder.join("outrigger").display().to_string())
}

impl Account {
    pub(crate) async fn new() -> Result<Self> {
        static PROGRAM: Shared<String> = Shared::new();
        let (program, home) = (PROGRAM.get(prepare_machine()).await?, scratch("home"));
        chown(&home, Some(UID), Some(UID))?;
        let ids = format!("--reuid={UID} --regid={UID} --clear-groups --pdeathsig=KILL env -i PATH=/usr/bin:/bin");
        let mut words: Vec<_> = ids.split(' ').map(String::from).collect();
        words.extend([format!("HOME={}", home.display()), program.clone()]);
        Ok(Self { home, words })
    }

    pub(crate) fn with_variable(mut self, name: &str, value: &str) -> Self {
        self.words.insert(self.words.len() - 1, format!("{name}={value}"));
        self
    }

    /// Runs the program to its end.
    pub(crate) async fn run(&self, args: &[&str]) -> Result<Finished> {
        Finished::of(piped("setpriv").args(&self.words).args(args), b"").await
    }

    pub(crate) fn launch(&self, args: &[&str]) -> Launch {
        Launch::new("setpriv", log_file("account")).args(&self.words).args(args)
    }

    /// A `local` node whose pods have only loopback. Nodes of one name share their root folder.
    pub(crate) async fn node<'a>(&self, cluster: &'a Cluster, name: &str) -> Result<NodeBuilder<'a>> {
        let at = |file: &str| self.home.join(file).display().to_string();
        fs::write(at("kubeconfig"), cluster.user(&format!("system:node:{name}"), "system:nodes")?.flattened().await?)?;
        fs::write(at("ca.crt"), fs::read(&cluster.ca_file)?)?;
        let node = cluster.node(Backend::Local).name(name).program(Path::new("setpriv"));
        Ok(node
            .leading(&Vec::from_iter(self.words.iter().map(String::as_str)))
            .flag(format!("--root-dir={}", at(name)))
            .flag(format!("--kubeconfig={}", at("kubeconfig")))
            .flag(format!("--client-ca-file={}", at("ca.crt")))
            .setting("network", json!("none")))
    }
}
