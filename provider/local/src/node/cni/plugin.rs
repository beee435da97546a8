//! One run of one plugin.

use std::io;
use std::path::Path;
use std::process::{Output, Stdio};
use std::time::Duration;

use outrigger_contract::{Error, Result};
use rustix::process::Pid;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use super::network::Plugin;
use super::{Attachment, INTERFACE};
use crate::linux::process_group::KillGroupOnDrop;

/// Plugins that ask a cloud for an address can take tens of seconds.
const TIMEOUT: Duration = Duration::from_secs(120);
/// Of each output stream. The rest is read and dropped.
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const MAX_MESSAGE_CHARS: usize = 1024;

/// Runs `verb` and returns what the plugin printed. Dropping this kills the plugin and its children.
pub(super) async fn run(
    attachment: &Attachment,
    plugin: &Plugin,
    verb: &str,
    netns: Option<&Path>,
    previous: Option<&Value>,
) -> Result<Vec<u8>> {
    let Attachment { pod, network, bin_dir, port_mappings, .. } = attachment;
    let mut input = json!(plugin);
    input["name"] = json!(network.name);
    input["cniVersion"] = json!(network.cni_version);
    if let Some(previous) = previous {
        input["prevResult"] = previous.clone();
    }
    if plugin.maps_ports() && !port_mappings.is_empty() {
        input["runtimeConfig"] = json!({"portMappings": port_mappings});
    }
    let (namespace, name, uid) = (&pod.namespace, &pod.name, &pod.uid);
    let mut command = Command::new(bin_dir.join(&plugin.program));
    command
        .env("CNI_COMMAND", verb)
        .env("CNI_CONTAINERID", uid.as_str())
        .env("CNI_NETNS", netns.unwrap_or(Path::new("")))
        .env("CNI_IFNAME", INTERFACE)
        .env("CNI_PATH", bin_dir)
        .env(
            "CNI_ARGS",
            format!(
                "IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};\
                 K8S_POD_INFRA_CONTAINER_ID={uid};K8S_POD_UID={uid}"
            ),
        );
    let cause = match tokio::time::timeout(TIMEOUT, round_trip(command, input.to_string())).await {
        Ok(Ok(output)) if output.status.success() => return Ok(output.stdout),
        Ok(Ok(output)) => failure_message(&output).chars().take(MAX_MESSAGE_CHARS).collect(),
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no answer within {} s", TIMEOUT.as_secs()),
    };
    Err(Error::retry(format!("CNI plugin {:?} of network {:?} failed ({verb}): {cause}", plugin.program, network.name)))
}

async fn round_trip(mut command: Command, input: String) -> io::Result<Output> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.process_group(0).spawn()?;
    // Before the plugin has its input, without which it does nothing.
    let leader = child.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
    let group = leader.map(KillGroupOnDrop::new).transpose()?;
    let stdin = child.stdin.take();
    let send = async move {
        if let Some(mut stdin) = stdin {
            // A plugin that ends without reading has its own reason to tell.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
    };
    let ((), stdout, stderr) = tokio::join!(send, drain(child.stdout.take()), drain(child.stderr.take()));
    let status = child.wait().await?;
    // A plugin that has ended may have meant to leave a daemon.
    group.map(KillGroupOnDrop::disarm).transpose()?;
    Ok(Output { status, stdout: stdout?, stderr: stderr? })
}

async fn drain(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut kept = Vec::new();
    if let Some(mut pipe) = pipe {
        (&mut pipe).take(MAX_OUTPUT_BYTES).read_to_end(&mut kept).await?;
        tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
    }
    Ok(kept)
}

fn failure_message(output: &Output) -> String {
    let error: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    match (error["msg"].as_str(), error["details"].as_str()) {
        (Some(message), Some(details)) if !details.is_empty() => format!("{message}; {details}"),
        (Some(message), _) => message.to_owned(),
        (None, _) => format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim()),
    }
}
