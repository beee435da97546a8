//! Replies that are written as the caller reads them, since a fleet's may be hundreds of megabytes long.

use std::convert::Infallible;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures::stream;
use http::header::CONTENT_TYPE;
use serde::Serialize;

const CHUNK_BYTES: usize = 64 << 10;
/// Empty pieces take time too.
const CHUNK_PIECES: usize = 256;

/// Lets other tasks run between chunks.
pub(crate) fn reply(content_type: &'static str, pieces: impl Iterator<Item = String> + Send + 'static) -> Response {
    let chunks = stream::unfold(pieces.fuse(), async |mut pieces| {
        tokio::task::yield_now().await;
        let mut chunk = pieces.next()?;
        for piece in pieces.by_ref().take(CHUNK_PIECES) {
            chunk += &piece;
            if chunk.len() >= CHUNK_BYTES {
                break;
            }
        }
        Some((Ok::<_, Infallible>(chunk), pieces))
    });
    ([(CONTENT_TYPE, content_type)], Body::from_stream(chunks)).into_response()
}

/// A JSON object whose last field is a list. `head` ends with that field's colon, and a `None` adds no item.
pub(crate) fn json_list<T: Serialize + 'static>(
    head: String,
    items: impl Iterator<Item = Option<T>> + Send + 'static,
) -> Response {
    let mut separator = "";
    let items = items.map(move |item| match item.and_then(|item| serde_json::to_string(&item).ok()) {
        Some(item) => format!("{}{item}", std::mem::replace(&mut separator, ",")),
        None => String::new(),
    });
    reply("application/json", [head + "["].into_iter().chain(items).chain(["]}".to_owned()]))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures::StreamExt;

    use super::*;

    #[tokio::test]
    async fn items_are_made_only_as_they_are_read() {
        let made = Arc::new(AtomicUsize::new(0));
        let counter = made.clone();
        let items = (0..10_000).map(move |number| {
            counter.fetch_add(1, Ordering::Relaxed);
            (number % 2 == 1).then(|| "a".repeat(1000))
        });
        let mut chunks = json_list(r#"{"items":"#.into(), items).into_body().into_data_stream();
        let mut text = chunks.next().await.unwrap().unwrap().to_vec();
        assert!(made.load(Ordering::Relaxed) < 200);
        while let Some(chunk) = chunks.next().await {
            text.extend(chunk.unwrap());
        }
        let list: serde_json::Value = serde_json::from_slice(&text).unwrap();
        assert_eq!(list["items"].as_array().unwrap().len(), 5000);
    }
}
