//! The relay runs on the login host and serves the node's [requests](crate::protocol::requests).
//!
//! It stores nothing of its own, and ends when its standard input closes.

mod handler;
mod images;
mod pod_folders;
mod program_gc;
mod slurm_commands;
mod slurm_output;
mod srun;

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::Empty;
use hyper_util::rt::{TokioExecutor, TokioIo};
use outrigger_contract::Result;
use tokio::io::AsyncWriteExt;

use self::handler::Handler;
use crate::protocol::frames;
use crate::protocol::requests::{CONNECTION_WINDOW, GREETING, MAX_PODS, STREAM_WINDOW, VERSION};

/// One for each pod's watch, and some for calls, logs and sessions.
const MAX_STREAMS: u32 = MAX_PODS + 4096;

pub(crate) async fn run() -> Result<()> {
    let mut output = tokio::io::stdout();
    output.write_all(format!("{GREETING} {VERSION}\n").as_bytes()).await?;
    output.flush().await?;
    let handler = Arc::new(Handler::default());
    let service = hyper::service::service_fn(move |request| {
        let handler = handler.clone();
        tokio::spawn(async move {
            if let Ok(stream) = hyper::upgrade::on(request).await {
                handler.serve(frames::channel(TokioIo::new(stream))).await;
            }
        });
        std::future::ready(Ok::<_, Infallible>(http::Response::new(Empty::<Bytes>::new())))
    });
    let serve = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .max_local_error_reset_streams(None)
        .max_frame_size(frames::PIPE_BYTES as u32)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .serve_connection(TokioIo::new(tokio::io::join(tokio::io::stdin(), output)), service);
    tokio::select! {
        served = serve => served.map_err(frames::connection_error),
        error = program_gc::collect_periodically() => Err(error),
    }
}
