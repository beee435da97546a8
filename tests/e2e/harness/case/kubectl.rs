//! Reaching into pods, with the `kubectl` on PATH.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use http::Method;
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::{Case, within};

/// How a command ended.
#[derive(Debug, Serialize)]
pub(crate) struct Finished {
    pub(crate) code: Option<i32>,
    pub(crate) out: String,
    pub(crate) err: String,
    /// Standard output, byte for byte.
    #[serde(skip)]
    pub(crate) bytes: Vec<u8>,
}

impl Finished {
    /// Runs a command whose streams are pipes to its end, feeding it `input`.
    pub(crate) async fn of(command: &mut Command, input: &[u8]) -> Result<Self> {
        let mut child = command.spawn().with_context(|| format!("cannot start {command:?}"))?;
        let mut stdin = child.stdin.take().context("standard input is no pipe")?;
        // A command may end without reading its input.
        let feeding = async move { stdin.write_all(input).await.ok() };
        let running = async { tokio::join!(feeding, child.wait_with_output()).1 };
        let output = within(&format!("{:?}", command.as_std()), running).await??;
        Ok(Self {
            code: output.status.code(),
            out: String::from_utf8_lossy(&output.stdout).into_owned(),
            err: String::from_utf8_lossy(&output.stderr).into_owned(),
            bytes: output.stdout,
        })
    }

    /// Standard output, if the command succeeded.
    pub(crate) fn success(self) -> Result<String> {
        ensure!(self.code == Some(0), "the command ended with {:?}: {}{}", self.code, self.out, self.err);
        Ok(self.out)
    }
}

impl Case {
    /// `kubectl` in the namespace, with pipes for streams. Dropping its child kills it.
    pub(crate) fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.arg("--kubeconfig").arg(&self.target.kubeconfig).args(["--namespace", &self.namespace]);
        command.arg("--cache-dir").arg(concat!(env!("CARGO_TARGET_TMPDIR"), "/kubectl")).args(args);
        command.env("NO_PROXY", "*").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.kill_on_drop(true);
        command
    }

    /// Applies a file of `examples/` with the test image, this node, and a StorageClass of the test's own.
    pub(crate) async fn apply_example(&self, file: &str) -> Result<()> {
        let manifest = std::fs::read_to_string(format!("{}/examples/{file}", env!("CARGO_MANIFEST_DIR")))?
            .replace("image: busybox", &format!("image: {}", self.image("busybox:1")))
            .replace("type: virtual-kubelet", &format!("kubernetes.io/hostname: {}", self.target.node))
            .replace("outrigger-local", &self.namespace);
        Finished::of(&mut self.command(&["apply", "--validate=false", "-f", "-"]), manifest.as_bytes())
            .await?
            .success()
            .map(drop)
    }

    pub(crate) async fn kubectl(&self, args: &[&str]) -> Result<Finished> {
        Finished::of(&mut self.command(args), b"").await
    }

    /// The output of a script that must succeed, run in the container `main`.
    pub(crate) async fn exec(&self, pod: &str, script: &str) -> Result<String> {
        self.exec_in(pod, "main", script).await
    }

    pub(crate) async fn exec_in(&self, pod: &str, container: &str, script: &str) -> Result<String> {
        let finished = self.kubectl(&["exec", pod, "-c", container, "--", "sh", "-c", script]).await?;
        finished.success().with_context(|| format!("{script:?} in {pod}/{container}"))
    }

    /// A container's whole log, straight from the API server.
    pub(crate) async fn log(&self, pod: &str, container: &str) -> Result<String> {
        self.request(Method::GET, &format!("pods/{pod}/log?container={container}"), None).await
    }

    /// The output of `kubectl logs POD FLAGS`, which must succeed.
    pub(crate) async fn logs(&self, pod: &str, flags: &[&str]) -> Result<String> {
        self.kubectl(&[&["logs", pod], flags].concat()).await?.success()
    }
}
