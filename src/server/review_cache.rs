//! A cache with a lifetime for each entry, for the results of reviews.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

/// metrics-server needs one answer for each node of a fleet, and half of the entries may be dropped early.
const CAPACITY: usize = 20_480;

type Entry<V> = Arc<OnceCell<(V, Instant)>>;

/// A bounded cache in which callers who ask the same at once share one fetch. Errors are not kept.
pub(super) struct Cache<K, V>(Mutex<HashMap<K, Entry<V>>>);

impl<K: Eq + Hash, V: Clone> Cache<K, V> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    /// `fetch` gives the value and how long it holds.
    pub(super) async fn get<E>(&self, key: K, fetch: impl Future<Output = Result<(V, Duration), E>>) -> Result<V, E> {
        let entry = self.entry(key);
        let fetch = async || fetch.await.map(|(value, lifetime)| (value, Instant::now() + lifetime));
        Ok(entry.get_or_try_init(fetch).await?.0.clone())
    }

    fn entry(&self, key: K) -> Entry<V> {
        let is_stale = |entry: &Entry<V>| entry.get().is_some_and(|(_, expiry)| *expiry <= Instant::now());
        let mut entries = self.0.lock();
        if entries.len() >= CAPACITY {
            entries.retain(|_, entry| !is_stale(entry));
            // A sweep that frees little would be repeated on every call.
            if entries.len() > CAPACITY / 2 {
                entries.clear();
            }
        }
        let entry = entries.entry(key).or_default();
        if is_stale(entry) {
            *entry = Entry::default();
        }
        entry.clone()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    async fn slowly(value: u32) -> Result<(u32, Duration), ()> {
        sleep(Duration::from_secs(1)).await;
        Ok((value, MINUTE))
    }

    #[tokio::test(start_paused = true)]
    async fn an_answer_is_shared_until_it_expires() {
        let cache = Cache::new();
        assert_eq!(tokio::join!(cache.get("a", slowly(1)), cache.get("a", slowly(2))), (Ok(1), Ok(1)));
        sleep(MINUTE / 2).await;
        assert_eq!(cache.get("a", slowly(3)).await, Ok(1));
        sleep(MINUTE / 2).await;
        assert_eq!(cache.get("a", slowly(4)).await, Ok(4));
    }

    #[tokio::test(start_paused = true)]
    async fn neither_an_error_nor_an_expired_answer_is_served() {
        let cache = Cache::new();
        assert_eq!(cache.get("a", slowly(1)).await, Ok(1));
        sleep(MINUTE).await;
        assert_eq!(cache.get("a", async { Err(()) }).await, Err(()));
        assert_eq!(cache.get("a", slowly(2)).await, Ok(2));
    }

    #[tokio::test]
    async fn ever_new_keys_do_not_make_it_grow() {
        let cache = Cache::new();
        for key in 0..3 * CAPACITY {
            cache.get(key, async { Ok::<_, ()>(((), MINUTE)) }).await.unwrap();
            assert!(cache.0.lock().len() <= CAPACITY);
        }
    }
}
