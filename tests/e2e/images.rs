//! Pulls from the CNCF's registry behind each kind of guard, and imports.

mod credentials;
mod volumes;

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::Result;
use axum::extract::Query;
use axum::http::{HeaderMap, StatusCode};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use serde_json::{Value, json};
use tar::EntryType;
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

/// The user `pods` with the password `right`.
const HTPASSWD: &str = "pods:$2b$04$Dtmk3EcZ7ozRJSourHdSTOOmzL51jN308myQeTEfxII9mXgsGYTdu\n";

pub(crate) fn tests() -> Vec<Test> {
    let own = vec![
        test!(a_password_is_needed_for_every_pull_and_a_wrong_one_shows_on_the_pod),
        test!(a_token_service_admits_the_right_password_only),
        test!(a_private_authority_and_plain_http_need_a_setting),
        test!(a_mirror_is_tried_before_its_registry),
        test!(an_index_leads_to_this_machines_zstd_image),
        test!(the_deepest_image_allowed_runs),
        test!(links_modes_and_owners_reach_the_container).needs_root("files have other owners only under root"),
        test!(a_file_capability_reaches_the_container).needs_root("only root may grant one"),
        test!(imported_images_run_without_a_registry),
    ];
    [own, credentials::tests(), volumes::tests()].into_iter().flatten().collect()
}

/// A registry that holds `team/app:1`.
struct Guarded {
    address: String,
    _program: Program,
}

impl Guarded {
    /// `guard` is merged into its configuration.
    async fn start(host: &str, guard: Value) -> Result<Self> {
        registry().await?;
        let storage = scratch("registry");
        let open = Self::serve("127.0.0.1", &storage, json!({})).await?;
        output("crane", &["copy", &format!("{REGISTRY}/busybox:1"), &open.image()]).await?;
        Self::serve(host, &storage, guard).await
    }

    async fn serve(host: &str, storage: &Path, guard: Value) -> Result<Self> {
        let address = format!("{host}:{}", free_port());
        let plain =
            json!({"version": "0.1", "storage": {"filesystem": {"rootdirectory": storage}}, "http": {"addr": address}});
        let file = written("registry.yaml", plain.with(guard).to_string())?;
        let program =
            Launch::new("docker-registry", log_file("docker-registry")).args(["serve", &file]).start().await?;
        Program::wait_until(&[&program], async || TcpStream::connect(&address).await.is_ok()).await?;
        Ok(Self { address, _program: program })
    }

    fn image(&self) -> String {
        format!("{}/team/app:1", self.address)
    }

    /// Creates the pull secrets `right` and `wrong`, and `old` with the right password in the `.dockercfg` format.
    async fn create_secrets(&self, c: &Case) -> Result<()> {
        for password in ["right", "wrong"] {
            let (server, flag) = (format!("--docker-server={}", self.address), format!("--docker-password={password}"));
            let create = ["create", "secret", "docker-registry", password, &server, "--docker-username=pods", &flag];
            c.kubectl(&create).await?.success()?;
        }
        let old = json!({format!("https://{}", self.address): {"auth": STANDARD.encode("pods:right")}}).to_string();
        let secret = json!({"type": "kubernetes.io/dockercfg", "stringData": {".dockercfg": old}});
        c.create("secrets", "old", secret).await.map(drop)
    }
}

fn written(name: &str, content: impl AsRef<[u8]>) -> Result<String> {
    let path = scratch("file").join(name);
    fs::write(&path, content)?;
    Ok(path.display().to_string())
}

fn password_guard() -> Result<Value> {
    Ok(json!({"auth": {"htpasswd": {"realm": "test", "path": written("htpasswd", HTPASSWD)?}}}))
}

fn pulling(c: &Case, image: &str, secrets: &[&str]) -> Value {
    let secrets: Vec<_> = secrets.iter().map(|name| json!({"name": name})).collect();
    let container = c.sh("echo ran").with(json!({"image": image, "imagePullPolicy": "Always"}));
    c.spec([container]).with(json!({"imagePullSecrets": secrets}))
}

/// Checks that the pod's pull fails, and that its event holds `reason`.
async fn assert_refused(c: &Case, name: &str, spec: Value, reason: &str) -> Result<()> {
    c.start(name, spec).await?;
    c.wait(name, |pod| matches!(pod.waiting("main"), "ErrImagePull" | "ImagePullBackOff")).await?;
    let tells = |event: &Value| event["message"].as_str().is_some_and(|message| message.contains(reason));
    until(reason, async || c.events(name).await, |events| events.iter().any(tells)).await.map(drop)
}

async fn check_logins(registry: &Guarded) -> Result<()> {
    let image = registry.image();
    let logins = async |c: &Case| {
        registry.create_secrets(c).await?;
        assert_eq!(c.output("first", pulling(c, &image, &["wrong", "right"])).await?, ["ran"]);
        assert_eq!(c.output("old-format", pulling(c, &image, &["old"])).await?, ["ran"]);
        // The node has the image by now, which must not help these two.
        assert_refused(c, "mistaken", pulling(c, &image, &["wrong"]), "401 Unauthorized").await?;
        assert_refused(c, "anonymous", pulling(c, &image, &[]), "imagePullSecrets").await
    };
    local().await?.case(logins).await
}

async fn a_password_is_needed_for_every_pull_and_a_wrong_one_shows_on_the_pod() -> Result<()> {
    check_logins(&Guarded::start("127.0.0.1", password_guard()?).await?).await
}

async fn a_token_service_admits_the_right_password_only() -> Result<()> {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::default().self_signed(&key)?;
    let (token, trusted) = (signed_token(&certificate, &key), written("tokens.pem", certificate.pem())?);
    let issue = async move |Query(query): Query<HashMap<String, String>>, headers: HeaderMap| {
        let login = format!("Basic {}", STANDARD.encode("pods:right"));
        let admitted = headers.get("authorization").is_some_and(|header| header == &login)
            && json!(query) == json!({"scope": "repository:team/app:pull", "service": "images"});
        admitted.then(|| json!({"token": token}).to_string()).ok_or(StatusCode::UNAUTHORIZED)
    };
    let listener = TcpListener::bind(("127.0.0.1", free_port())).await?;
    let realm = format!("http://{}/token", listener.local_addr()?);
    let service = axum::serve(listener, axum::Router::new().route("/token", axum::routing::get(issue)));
    let _service = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(service.into_future()));
    let token = json!({"realm": realm, "service": "images", "issuer": "test", "rootcertbundle": trusted});
    check_logins(&Guarded::start("127.0.0.1", json!({"auth": {"token": token}})).await?).await
}

/// A JWT that lets its bearer pull `team/app`.
fn signed_token(certificate: &rcgen::Certificate, key: &rcgen::KeyPair) -> String {
    let header = json!({"alg": "ES256", "x5c": [STANDARD.encode(certificate.der())]});
    let access = json!([{"type": "repository", "name": "team/app", "actions": ["pull"]}]);
    let claims = json!({"iss": "test", "aud": "images", "exp": u32::MAX, "access": access});
    let signed = [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let random = ring::rand::SystemRandom::new();
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &key.serialize_der(), &random).unwrap();
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(key.sign(&random, signed.as_bytes()).unwrap()))
}

async fn a_private_authority_and_plain_http_need_a_setting() -> Result<()> {
    let cluster = shared().await?;
    let (certificate, key) = cluster.serving_certificate("registry")?;
    let tls = json!({"http": {"tls": {"certificate": certificate, "key": key}}});
    let private = Guarded::start(&HOST.to_string(), password_guard()?.with(tls)).await?;
    let plain = Guarded::start(&HOST.to_string(), json!({})).await?;
    let refused = async |c: &Case| {
        private.create_secrets(c).await?;
        assert_refused(c, "private", pulling(c, &private.image(), &["right"]), "UnknownIssuer").await?;
        assert_refused(c, "plain", pulling(c, &plain.image(), &[]), "plainHttpRegistries").await
    };
    local().await?.case(refused).await?;

    let settings = json!({"caFiles": [cluster.ca_file], "plainHttpRegistries": [plain.address]});
    let pulled = async |c: &Case| {
        private.create_secrets(c).await?;
        assert_eq!(c.output("private", pulling(c, &private.image(), &["right"])).await?, ["ran"]);
        assert_eq!(c.output("plain", pulling(c, &plain.image(), &[])).await?, ["ran"]);
        Ok(())
    };
    cluster.node(Backend::Local).setting("images", settings).start().await?.case(pulled).await
}

async fn a_mirror_is_tried_before_its_registry() -> Result<()> {
    let mirror = Guarded::start("127.0.0.1", json!({})).await?;
    let mirrors = [format!("http://127.0.0.1:{}", free_port()), format!("http://{}/team", mirror.address)];
    let node = shared().await?.node(Backend::Local).setting("images", json!({"mirrors": {REGISTRY: mirrors}}));
    let pulled = async |c: &Case| {
        assert_eq!(c.output("mirrored", pulling(c, &c.image("app:1"), &[])).await?, ["ran"]);
        let id = c.pod("mirrored").await?.container("main")["imageID"].clone();
        assert!(id.as_str().unwrap().starts_with(&c.image("app@sha256:")), "{id}");
        assert_eq!(c.output("not-mirrored", pulling(c, &c.image("busybox:1"), &[])).await?, ["ran"]);
        Ok(())
    };
    node.start().await?.case(pulled).await
}

/// A layer of files that belong to 1234:4321. A file holds its own name, and a link's target is `data/file`.
fn layer(entries: &[(EntryType, &str, u32)]) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for &(kind, path, mode) in entries {
        let content = if kind.is_file() { path } else { "" };
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(1234);
        header.set_gid(4321);
        header.set_size(content.len() as u64);
        if kind.is_hard_link() {
            header.set_link_name("data/file")?;
        }
        archive.append_data(&mut header, path, content.as_bytes())?;
    }
    Ok(archive.into_inner()?)
}

/// Pushes busybox with more layers as `name`, and returns its full name.
async fn push_on_busybox(name: &str, layers: &[Vec<u8>]) -> Result<String> {
    registry().await?;
    let (base, image) = (format!("{REGISTRY}/busybox:1"), format!("{REGISTRY}/{name}"));
    let files = layers.iter().map(|layer| written("layer", layer)).collect::<Result<Vec<_>>>()?;
    output("crane", &["append", "-b", &base, "-f", &files.join(","), "-t", &image]).await?;
    Ok(image)
}

async fn output_of(image: &str, script: &str) -> Result<Vec<String>> {
    local().await?.case(async |c| c.output("p", c.spec([c.sh(script).with(json!({"image": image}))])).await).await
}

async fn an_index_leads_to_this_machines_zstd_image() -> Result<()> {
    let compressed = zstd::encode_all(&*layer(&[(EntryType::Regular, "ours", 0o644)])?, 0)?;
    let ours = push_on_busybox("platforms:ours", std::slice::from_ref(&compressed)).await?;
    let manifest: Value = output("crane", &["manifest", &ours]).await?.parse()?;
    assert_eq!(manifest["layers"][1]["size"], compressed.len(), "crane pushes the layer as it is");
    let (other, index) = (format!("{REGISTRY}/platforms:other"), format!("{REGISTRY}/platforms:1"));
    output("crane", &["mutate", &format!("{REGISTRY}/busybox:1"), "--set-platform=linux/s390x", "-t", &other]).await?;
    for flags in [&[][..], &["--docker-empty-base"]] {
        output("crane", &[&["index", "append", "-m", &other, "-m", &ours, "-t", &index], flags].concat()).await?;
        let digest = output("crane", &["digest", &index]).await?;
        assert_eq!(output_of(&format!("{index}@{}", digest.trim()), "cat /ours").await?, ["ours"]);
    }
    Ok(())
}

async fn the_deepest_image_allowed_runs() -> Result<()> {
    let names = (0..199).map(|number| format!("data/{}", number % 10));
    let layers = names.map(|name| layer(&[(EntryType::Regular, &name, 0o644)])).collect::<Result<Vec<_>>>()?;
    assert_eq!(output_of(&push_on_busybox("deep:1", &layers).await?, "ls /data | wc -l").await?, ["10"]);
    Ok(())
}

async fn links_modes_and_owners_reach_the_container() -> Result<()> {
    let lower = layer(&[(EntryType::Directory, "data", 0o750), (EntryType::Regular, "data/file", 0o4711)])?;
    let upper = layer(&[(EntryType::Link, "data/link", 0o4711), (EntryType::Regular, "data/.wh.file", 0)])?;
    let image = push_on_busybox("owned:1", &[lower, upper]).await?;
    let seen = output_of(&image, "stat -c '%n %u:%g %a' /data /data/*; cat /data/link").await?;
    assert_eq!(seen, ["/data 1234:4321 750", "/data/link 1234:4321 4711", "data/file"]);
    Ok(())
}

async fn a_file_capability_reaches_the_container() -> Result<()> {
    // Effective and permitted: CHOWN is left out, so DAC_OVERRIDE and FOWNER make the byte of a newline.
    let capability = [0x0200_0001u32, 0b1010, 0, 0, 0].map(u32::to_le_bytes).concat();
    let program = fs::read(output("sh", &["-c", "command -v busybox"]).await?.trim())?;
    let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_ustar());
    header.set_mode(0o755);
    header.set_size(program.len() as u64);
    archive.append_pax_extensions([("SCHILY.xattr.security.capability", &capability[..])])?;
    archive.append_data(&mut header, "capable/grep", &program[..])?;
    let image = push_on_busybox("capable:1", &[archive.into_inner()?]).await?;
    let fields = json!({"image": image, "securityContext": {"runAsUser": 1000}});
    let run =
        async |c: &Case| c.output("p", c.spec([c.sh("/capable/grep CapEff /proc/self/status").with(fields)])).await;
    assert_eq!(local().await?.case(run).await?, ["CapEff:\t000000000000000a"]);
    Ok(())
}

async fn imported_images_run_without_a_registry() -> Result<()> {
    let node = shared().await?.node(Backend::Local).start().await?;
    let (source, root) = (format!("{REGISTRY}/layered:1"), format!("--root-dir={}", node.root.display()));
    let import = async |file: &str| output(*BINARY, &["image", "import", &root, file]).await;
    let refusal = import(&written("notes.txt", "no archive")?).await.unwrap_err().to_string();
    assert!(refusal.contains("notes.txt: it is not a whole tar archive"), "{refusal}");
    for (format, name) in [("oci", "localhost/app:latest"), ("legacy", source.as_str())] {
        let file = scratch("import").join("app").display().to_string();
        output("crane", &["pull", "--format", format, &source, &file]).await?;
        assert_eq!(import(&file).await?, format!("{name}\n"));
        let run = async |c: &Case| {
            let container = c.sh("find /data -type f | sort").with(json!({"image": name, "imagePullPolicy": "Never"}));
            c.output("p", c.spec([container])).await
        };
        assert_eq!(node.case(run).await?, ["/data/kept", "/data/opaque/new"]);
    }
    Ok(())
}
