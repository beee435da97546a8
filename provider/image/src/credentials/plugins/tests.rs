#![expect(clippy::disallowed_methods, reason = "tests may block")]

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::credentials::NodeCredentials;

const API_VERSION: &str = "credentialprovider.kubelet.k8s.io/v1";

/// A node whose one plugin is `sh`, which notes its requests and runs `script`.
struct Node {
    credentials: NodeCredentials,
    folder: TempDir,
}

impl Node {
    fn new(script: &str, fields: &Value) -> anyhow::Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut provider = json!({
            "name": "sh", "apiVersion": API_VERSION, "matchImages": ["*.example", "other.test/team"],
            "defaultCacheDuration": "1h0m0s", "args": ["-c", format!("cat >> $REQUESTS; {script}")],
            "env": [{"name": "REQUESTS", "value": folder.path().join("requests")}],
        });
        provider.as_object_mut().unwrap().extend(fields.as_object().cloned().unwrap_or_default());
        let config = json!({"apiVersion": "kubelet.config.k8s.io/v1", "kind": "CredentialProviderConfig", "providers": [provider]});
        fs::write(folder.path().join("plugins.yaml"), config.to_string())?;
        let settings = json!({"credentialProviderConfig": folder.path(), "credentialProviderBinDir": "/bin"});
        Ok(Self { credentials: NodeCredentials::new(&serde_json::from_value(settings)?)?, folder })
    }

    fn answering(key_type: &str, duration: Option<&str>) -> Self {
        let response = json!({
            "apiVersion": API_VERSION, "kind": "CredentialProviderResponse", "cacheKeyType": key_type,
            "cacheDuration": duration, "auth": {"*.example": {"username": "u", "password": "p"}},
        });
        Self::new(&format!("echo '{response}'"), &Value::Null).unwrap()
    }

    fn asked_for(&self) -> Vec<String> {
        let requests = fs::read_to_string(self.folder.path().join("requests")).unwrap_or_default();
        requests.lines().map(|line| line.parse::<Value>().unwrap()["image"].as_str().unwrap().to_owned()).collect()
    }
}

#[tokio::test]
async fn an_answer_is_cached_under_the_key_that_it_names() {
    for (key_type, duration, expected) in [
        ("Image", None, &["a.example/x", "a.example/y", "b.example/x"][..]),
        ("Registry", Some("10m"), &["a.example/x", "b.example/x"]),
        ("Global", None, &["a.example/x"]),
        ("Global", Some("0s"), &["a.example/x", "a.example/x", "a.example/y", "b.example/x"]),
    ] {
        let node = Node::answering(key_type, duration);
        let images = [("a.example", "x"), ("a.example", "x"), ("a.example", "y"), ("b.example", "x")];
        let all = futures::future::join_all(images.map(|(host, path)| node.credentials.logins(host, path))).await;
        assert!(all.iter().all(|(logins, failures)| logins[0].password.0 == "p" && failures.is_empty()));
        assert_eq!(node.asked_for(), expected, "{key_type}");
    }
}

#[tokio::test]
async fn an_answer_expires_and_serves_only_the_images_that_it_matches() {
    let node = Node::answering("Global", None);
    for (host, repository, logins) in [("other.test", "app", 0), ("other.test", "team/app", 0), ("a.example", "x", 1)] {
        assert_eq!(node.credentials.logins(host, repository).await.0.len(), logins);
    }
    tokio::time::pause();
    tokio::time::advance(std::time::Duration::from_secs(3601)).await;
    tokio::time::resume();
    node.credentials.logins("a.example", "x").await;
    assert_eq!(node.asked_for(), ["other.test/team/app", "a.example/x"]);
}

#[tokio::test]
async fn a_failure_is_named_and_never_quotes_the_plugin() {
    for (script, reason) in [
        ("echo hunter2; echo hunter2 >&2; exit 3", "exit status: 3"),
        (r#"echo '{"kind": "hunter2"}'"#, "no CredentialProviderResponse"),
        ("exec yes hunter2", "more than 1 MiB"),
    ] {
        let (logins, failures) = Node::new(script, &Value::Null).unwrap().credentials.logins("a.example", "x").await;
        assert!(logins.is_empty() && failures[0].starts_with("credential provider sh: "), "{failures:?}");
        assert!(failures[0].contains(reason) && !failures[0].contains("hunter2"), "{failures:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_plugin_that_hangs_is_given_up() {
    let node = Node::new("exec tail -f /dev/null", &Value::Null).unwrap();
    assert_eq!(
        node.credentials.logins("a.example", "x").await.1,
        ["credential provider sh: it has not answered in 60 s"]
    );
}

#[test]
fn a_bad_configuration_is_refused_by_name() {
    for (fields, words) in [
        (json!({"name": "no-such-plugin"}), "cannot run /bin/no-such-plugin"),
        (json!({"name": "../bin/sh"}), "its name must be"),
        (json!({"apiVersion": "v1"}), "its apiVersion"),
        (json!({"matchImages": []}), "matchImages"),
        (json!({"defaultCacheDuration": "-1h"}), "defaultCacheDuration"),
        (json!({"tokenAttributes": {}}), "tokenAttributes"),
        (json!({"matchImage": []}), "matchImage"),
    ] {
        let refusal = format!("{:#}", Node::new("", &fields).err().unwrap());
        assert!(
            refusal.contains("plugins.yaml") && refusal.contains(words) && !refusal.contains("REQUESTS"),
            "{refusal}"
        );
    }
}
