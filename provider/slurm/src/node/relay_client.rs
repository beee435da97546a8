//! Requests to the relay, each with a deadline.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use outrigger_contract::{Error, Result};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::protocol::frames::{self, Channel};
use crate::protocol::requests::Request;

/// Longer than the relay waits for one of Slurm's commands.
pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(150);

pub(super) fn no_answer() -> Error {
    Error::retry("the login host, or its workDir, does not answer")
}

/// The way to a relay. A test can implement it with in-memory streams.
#[async_trait]
pub(super) trait Transport: Send + Sync {
    /// Sends a request on a stream of its own. Dropping the stream ends what the request began.
    async fn open(&self, request: &Request) -> Result<Channel>;
}

#[derive(Clone)]
pub(super) struct RelayClient(Arc<dyn Transport>);

impl RelayClient {
    pub(super) fn new(transport: Arc<dyn Transport>) -> Self {
        Self(transport)
    }

    /// For a request whose responses may take any time.
    pub(super) async fn open(&self, request: &Request) -> Result<Channel> {
        self.0.open(request).await
    }

    /// Sends a request and waits for its first answer.
    pub(super) async fn begin<T: DeserializeOwned>(&self, request: Request) -> Result<(T, Channel)> {
        let exchange = async {
            let mut channel = self.open(&request).await?;
            Ok((frames::receive_result(&mut channel).await?, channel))
        };
        timeout(CALL_TIMEOUT, exchange).await.map_err(|_| no_answer())?
    }

    pub(super) async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        Ok(self.begin(request).await?.0)
    }
}
