//! The shared store and the cache, on images that are imported.

#![expect(clippy::disallowed_methods, reason = "tests may block")]

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use outrigger_contract::{Error, ErrorKind, PodUid};
use tokio_util::sync::CancellationToken;

use super::*;
use crate::fixtures::{Blobs, listing};
use crate::{Owners, Settings, Store};

const HOUR: Duration = Duration::from_secs(3600);

struct Site {
    top: tempfile::TempDir,
    store: BlobStore,
}

impl Site {
    fn new() -> Self {
        let top = tempfile::tempdir().unwrap();
        Self { store: BlobStore::new(&top.path().join("shared")), top }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.top.path().join(name)
    }

    fn layout(&self, name: &str, layers: &[&str]) -> PathBuf {
        let mut blobs = Blobs::default();
        let image = blobs.image(layers);
        blobs.write_layout(&self.path(name), image, "");
        self.path(name)
    }

    /// Its name is `localhost/NAME`.
    async fn add(&self, name: &str, layers: &[&str], origin: Origin) -> PackedImage {
        let names = import(&self.layout(name, layers), &self.path("scratch"), &self.store).await.unwrap();
        let image = PackedImage { origin, ..self.store.find(&names[0]).await.unwrap().unwrap() };
        self.store.publish(&names[0], &image).await.unwrap();
        image
    }

    fn cache(&self, pod: &str, max_bytes: u64) -> Cache {
        let settings = Settings { gc_high_threshold_percent: 100, ..Settings::default() };
        Cache::open(&self.path("cache"), settings, max_bytes, PodUid::new(pod).unwrap()).unwrap()
    }

    fn unpack(&self, cache: &Cache, image: &PackedImage) -> Result<bool> {
        let no_sif = |_: &Path, _: &Path| Err(Error::unsupported("SIF"));
        cache.unpack(image, &self.store, &no_sif, &CancellationToken::new()).map(|cached| cached.is_new)
    }

    fn tags(&self) -> Vec<String> {
        self.store.list(&InUse::new()).unwrap().into_iter().flat_map(|image| image.tags).collect()
    }
}

fn age(path: &Path, by: Duration) {
    File::open(path).unwrap().set_modified(SystemTime::now() - by).unwrap();
}

#[tokio::test]
async fn concurrent_jobs_unpack_an_image_once_and_flatten_it_without_a_copy() {
    let site = Site::new();
    let layers = ["etc -> /outside", "a=old", "gone", "b => a", "a=new", "etc/file", ".wh.gone"];
    let image = &site.add("app", &layers, Origin::Pulled).await;
    assert_eq!(site.unpack(&site.cache("first", u64::MAX), image), Ok(true));
    let cache = site.cache("second", u64::MAX);
    assert_eq!(site.unpack(&cache, image), Ok(false));
    let root = cache.flat_root(image.id()).unwrap();
    assert_eq!(listing(&root), ["a=new", "b=old", "etc/", "etc/file"]);
    assert_eq!(root.join("a").metadata().map(|meta| (meta.nlink(), meta.mtime())).unwrap(), (2, 0));

    let (site, image) = (&site, &site.add("other", &["one"], Origin::Pulled).await);
    let unpackers = std::thread::scope(|scope| {
        let jobs = ["a", "b", "c"].map(|pod| scope.spawn(move || site.unpack(&site.cache(pod, u64::MAX), image)));
        jobs.map(|job| job.join().unwrap().unwrap()).into_iter().filter(|is_new| *is_new).count()
    });
    assert_eq!(unpackers, 1);
}

#[tokio::test]
async fn files_that_a_cleaner_has_deleted_come_back_and_the_others_stay_in_place() {
    let site = Site::new();
    let (image, cache) = (site.add("app", &["d/a=1", "d/b=2"], Origin::Pulled).await, site.cache("pod", u64::MAX));
    site.unpack(&cache, &image).unwrap();
    let root = cache.flat_root(image.id()).unwrap();
    let layers = cache.store().checkout(image.id(), &PodUid::new("pod").unwrap()).unwrap().layers;
    let inodes = || [root.join("d/b"), layers[1].join("d")].map(|path| path.metadata().unwrap().ino());
    let before = inodes();
    [&root, &layers[1]].iter().for_each(|tree| fs::remove_file(tree.join("d/a")).unwrap());
    assert_eq!(site.unpack(&cache, &image), Ok(true));
    assert_eq!(listing(&cache.flat_root(image.id()).unwrap()), ["d/", "d/a=1", "d/b=2"]);
    assert_eq!(inodes(), before);
}

#[tokio::test]
async fn a_blob_that_is_missing_short_or_changed_makes_its_image_absent() {
    let damages: [fn(&Path); 3] = [
        |path| fs::remove_file(path).unwrap(),
        |path| fs::write(path, "short").unwrap(),
        |path| fs::write(path, vec![7; path.metadata().unwrap().len() as usize]).unwrap(),
    ];
    for damage in damages {
        let site = Site::new();
        let image = site.add("app", &["a", "b"], Origin::Pulled).await;
        damage(&site.store.blob_path(&image.blobs[1]));
        assert_eq!(site.unpack(&site.cache("pod", u64::MAX), &image).unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(site.store.find("localhost/app").await, Ok(None));
        assert!(site.store.put(&image.blobs[1], &mut &b"other"[..]).await.is_err());
    }
}

#[tokio::test]
async fn the_store_sheds_its_oldest_unused_images_down_to_its_size() {
    let site = Site::new();
    let mut images = Vec::new();
    for (name, hours) in [("imported", 5), ("used", 4), ("oldest", 3), ("old", 2), ("recent", 0)] {
        let origin = if name == "imported" { Origin::Imported } else { Origin::Pulled };
        let image = site.add(name, &["base", name], origin).await;
        let paths = image.blobs.iter().map(|blob| site.store.blob_path(blob));
        paths.chain([site.store.record_path(image.id())]).for_each(|path| age(&path, HOUR * hours));
        images.push(image);
    }
    let in_use = InUse::from([(images[1].id.clone(), vec!["uid".into()])]);
    let collect = |max_bytes| {
        site.store.collect(max_bytes, &Settings::default(), || Ok(in_use.clone()), SystemTime::now()).unwrap();
        (site.tags().join(" ").replace("localhost/", "").replace(":latest", ""), listing_of_blobs(&site))
    };
    let all = images.iter().map(|image| image.blobs[1].size).sum::<u64>() + images[0].blobs[0].size;
    assert_eq!(collect(all), ("imported old oldest recent used".into(), 6));
    assert_eq!(collect(all - 1), ("imported old recent used".into(), 5));
    assert_eq!(collect(0), ("imported recent used".into(), 4));

    assert!(site.store.remove("localhost/used", &in_use).unwrap_err().to_string().contains("uid"));
    site.store.remove("localhost/imported", &in_use).unwrap();
    assert_eq!((site.tags().len(), listing_of_blobs(&site)), (2, 3));
}

fn listing_of_blobs(site: &Site) -> usize {
    site.path("shared/v2/blobs").read_dir().unwrap().count()
}

#[tokio::test]
async fn the_cache_keeps_the_images_of_live_jobs_only() {
    let site = Site::new();
    let (live, killed) = (site.cache("live", 0), site.cache("killed", 0));
    for (cache, name) in [(&live, "kept"), (&killed, "dropped")] {
        site.unpack(cache, &site.add(name, &[name], Origin::Pulled).await).unwrap();
    }
    drop(killed);
    site.path("cache/v1/images").read_dir().unwrap().for_each(|entry| age(&entry.unwrap().path(), HOUR));
    live.collect().unwrap();
    let left = live.store().list().await.unwrap();
    assert!(left.len() == 1 && left[0].id.starts_with("localhost/kept@"), "{left:?}");
}

#[tokio::test]
async fn an_unpacked_image_is_packed_unless_it_has_been_gutted() {
    let (site, large) = (Site::new(), format!("large={}", "x".repeat(50_000)));
    let old = Store::open(&site.path("shared"), Settings::default(), Owners::for_this_process()).unwrap();
    old.import(site.layout("whole", &["d/a=1", "gone", "l -> d/a", ".wh.gone"])).await.unwrap();
    old.import(site.layout("gutted", &[&large])).await.unwrap();
    for layer in site.path("shared/v1/layers").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let _ = fs::remove_file(layer.join("fs/large"));
    }
    assert_eq!(site.store.find_or_repack("localhost/gutted").await, Ok(None));
    let (image, cache) = (site.store.find_or_repack("localhost/whole").await.unwrap().unwrap(), site.cache("pod", 0));
    site.unpack(&cache, &image).unwrap();
    assert_eq!(listing(&cache.flat_root(image.id()).unwrap()), ["d/", "d/a=1", "l -> d/a"]);
    site.store.remove("localhost/whole", &InUse::new()).unwrap();
    assert_eq!(site.store.find_or_repack("localhost/whole").await, Ok(None));
}

#[test]
fn a_copy_keeps_hard_links_times_and_unreadable_files() {
    let site = Site::new();
    let (from, to) = (site.path("from"), site.path("to"));
    fs::create_dir(&from).unwrap();
    fs::write(from.join("a"), "text").unwrap();
    age(&from.join("a"), HOUR);
    fs::set_permissions(from.join("a"), Permissions::from_mode(0o000)).unwrap();
    fs::hard_link(from.join("a"), from.join("b")).unwrap();
    copy_tree(&from, &to).unwrap();
    let facts = |path: PathBuf| path.metadata().map(|it| (it.mode(), it.mtime(), it.nlink(), it.len())).unwrap();
    assert_eq!(facts(to.join("b")), facts(from.join("a")));
}
