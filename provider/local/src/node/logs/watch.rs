//! Wakes followers when their log changes. All share one inotify instance: a user may have only 128.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::sync::Notify;

/// How often a follower looks when the machine has no inotify instance or watch to spare.
const FALLBACK_PERIOD: Duration = Duration::from_millis(250);

static WATCHER: Mutex<Watcher> = Mutex::new(Watcher { inotify: None, folders: BTreeMap::new() });

struct Watcher {
    inotify: Option<Arc<OwnedFd>>,
    /// By watch descriptor. The folder is watched because rotation replaces the file.
    folders: BTreeMap<i32, Vec<Arc<Follower>>>,
}

struct Follower {
    file_name: OsString,
    changed: Notify,
}

/// A subscription to the changes of one log.
pub(super) struct Changes(Option<(i32, Arc<Follower>)>);

impl Changes {
    pub(super) fn of(path: &Path) -> Self {
        let subscribed = WATCHER.lock().subscribe(path);
        Self(subscribed.inspect_err(|error| tracing::debug!(%error, ?path, "following a log by polling")).ok())
    }

    /// Returns once the log may have changed since the last call.
    pub(super) async fn next(&self) {
        match &self.0 {
            Some((_, follower)) => follower.changed.notified().await,
            None => tokio::time::sleep(FALLBACK_PERIOD).await,
        }
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        if let Some((folder, follower)) = &self.0 {
            WATCHER.lock().unsubscribe(*folder, follower);
        }
    }
}

impl Watcher {
    fn subscribe(&mut self, path: &Path) -> io::Result<(i32, Arc<Follower>)> {
        let (folder, file_name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let inotify = match &self.inotify {
            Some(inotify) => inotify,
            None => self.inotify.insert(start()?),
        };
        let folder = inotify::add_watch(inotify, folder, WatchFlags::MODIFY)?;
        let follower = Arc::new(Follower { file_name: file_name.to_owned(), changed: Notify::new() });
        self.folders.entry(folder).or_default().push(follower.clone());
        Ok((folder, follower))
    }

    fn unsubscribe(&mut self, folder: i32, follower: &Arc<Follower>) {
        let (Some(inotify), Some(followers)) = (&self.inotify, self.folders.get_mut(&folder)) else { return };
        followers.retain(|other| !Arc::ptr_eq(other, follower));
        if followers.is_empty() {
            self.folders.remove(&folder);
            // Fails if the folder is gone, and the watch with it.
            let _ = inotify::remove_watch(inotify, folder);
        }
    }

    fn wake(&self, event: &inotify::Event<'_>) {
        if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
            self.folders.values().flatten().for_each(|follower| follower.changed.notify_one());
        }
        for follower in self.folders.get(&event.wd()).into_iter().flatten() {
            if event.file_name().is_some_and(|name| name.to_bytes() == follower.file_name.as_bytes()) {
                follower.changed.notify_one();
            }
        }
    }
}

/// The instance is read by a thread, because a task would end with the runtime of whoever followed first.
fn start() -> io::Result<Arc<OwnedFd>> {
    let inotify = Arc::new(inotify::init(CreateFlags::CLOEXEC)?);
    let shared = inotify.clone();
    std::thread::Builder::new().name("log-watcher".into()).spawn(move || {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(shared, &mut buffer);
        loop {
            match events.next() {
                Ok(event) => WATCHER.lock().wake(&event),
                Err(Errno::INTR) => {}
                Err(error) => return tracing::error!(%error, "cannot watch logs: followers wait until containers end"),
            }
        }
    })?;
    Ok(inotify)
}
