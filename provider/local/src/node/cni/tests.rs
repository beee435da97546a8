//! The protocol, against plugins that are shell scripts. The end-to-end tests run the real ones.

#![expect(clippy::disallowed_methods, reason = "tests may block")]

use std::fs;

use outrigger_contract::PodUid;
use tempfile::TempDir;

use super::*;

const RESULT: &str = r#"{"interfaces":[{"name":"br0"},{"name":"eth0"}],"ips":[{"address":"10.1.0.1/24","interface":0},{"address":"fd00::2/64"},{"address":"10.1.0.2/24","interface":1},{"address":"10.1.0.3/24"}]}"#;

fn pod() -> PodRef {
    PodRef { uid: PodUid::new("u-1").unwrap(), namespace: "n".into(), name: "p".into() }
}

struct Fixture {
    folder: TempDir,
    cni: Cni,
    record: PathBuf,
}

impl Fixture {
    /// A chain of `first` and `second`, which note their calls. `second` runs `script` before it answers.
    fn new(script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path();
        for (name, script) in [("first", ""), ("second", script)] {
            let text = format!(
                "#!/bin/sh\ncd $CNI_PATH; test -s record || exit 9\ncat > {name}.$CNI_COMMAND\n\
                 echo {name} $CNI_COMMAND $CNI_NETNS >> calls\n{script}\necho '{RESULT}'\n"
            );
            // Written by a child: a descriptor of ours that another test's fork inherits would make the program busy.
            let mut write = std::process::Command::new("sh");
            write.args(["-c", r#"printf %s "$1" > "$0"; chmod +x "$0""#]).arg(path.join(name)).arg(text);
            assert!(write.status().unwrap().success());
        }
        let plugins = json!([{"type": "first", "mtu": 9}, {"type": "second", "capabilities": {"portMappings": true}}]);
        let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": plugins});
        fs::write(path.join("10-pods.conflist"), network.to_string()).unwrap();
        fs::write(path.join("20-later.conf"), "not read").unwrap();
        Self { cni: Cni::load(path, path).unwrap(), record: path.join("record"), folder }
    }

    async fn add(&self) -> Result<Vec<IpAddr>> {
        let ports =
            [Some(8080), None].map(|host_port| ContainerPort { container_port: 80, host_port, ..<_>::default() });
        self.cni.add(&pod(), Path::new("/ns"), &ports, &self.record).await
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    fn input(&self, name: &str) -> Value {
        self.read(name).parse().unwrap()
    }
}

#[tokio::test]
async fn a_chain_is_added_in_order_and_deleted_in_reverse_from_the_record() {
    let mut fixture = Fixture::new("");
    assert!(fixture.cni.supports_port_mappings());
    assert_eq!(json!(fixture.add().await.unwrap()), json!(["10.1.0.2", "fd00::2"]));
    assert_eq!(fixture.input("first.ADD"), json!({"cniVersion": "1.0.0", "name": "pods", "type": "first", "mtu": 9}));
    let second = fixture.input("second.ADD");
    assert_eq!(second["prevResult"], RESULT.parse::<Value>().unwrap());
    let mapping = json!({"hostPort": 8080, "containerPort": 80, "protocol": "tcp", "hostIP": ""});
    assert_eq!(second["runtimeConfig"]["portMappings"], json!([mapping]));

    fixture.cni.network.plugins.clear();
    for _ in 0..2 {
        fixture.cni.del(&pod(), &fixture.record, None).await.unwrap();
    }
    assert_eq!(fixture.read("calls"), "first ADD /ns\nsecond ADD /ns\nsecond DEL\nfirst DEL\n");
    assert_eq!(fixture.input("second.DEL"), second);
}

#[tokio::test]
async fn a_failure_shows_the_plugins_words_and_is_undone() {
    let fixture = Fixture::new(r#"[ $CNI_COMMAND = DEL ] || { echo '{"msg":"no room","details":"in /24"}'; exit 1; }"#);
    let error = fixture.add().await.unwrap_err().to_string();
    assert_eq!(error, r#"CNI plugin "second" of network "pods" failed (ADD): no room; in /24"#);
    assert!(fixture.read("calls").ends_with("second DEL /ns\nfirst DEL /ns\n"));
    assert!(!fixture.record.exists());
}

#[tokio::test]
async fn a_failed_deletion_runs_the_other_plugins_and_keeps_the_record() {
    let fixture = Fixture::new("[ $CNI_COMMAND = ADD ] || { echo crashed >&2; exit 2; }");
    fixture.add().await.unwrap();
    let error = fixture.cni.del(&pod(), &fixture.record, None).await.unwrap_err().to_string();
    assert!(error.ends_with("exit status: 2: crashed"), "{error}");
    assert!(fixture.read("calls").ends_with("first DEL\n") && fixture.record.exists());
}

#[tokio::test]
async fn a_torn_record_and_an_earlier_attachment_are_both_undone() {
    let fixture = Fixture::new("");
    fs::write(&fixture.record, r#"{"version":"#).unwrap();
    fixture.add().await.unwrap();
    fixture.add().await.unwrap();
    let calls = fixture.read("calls");
    let verbs: Vec<_> = calls.lines().filter_map(|call| call.strip_prefix("first ")).collect();
    assert_eq!(verbs, ["DEL /ns", "ADD /ns", "DEL /ns", "ADD /ns"]);
}

#[tokio::test]
async fn a_garbled_record_is_undone_and_a_newer_one_is_kept() {
    let fixture = Fixture::new("");
    let garbled: [&[u8]; 3] = [b"\0\0\xff\n{}\n", b"[1]\n", b"{\"version\":1}\n"];
    for text in garbled {
        fs::write(&fixture.record, text).unwrap();
        fixture.cni.del(&pod(), &fixture.record, None).await.unwrap();
        assert!(!fixture.record.exists());
    }
    fs::write(&fixture.record, "{\"version\":2}\n").unwrap();
    let error = fixture.cni.del(&pod(), &fixture.record, None).await.unwrap_err().to_string();
    assert!(error.contains("a newer version") && fixture.record.exists(), "{error}");
    assert_eq!(fixture.read("calls"), "second DEL\nfirst DEL\n".repeat(garbled.len()));
}

#[test]
fn a_configuration_that_cannot_work_is_refused_with_the_reason() {
    let folder = tempfile::tempdir().unwrap();
    let refusal = || Cni::load(folder.path(), folder.path()).unwrap_err().to_string();
    assert!(refusal().contains("no CNI configuration"));
    for (text, reason) in [
        ("[]", "1.conf"),
        (r#"{"name": "n", "plugins": []}"#, "at least one plugin"),
        (r#"{"name": "n", "type": "../sh"}"#, "plain file name"),
        (r#"{"name": "n", "type": "bridge"}"#, r#""bridge" is not in"#),
    ] {
        fs::write(folder.path().join("1.conf"), text).unwrap();
        assert!(refusal().contains(reason), "{}", refusal());
    }
}
