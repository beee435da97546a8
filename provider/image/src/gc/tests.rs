use super::*;
use crate::digest::Digest;
use crate::fixtures::{Blobs, Scratch, pod};
use crate::name::Name;

const HOUR: Duration = Duration::from_secs(3600);

struct Fixture {
    scratch: Scratch,
    disk: StoreDir,
}

impl Fixture {
    fn new() -> Self {
        let scratch = Scratch::new();
        Self { disk: StoreDir::open(&scratch.path(""), crate::Owners::for_this_process()).unwrap(), scratch }
    }

    /// Stores an image on a common base layer, as if it had last been used `hours` ago.
    async fn add(&self, name: &str, imported: bool, hours: u32) -> Record {
        let mut blobs = Blobs::default();
        let image = blobs.image(&["base", &format!("{name}={hours}")]);
        blobs.write_layout(&self.scratch.path(name), image, "");
        let name = Name::parse(&self.scratch.store.import(self.scratch.path(name)).await.unwrap()[0]).unwrap();
        let record = Record { imported, ..self.disk.find(&name).unwrap().unwrap() };
        self.disk.publish(&self.disk.workspace(&[]).unwrap(), &record, &name).unwrap();
        File::open(self.path(&record)).unwrap().set_modified(SystemTime::now() - HOUR * hours).unwrap();
        record
    }

    fn path(&self, record: &Record) -> PathBuf {
        self.disk.images.join(record.key())
    }

    /// Collects, and counts the images, tags and layers that are left.
    fn collect(&self, excess: u64, max_unused: Option<Duration>, later: Duration) -> [usize; 3] {
        collect(&self.disk, excess, max_unused, SystemTime::now() + later).unwrap();
        ["images", "tags", "layers"].map(|folder| self.scratch.count(folder))
    }
}

#[test]
fn collection_begins_at_the_high_threshold_and_aims_at_the_low() {
    let mut settings = Settings::default();
    assert_eq!([160, 150, 0].map(|available| excess(1000, available, &settings)), [0, 50, 200]);
    settings.gc_high_threshold_percent = 100;
    assert_eq!(excess(1000, 0, &settings), 0);
}

#[tokio::test]
async fn the_longest_unused_go_first_and_only_as_many_as_needed() {
    let fixture = Fixture::new();
    let oldest = fixture.add("oldest", false, 9).await;
    for (name, hours) in [("old", 5), ("recent", 1), ("new", 0)] {
        fixture.add(name, false, hours).await;
    }
    assert_eq!(fixture.collect(0, None, Duration::ZERO), [4, 4, 5]);
    assert_eq!(fixture.collect(1, None, Duration::ZERO), [3, 3, 4]);
    assert!(!fixture.path(&oldest).exists());
    assert_eq!(fixture.collect(0, Some(HOUR * 2), Duration::ZERO), [2, 2, 3]);
    assert_eq!(fixture.collect(u64::MAX, None, Duration::ZERO), [1, 1, 2]);
    assert_eq!(fixture.scratch.content("localhost/new").await, ["new=0", "base"]);
}

#[tokio::test]
async fn an_image_stays_while_a_pod_holds_it_or_an_import_names_it() {
    let fixture = Fixture::new();
    let held = fixture.add("held", false, 1).await;
    fixture.scratch.store.checkout(&held.id, &pod()).unwrap();
    let replaced = fixture.add("imported", true, 1).await;
    fixture.add("imported", true, 2).await;
    assert_eq!(fixture.collect(u64::MAX, None, HOUR), [2, 2, 3]);
    assert!(!fixture.path(&replaced).exists());
    (0..2).for_each(|_| fixture.scratch.store.release(&pod()).unwrap());
    assert_eq!(fixture.collect(u64::MAX, None, HOUR), [1, 1, 2]);
    assert!(fixture.scratch.store.checkout(&held.id, &pod()).is_err());
}

#[tokio::test]
async fn leftovers_go_but_not_what_a_running_pull_needs() {
    let fixture = Fixture::new();
    let damaged = fixture.add("damaged", false, 0).await;
    fs::write(fixture.path(&damaged), "{").unwrap();
    let running = fixture.disk.workspace(&[Digest::of("to come"), damaged.layers[0].clone()]).unwrap();
    let crashed = fixture.disk.work.join("crashed");
    fs::create_dir(&crashed).unwrap();
    fs::write(crashed.join(WORKSPACE_LOCK), damaged.layers[1].hex()).unwrap();

    assert_eq!(fixture.collect(0, None, Duration::ZERO), [0, 0, 2]);
    assert_eq!(fixture.collect(0, None, HOUR * 2), [0, 0, 1]);
    assert!(running.path().exists() && fixture.scratch.count("work") == 1);
}

#[tokio::test]
async fn an_image_is_listed_by_its_tag_and_removed_with_its_own_layers_unless_it_is_in_use() {
    let fixture = Fixture::new();
    let (store, held) = (&fixture.scratch.store, fixture.add("held", true, 0).await);
    fixture.add("other", true, 0).await;
    store.checkout(&held.id, &pod()).unwrap();
    let listed = async || Vec::from_iter(store.list().await.unwrap().into_iter().map(|it| (it.tags.concat(), it.pods)));
    assert_eq!(listed().await, [("localhost/held:latest".into(), 1), ("localhost/other:latest".into(), 0)]);
    for (name, cause) in [("localhost/held", "in use"), ("localhost/absent", "not stored")] {
        assert!(store.remove(name).await.unwrap_err().to_string().contains(cause));
    }
    store.remove("localhost/other").await.unwrap();
    assert_eq!(["images", "tags", "names", "layers"].map(|folder| fixture.scratch.count(folder)), [1, 1, 1, 2]);
}

#[tokio::test]
async fn an_image_without_owners_is_used_until_it_is_stored_with_them() {
    let fixture = Fixture::new();
    let plain = fixture.add("app", true, 0).await;
    let store = crate::Store::open(&fixture.scratch.path(""), Settings::default(), crate::Owners::Subordinate).unwrap();
    let before = store.checkout(&plain.id, &pod()).unwrap();
    store.import(fixture.scratch.path("app")).await.unwrap();
    let after = store.checkout(&plain.id, &pod()).unwrap();
    assert!(!before.has_subordinate_ids && after.has_subordinate_ids && before.layers[1] != after.layers[1]);
    assert_eq!(store.checkout_without_owners(&plain.id, &pod()).unwrap(), before);
    assert_eq!(fixture.collect(u64::MAX, None, HOUR), [2, 1, 4]);
}
