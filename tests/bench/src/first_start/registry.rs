//! Serves one image at a time from memory, so that the registry takes next to nothing from the nodes.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::{StatusCode, Uri};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::image::{MANIFEST_TYPE, Variant};

/// The parts of each blob, by its digest.
type Blobs = HashMap<String, Vec<Bytes>>;

pub(super) struct Registry {
    port: u16,
    blobs: Arc<Mutex<Blobs>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl Registry {
    pub(super) async fn start() -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (port, blobs) = (listener.local_addr()?.port(), Arc::<Mutex<Blobs>>::default());
        let served = blobs.clone();
        let router = axum::Router::new().fallback(async move |uri: Uri| answer(&served.lock(), uri.path()));
        let _server = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, router).into_future()));
        Ok(Self { port, blobs, _server })
    }

    /// Returns the image's name. Nodes pull from `localhost` without TLS.
    pub(super) fn publish(&self, variant: Variant) -> String {
        *self.blobs.lock() = variant.blobs;
        format!("localhost:{}/outrigger-bench@{}", self.port, variant.digest)
    }
}

fn answer(blobs: &Blobs, path: &str) -> Response {
    let Some((digest, parts)) = path.rsplit('/').next().and_then(|digest| blobs.get_key_value(digest)) else {
        return if path == "/v2/" { StatusCode::OK } else { StatusCode::NOT_FOUND }.into_response();
    };
    let kind = if path.contains("/manifests/") { MANIFEST_TYPE } else { "application/octet-stream" };
    let length = parts.iter().map(Bytes::len).sum::<usize>().to_string();
    let headers = [("content-type", kind), ("content-length", &length), ("docker-content-digest", digest)];
    (headers, Body::from_stream(futures::stream::iter(parts.clone().into_iter().map(Ok::<_, Infallible>))))
        .into_response()
}
