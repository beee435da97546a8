//! The account that runs the program, and where it keeps things.

use std::path::PathBuf;
use std::sync::LazyLock;

/// The first answer stands, so ask before entering a user namespace, where any account is root.
pub(crate) fn is_root() -> bool {
    static IS_ROOT: LazyLock<bool> = LazyLock::new(|| rustix::process::geteuid().is_root());
    *IS_ROOT
}

/// `/var/lib` for root, else `~/.local/state`.
pub(crate) fn state_dir() -> PathBuf {
    own_dir("XDG_STATE_HOME", ".local/state").unwrap_or_else(|| "/var/lib".into())
}

/// `/etc` for root, else `~/.config`.
pub(crate) fn config_dir() -> PathBuf {
    own_dir("XDG_CONFIG_HOME", ".config").unwrap_or_else(|| "/etc".into())
}

fn own_dir(name: &str, in_home: &str) -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty() && !is_root()).map(PathBuf::from);
    variable(name).or_else(|| Some(variable("HOME")?.join(in_home)))
}
