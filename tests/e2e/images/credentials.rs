//! The node's own logins, and the check of stored images against a pod's.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Guarded, assert_refused, password_guard, pulling, written};
use crate::harness::*;

pub(super) fn tests() -> Vec<Test> {
    vec![
        test!(a_credential_provider_logs_in_for_every_pod),
        test!(a_docker_helper_logs_in_and_its_failure_shows_on_the_pod),
        test!(a_stored_private_image_needs_the_pods_own_login_by_a_setting),
    ]
}

/// Installs a shell script, and returns its folder.
async fn program(name: &str, script: &str) -> Result<String> {
    let folder = scratch("bin").display().to_string();
    // Not written by this process, whose other threads' children would inherit the open file and keep it busy.
    output("install", &[&written(name, format!("#!/bin/sh\n{script}\n"))?, &folder]).await?;
    Ok(folder)
}

fn with_policy(mut spec: Value, policy: &str) -> Value {
    spec["containers"][0]["imagePullPolicy"] = policy.into();
    spec
}

async fn a_credential_provider_logs_in_for_every_pod() -> Result<()> {
    let registry = Guarded::start("127.0.0.1", password_guard()?).await?;
    let (address, image, requests) = (&registry.address, registry.image(), written("requests", "")?);
    let version = "credentialprovider.kubelet.k8s.io/v1";
    let response = json!({
        "apiVersion": version, "kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
        "auth": {address: {"username": "pods", "password": "right"}},
    });
    let programs = program("cloud", &format!("cat >> {requests}; echo '{response}'")).await?;
    let config = format!(
        "apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
  - name: cloud
    apiVersion: {version}
    matchImages: [\"{address}\"]
    defaultCacheDuration: 12h
"
    );
    let settings = json!({
        "credentialProviderConfig": written("providers.yaml", config)?, "credentialProviderBinDir": programs,
        "pullCredentialsVerificationPolicy": "AlwaysVerify",
    });
    let pulled = async |c: &Case| {
        registry.create_secrets(c).await?;
        assert_eq!(c.output("plain", pulling(c, &image, &[])).await?, ["ran"]);
        assert_eq!(c.output("mistaken", pulling(c, &image, &["wrong"])).await?, ["ran"]);
        assert_eq!(c.output("stored", with_policy(pulling(c, &image, &[]), "Never")).await?, ["ran"]);
        Ok(())
    };
    shared().await?.node(Backend::Local).setting("images", settings).start().await?.case(pulled).await?;
    let only =
        json!({"apiVersion": version, "kind": "CredentialProviderRequest", "image": format!("{address}/team/app")});
    assert_eq!(fs::read_to_string(requests)?.parse::<Value>()?, only);
    Ok(())
}

async fn a_docker_helper_logs_in_and_its_failure_shows_on_the_pod() -> Result<()> {
    let registry = Guarded::start("127.0.0.1", password_guard()?).await?;
    let (address, image) = (&registry.address, registry.image());
    let script = format!(
        r#"[ "$1 $(cat)" = "get {address}" ] || {{ echo credentials not found in native keychain; exit 1; }}
           echo '{{"Username": "pods", "Secret": "right"}}'"#
    );
    let path = format!("{}:{}", program("docker-credential-vault", &script).await?, std::env::var("PATH")?);
    let config =
        written("config.json", json!({"credsStore": "vault", "credHelpers": {address: "absent"}}).to_string())?;
    let node = shared().await?.node(Backend::Local).env("PATH", path);
    let pulled = async |c: &Case| {
        assert_refused(c, "broken", pulling(c, &image, &[]), "docker-credential-absent: cannot run it").await?;
        assert_eq!(c.output("public", pulling(c, &c.image("busybox:1"), &[])).await?, ["ran"]);
        let stored = json!({"auths": {address: {"username": "pods", "password": "right"}}});
        for (name, content) in [("helped", json!({"credsStore": "vault", "auths": {address: {}}})), ("stored", stored)]
        {
            fs::write(&config, content.to_string())?;
            assert_eq!(c.output(name, pulling(c, &image, &[])).await?, ["ran"]);
        }
        Ok(())
    };
    node.setting("images", json!({"dockerConfig": config})).start().await?.case(pulled).await
}

async fn a_stored_private_image_needs_the_pods_own_login_by_a_setting() -> Result<()> {
    let registry = Guarded::start("127.0.0.1", password_guard()?).await?;
    let stored = |c: &Case, secrets, policy| with_policy(pulling(c, &registry.image(), secrets), policy);
    let pull = async |c: &Case| {
        registry.create_secrets(c).await?;
        c.output("first", stored(c, &["right"], "IfNotPresent")).await
    };
    let open = async |c: &Case| {
        pull(c).await?;
        c.output("anonymous", stored(c, &[], "IfNotPresent")).await
    };
    assert_eq!(local().await?.case(open).await?, ["ran"]);

    let checked = async |c: &Case| {
        pull(c).await?;
        assert_eq!(c.output("same-login", stored(c, &["old"], "Never")).await?, ["ran"]);
        assert_refused(c, "anonymous", stored(c, &[], "IfNotPresent"), "401 Unauthorized").await?;
        c.start("never", stored(c, &["wrong"], "Never")).await?;
        c.wait("never", |pod| pod.waiting("main") == "ErrImageNeverPull").await.map(drop)
    };
    let settings = json!({"pullCredentialsVerificationPolicy": "NeverVerifyPreloadedImages"});
    shared().await?.node(Backend::Local).setting("images", settings).start().await?.case(checked).await
}
