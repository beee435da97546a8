//! Watches that never end, and back off after a failure.

use std::fmt::Debug;
use std::time::Duration;

use futures::{Stream, StreamExt};
use kube::runtime::watcher;
use kube::{Api, Resource};
use outrigger_contract::{Error, Result};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::explain;
use super::retry::Backoff;

/// Lists and watches without end. After each failure, which is passed on, it pauses before it tries again.
///
/// A failure prints as one line, and has the watcher's error as its source.
pub(crate) fn watch<K>(
    api: Api<K>,
    config: watcher::Config,
) -> impl Stream<Item = Result<watcher::Event<K>>> + Send + Unpin + use<K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let start = (watcher(api, config).boxed(), Backoff::api(), None::<Instant>, false);
    futures::stream::unfold(start, |(mut events, mut backoff, failed_at, must_pause)| async move {
        if must_pause {
            backoff.pause().await;
        }
        match events.next().await? {
            Ok(event) => Some((Ok(event), (events, backoff, failed_at, false))),
            Err(error) => {
                // An event does not reset the back-off, since a list that keeps failing yields events too.
                if failed_at.is_some_and(|at| at.elapsed() > Duration::from_secs(60)) {
                    backoff.reset();
                }
                let error = Error::retry(explain(&error)).with_source(error);
                Some((Err(error), (events, backoff, Some(Instant::now()), true)))
            }
        }
    })
    .boxed()
}

/// As [`watch`], but a failure is logged with `remedy` and not passed on. A repeated message is logged once.
pub(crate) fn watch_logging_errors<K>(
    api: Api<K>,
    config: watcher::Config,
    remedy: Option<&'static str>,
) -> impl Stream<Item = watcher::Event<K>> + Send + Unpin + use<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut last_failure = None;
    watch(api, config).filter_map(move |event| {
        match &event {
            Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => {}
            Ok(_) => last_failure = None,
            Err(error) if last_failure.as_ref() == Some(error) => {}
            Err(error) => {
                tracing::warn!("cannot watch {}: {error}; {}", K::plural(&()), remedy.unwrap_or("trying again"));
                last_failure = Some(error.clone());
            }
        }
        std::future::ready(event.ok())
    })
}

/// The object of one name as it changes: `None` while there is none.
pub(crate) fn watch_one<K>(api: Api<K>, name: &str) -> impl Stream<Item = Result<Option<K>>> + Send + use<K>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut listed = None;
    watch(api, watcher::Config::default().fields(&format!("metadata.name={name}"))).filter_map(move |event| {
        std::future::ready(match event {
            Ok(watcher::Event::Init) => {
                listed = None;
                None
            }
            Ok(watcher::Event::InitApply(object)) => {
                listed = Some(object);
                None
            }
            Ok(watcher::Event::InitDone) => Some(Ok(listed.take())),
            Ok(watcher::Event::Apply(object)) => Some(Ok(Some(object))),
            Ok(watcher::Event::Delete(_)) => Some(Ok(None)),
            Err(error) => Some(Err(error)),
        })
    })
}
