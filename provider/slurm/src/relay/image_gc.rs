//! Opens the shared image store and collects its unused images. Jobs cannot, since they may end at any moment.

use std::time::{Duration, Instant};

use outrigger_contract::Result;
use outrigger_fs::blocking;
use outrigger_image::{Owners, Store};
use tokio::sync::Mutex;

use crate::protocol::job_settings::JobSettings;

const COLLECT_PERIOD: Duration = Duration::from_secs(300);

/// The store once it has been needed, and when it was last collected.
#[derive(Default)]
pub(super) struct ImageStore(Mutex<Option<(Store, Instant)>>);

impl ImageStore {
    /// Also starts a collection if one is due.
    pub(super) async fn open(&self, settings: JobSettings) -> Result<Store> {
        let mut opened = self.0.lock().await;
        let store = match &*opened {
            Some((store, collected)) if collected.elapsed() < COLLECT_PERIOD => return Ok(store.clone()),
            Some((store, _)) => store.clone(),
            None => {
                blocking(move || Store::open(&settings.image_dir, settings.images, Owners::for_this_process())).await?
            }
        };
        let collector = opened.insert((store.clone(), Instant::now())).0.clone();
        tokio::spawn(async move { collector.collect().await.inspect_err(|error| eprintln!("{error}")) });
        Ok(store)
    }
}
