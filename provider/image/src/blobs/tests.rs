//! The shared store and the cache, on images that are imported.

#![expect(clippy::disallowed_methods, reason = "tests may block")]

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use outrigger_contract::{Error, ErrorKind, PodUid};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::*;
use crate::fixtures::{Blobs, archive, config, listing, pod};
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

    async fn import(&self, path: &Path, architecture: &str) -> Result<Vec<String>> {
        import(path, &self.path("scratch"), architecture.into(), &self.store).await
    }

    /// As release 0.1 left it after a pull.
    async fn add_unpacked(&self, name: &str, layers: &[&str]) -> Store {
        let old = Store::open(&self.path("shared"), Settings::default(), Owners::for_this_process()).unwrap();
        old.import(self.layout(name, layers)).await.unwrap();
        for (_, path) in crate::disk::list(&self.path("shared/v1/images")).unwrap() {
            let text = fs::read_to_string(&path).unwrap();
            fs::write(path, text.replace(r#""imported":true"#, r#""imported":false"#)).unwrap();
        }
        old
    }

    /// As it would an hour from now.
    fn collect(&self, max_bytes: u64) {
        self.store.collect(max_bytes, &Settings::default(), || Ok(InUse::new()), SystemTime::now() + HOUR).unwrap();
    }

    /// Its name is `localhost/NAME`.
    async fn add(&self, name: &str, layers: &[&str], origin: Origin) -> PackedImage {
        let names = self.import(&self.layout(name, layers), architecture()).await.unwrap();
        let image = PackedImage { origin, ..self.store.find(&names[0]).await.unwrap().unwrap() };
        self.store.publish(&names[0], &image).await.unwrap();
        image
    }

    fn cache(&self, pod: &str, max_bytes: u64) -> Cache {
        let settings = Settings { gc_high_threshold_percent: 100, ..Settings::default() };
        Cache::open(&self.path("cache"), settings, max_bytes, PodUid::new(pod).unwrap()).unwrap()
    }

    fn unpack(&self, cache: &Cache, image: &PackedImage) -> Result<bool> {
        let no_sif = |_: &Path, _, _: &Path| Err(Error::unsupported("SIF"));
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
    assert_eq!(site.store.find_or_repack("localhost/gutted", true).await, Ok(None));
    let (image, cache) =
        (site.store.find_or_repack("localhost/whole", false).await.unwrap().unwrap(), site.cache("pod", 0));
    site.unpack(&cache, &image).unwrap();
    assert_eq!(listing(&cache.flat_root(image.id()).unwrap()), ["d/", "d/a=1", "l -> d/a"]);
    site.store.remove("localhost/whole", &InUse::new()).unwrap();
    assert_eq!(site.store.find_or_repack("localhost/whole", true).await, Ok(None));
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
    site.cache("pod", 0).copy(&from, &to).unwrap();
    let facts = |path: PathBuf| path.metadata().map(|it| (it.mode(), it.mtime(), it.nlink(), it.len())).unwrap();
    assert_eq!(facts(to.join("b")), facts(from.join("a")));
}

#[test]
fn concurrent_copies_keep_the_mode_of_an_unreadable_file() {
    let site = Site::new();
    let (from, cache) = (site.path("from"), site.cache("pod", 0));
    fs::create_dir(&from).unwrap();
    fs::write(from.join("0"), "text").unwrap();
    fs::set_permissions(from.join("0"), Permissions::from_mode(0o000)).unwrap();
    let copy = |job| {
        // Root could read the file as it is.
        let none = rustix::thread::CapabilitySet::empty();
        let sets = rustix::thread::CapabilitySets { effective: none, permitted: none, inheritable: none };
        rustix::thread::set_capabilities(None, sets).unwrap();
        for to in (0..200).map(|round| site.path(&format!("{job}-{round}"))) {
            cache.copy(&from, &to).unwrap();
            assert_eq!(to.join("0").metadata().unwrap().mode() & 0o777, 0);
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|job| drop(scope.spawn(move || copy(job)))));
}

/// With a definition file, an overlay partition, and a root partition of the type `file_system` at 4096.
fn sif(file_system: u8) -> Vec<u8> {
    let mut file = vec![0; 4100];
    let mut put = |at: usize, bytes: &[u8]| file[at..][..bytes.len()].copy_from_slice(bytes);
    put(32, b"SIF_MAGIC");
    put(88, &[3, 0, 0, 0, 0, 0, 0, 0, 128]);
    for (index, (kind, types, page)) in [(1, [0, 0], 1), (4, [1, 4], 2), (4, [file_system, 2], 16)].iter().enumerate() {
        put(128 + index * 585, &[*kind, 0x40, 0, 0, 1]);
        put(128 + index * 585 + 18, &[*page]);
        put(128 + index * 585 + 201, &[types[0], 0, 0, 0, types[1]]);
    }
    put(4096, b"hsqs");
    file
}

#[tokio::test]
async fn only_the_root_partition_of_a_sif_file_is_extracted() {
    let (site, cancel) = (Site::new(), CancellationToken::new());
    let (cache, path) = (site.cache("pod", u64::MAX), site.path("app.sif"));
    let extract = |_: &Path, offset, _: &Path| Err(Error::retry(format!("extracts at {offset}")));
    let mut endless = sif(1);
    endless[88..104].fill(0xff);
    for (content, words) in [
        (sif(1), "extracts at 4096"),
        (b"Bootstrap: scratch\n%setup\n    echo this is a definition file\n".into(), "no SIF file"),
        (sif(5), "without encryption"),
        (sif(1)[..4098].into(), "cut short"),
        (endless, "cut short"),
    ] {
        fs::write(&path, &content).unwrap();
        let blob = Blob::of(&File::open(&path).unwrap()).unwrap();
        site.store.put(&blob, &mut &content[..]).await.unwrap();
        let image = PackedImage::sif(format!("localhost/app@{}", blob.digest), blob, Origin::Pulled);
        let pulled = cache.unpack(&image, &site.store, &extract, &cancel);
        for error in [pulled, cache.unpack_file(&path, &extract, &cancel)].map(|it| it.err().unwrap().to_string()) {
            assert!(error.contains(words), "{error}");
        }
    }
}

#[tokio::test]
async fn an_import_takes_the_clusters_architecture_and_verifies_each_layer() {
    let (site, mut blobs) = (Site::new(), Blobs::default());
    let image = blobs.image(&["a"]);
    let index = blobs.index_for(&image, "riscv64");
    blobs.write_layout(&site.path("other"), index, "");
    assert!(site.import(&site.path("other"), architecture()).await.is_err());
    site.import(&site.path("other"), "riscv64").await.unwrap();

    let saved = site.path("saved");
    fs::create_dir(&saved).unwrap();
    fs::write(saved.join("manifest.json"), json!([{"Config": "c", "Layers": ["l"]}]).to_string()).unwrap();
    fs::write(saved.join("c"), config(&[archive(&["a=1"])])).unwrap();
    for (entry, is_right) in [("a=2", false), ("a=1", true)] {
        fs::write(saved.join("l"), archive(&[entry])).unwrap();
        assert_eq!(site.import(&saved, architecture()).await.is_ok(), is_right);
    }
}

#[tokio::test]
async fn an_unpacked_image_that_a_registry_holds_is_only_a_last_resort() {
    let site = Site::new();
    site.add_unpacked("app", &["a"]).await;
    assert_eq!(site.store.find_or_repack("localhost/app", false).await, Ok(None));
    assert_eq!(site.store.find_or_repack("localhost/app", true).await.unwrap().unwrap().origin, Origin::Repacked);
}

#[tokio::test]
async fn unpacked_images_lose_replaced_tags_and_are_collected_unless_pinned() {
    let site = Site::new();
    site.add_unpacked("app", &["old"]).await;
    let old = site.add_unpacked("used", &["used"]).await;
    old.checkout(&old.list().await.unwrap()[1].id, &pod()).unwrap();
    for name in ["app", "used"] {
        site.add(name, &["new"], Origin::Pulled).await;
    }
    let old_tags = async || Vec::from_iter(old.list().await.unwrap().into_iter().map(|image| image.tags.concat()));
    site.collect(u64::MAX);
    assert_eq!(old_tags().await, ["", "localhost/used:latest"]);
    site.collect(0);
    assert_eq!(old_tags().await, ["localhost/used:latest"]);
    assert_eq!(site.store.find_or_repack("localhost/app", true).await, Ok(None));
}

#[tokio::test]
async fn the_blobs_of_a_failed_pull_count_and_go_when_the_disk_is_full() {
    let site = Site::new();
    let size = site.add("app", &["a"], Origin::Pulled).await.blobs[0].size;
    site.store.put(&Blob { digest: Digest::of("stray"), size: 5 }, &mut &b"stray"[..]).await.unwrap();
    site.collect(size + 5);
    assert_eq!((site.tags().len(), listing_of_blobs(&site)), (1, 2));
    site.collect(size + 4);
    assert_eq!((site.tags().len(), listing_of_blobs(&site)), (0, 1));
    site.store.remove_unused(|| Ok(InUse::new()), SystemTime::now() + HOUR).unwrap();
    assert_eq!(listing_of_blobs(&site), 0);
}

#[test]
fn plugins_whose_programs_are_on_another_machine_are_left_out() {
    let site = Site::new();
    let provider = json!({"name": "absent", "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
        "matchImages": ["r.example"], "defaultCacheDuration": "1h"});
    let config =
        json!({"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [provider]});
    let settings = json!({"credentialProviderConfig": site.path("c.json"), "credentialProviderBinDir": site.path("")});
    let settings: Settings = serde_json::from_value(settings).unwrap();
    assert_eq!(settings.without_absent_files(), Settings::default());
    fs::write(site.path("c.json"), config.to_string()).unwrap();
    assert_eq!(settings.without_absent_files(), Settings::default());
    fs::write(site.path("c.json"), "malformed").unwrap();
    assert_eq!(settings.without_absent_files(), settings);
}
