//! Reads a container's seccomp profile of type `Localhost`.

use std::io;
use std::path::{Component, Path};

use outrigger_contract::k8s::Container;
use outrigger_contract::{Error, Result};
use outrigger_fs::blocking;

use crate::linux::seccomp;
use crate::node::settings::Settings;

const MAX_BYTES: u64 = 1 << 20;

/// The profile as [`Program::seccomp_filter`](crate::protocol::Program). A privileged container has none.
pub(super) async fn load(settings: &Settings, container: &Container) -> Result<Vec<(u16, u8, u8, u32)>> {
    let context = container.security_context.as_ref().filter(|context| context.privileged != Some(true));
    let profile = context.and_then(|it| it.seccomp_profile.as_ref()).filter(|profile| profile.type_ == "Localhost");
    let Some(name) = profile.map(|it| it.localhost_profile.clone().unwrap_or_default()) else { return Ok(Vec::new()) };
    let folder = settings.seccomp_profile_dir.clone();
    let path = folder.join(&name);
    blocking(move || compile(&folder, Path::new(&name))).await.map_err(|error| {
        let message = format!("cannot load seccomp profile {path:?}, in the node's seccompProfileDir: {error}");
        Error::retry(message).with_reason("CreateContainerError").with_source(error)
    })
}

#[expect(clippy::disallowed_methods, reason = "called through `blocking`")]
fn compile(folder: &Path, name: &Path) -> io::Result<Vec<(u16, u8, u8, u32)>> {
    // The API server checks this too, but a manifest may come from a file.
    if !name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(io::Error::other("localhostProfile must be a relative path without .."));
    }
    let path = folder.join(name);
    if !path.metadata().map(|file| file.is_file() && file.len() <= MAX_BYTES)? {
        return Err(io::Error::other("it is not a file of at most 1 MiB"));
    }
    let program = seccomp::compile_profile(&outrigger_image::json::from_slice(&std::fs::read(path)?)?)?;
    Ok(program.into_iter().map(|it| (it.code, it.jt, it.jf, it.k)).collect())
}
