//! A proxy before the tests' registry, which part of a site cannot reach. It counts the downloads of blobs.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::harness::hpc::ACCOUNT;
use crate::harness::{REGISTRY, leftovers, registry};

const CHALLENGE: &str =
    "HTTP/1.1 401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"test\"\r\nContent-Length: 0\r\n\r\n";

/// Whose connections are closed at once.
#[derive(Clone, Copy)]
pub(super) enum Refuse {
    /// All of the site's account but the relay.
    Jobs,
    /// The relay's too.
    Site,
    /// The relay's and the node's.
    AllButJobs,
}

struct State {
    refuse: Refuse,
    /// As in the header `Authorization`.
    login: Option<String>,
    holds_blobs: watch::Sender<bool>,
    downloads: Mutex<BTreeMap<String, usize>>,
}

pub(super) struct Front {
    pub(super) address: String,
    state: Arc<State>,
    _serving: AbortOnDropHandle<()>,
}

impl Front {
    /// `login` is `USER:PASSWORD`.
    pub(super) async fn start(refuse: Refuse, login: Option<&str>) -> Result<Self> {
        registry().await?;
        let (listener, login) = (TcpListener::bind("127.0.0.1:0").await?, login.map(|login| STANDARD.encode(login)));
        let state =
            Arc::new(State { refuse, login, holds_blobs: watch::Sender::new(false), downloads: Mutex::default() });
        let (address, shared) = (listener.local_addr()?.to_string(), state.clone());
        let serving = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(shared.clone().serve(client));
            }
        });
        Ok(Self { address, state, _serving: AbortOnDropHandle::new(serving) })
    }

    pub(super) fn image(&self, name: &str) -> String {
        format!("{}/{name}", self.address)
    }

    /// While this is set, requests for blobs wait.
    pub(super) fn hold_blobs(&self, holds: bool) {
        self.state.holds_blobs.send_replace(holds);
    }

    /// How often each blob has been asked for.
    pub(super) fn downloads(&self) -> Vec<usize> {
        self.state.downloads.lock().unwrap().values().copied().collect()
    }
}

impl State {
    fn admits(&self, client: &TcpStream) -> Result<bool> {
        let ends =
            [client.peer_addr()?, client.local_addr()?].map(|end| format!("0100007F:{:04X}", end.port())).join(" ");
        let sockets = fs::read_to_string("/proc/net/tcp")?;
        let fields: Vec<_> =
            sockets.lines().find(|line| line.contains(&ends)).context("gone")?.split_whitespace().collect();
        let is_the_relays = || {
            let relays = leftovers::processes_with("cmdline", "slurm-relay").into_iter();
            let mut files =
                relays.flat_map(|pid| leftovers::entries(Path::new(&format!("/proc/{}/fd", pid.as_raw_pid()))));
            files.any(|file| file.read_link().is_ok_and(|to| to == Path::new(&format!("socket:[{}]", fields[9]))))
        };
        let is_the_accounts = fields[7] == ACCOUNT.to_string();
        Ok(match self.refuse {
            Refuse::Jobs => !is_the_accounts || is_the_relays(),
            Refuse::Site => !is_the_accounts,
            Refuse::AllButJobs => is_the_accounts && !is_the_relays(),
        })
    }

    async fn serve(self: Arc<Self>, mut client: TcpStream) -> Result<()> {
        ensure!(self.admits(&client)?, "refused");
        let mut server = TcpStream::connect(REGISTRY).await?;
        let ((mut requests, mut to_client), (mut responses, mut to_server)) = (client.split(), server.split());
        let (mut request, mut response) = (vec![0; 1 << 16], vec![0; 1 << 16]);
        loop {
            tokio::select! {
                // A pull's requests have no body, and each is written at once.
                count = requests.read(&mut request) => {
                    let request = &request[..count?];
                    let text = String::from_utf8_lossy(request);
                    ensure!(text.contains(" HTTP/1.1"), "closed, or TLS");
                    if self.login.as_ref().is_some_and(|login| !text.contains(login)) {
                        to_client.write_all(CHALLENGE.as_bytes()).await?;
                        continue;
                    }
                    if let Some((_, digest)) = text.split(' ').nth(1).and_then(|path| path.split_once("/blobs/")) {
                        *self.downloads.lock().unwrap().entry(digest.into()).or_default() += 1;
                        self.holds_blobs.subscribe().wait_for(|holds| !holds).await.map(drop)?;
                    }
                    to_server.write_all(request).await?;
                }
                count = responses.read(&mut response) => {
                    let response = &response[..count?];
                    ensure!(!response.is_empty(), "closed");
                    to_client.write_all(response).await?;
                }
            }
        }
    }
}
