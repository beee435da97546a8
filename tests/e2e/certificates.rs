//! The node's serving certificate.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use rcgen::{CertificateParams, DnType, KeyPair};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(the_api_server_trusts_the_node_once_its_request_is_approved),
        test!(an_ageing_certificate_is_renewed_and_a_denial_asked_again),
        test!(certificate_files_are_read_again_when_they_change),
    ]
}

/// The names of the node's signing requests, once there are `count`.
async fn requests(cluster: &Cluster, node: &Node, count: usize) -> Result<Vec<String>> {
    let query = format!("-o=jsonpath={{.items[?(@.spec.username=='system:node:{}')].metadata.name}}", node.name);
    let look =
        async || Ok(cluster.kubectl(&["get", "csr", &query]).await?.split_whitespace().map(String::from).collect());
    until("the node's signing requests", look, |names: &Vec<String>| names.len() == count).await
}

async fn restart(node: &Node) -> Result<()> {
    node.program.kill().await;
    node.program.start().await?;
    node.ready().await
}

async fn the_api_server_trusts_the_node_once_its_request_is_approved() -> Result<()> {
    let cluster = Cluster::private(&["--kubelet-certificate-authority={ca}"]).await?;
    let node = cluster.node(Backend::Mock).flag("--rotate-server-certificates").start().await?;
    let name = requests(&cluster, &node, 1).await?.remove(0);
    node.case(async |c| {
        c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
        let refused = c.kubectl(&["logs", "p"]).await?;
        assert!(refused.err.contains("certificate signed by unknown authority"), "{refused:?}");

        // A late approval is still for the right key.
        restart(&node).await?;
        cluster.kubectl(&["certificate", "approve", &name]).await?;
        c.logged("p", "main", "started").await?;
        assert_eq!(c.kubectl(&["exec", "p", "--", "ls"]).await?.success()?, "mock: ran ls\n");

        let stored = node.root.join("pki/serving.pem");
        let look = async || Ok(fs::metadata(&stored)?.permissions().mode() & 0o777);
        assert_eq!(until("the stored certificate", look, |_| true).await?, 0o600);
        restart(&node).await?;
        assert_eq!(node.caller().trusting(&cluster.ca_file)?.status("/healthz").await?, 401);
        assert_eq!(requests(&cluster, &node, 1).await?, [name]);
        Ok(())
    })
    .await
}

/// A self-signed certificate for `node` and its key, with over nine tenths of its life behind it.
fn ageing_certificate(node: &str) -> Result<[String; 2]> {
    let (key, mut params) = (KeyPair::generate()?, CertificateParams::new([HOST.to_string()])?);
    params.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
    let year = jiff::Timestamp::now().to_zoned(jiff::tz::TimeZone::UTC).year();
    params.not_after = rcgen::date_time_ymd(i32::from(year) + 1, 6, 1);
    Ok([params.self_signed(&key)?.pem(), key.serialize_pem()])
}

async fn an_ageing_certificate_is_renewed_and_a_denial_asked_again() -> Result<()> {
    let cluster = shared().await?;
    let root = scratch("ageing-root");
    let [certificate, key] = ageing_certificate("ageing")?;
    fs::create_dir(root.join("pki"))?;
    fs::write(root.join("pki/serving.pem"), certificate + &key)?;
    let node = cluster.node(Backend::Mock).name("ageing").flag(format!("--root-dir={}", root.display()));
    let node = node.flag("--rotate-server-certificates").start().await?;

    let denied = requests(cluster, &node, 1).await?.remove(0);
    let still_old = node.caller().trusting(&root.join("pki/serving.pem"))?;
    assert_eq!(still_old.status("/healthz").await?, 401);
    cluster.kubectl(&["certificate", "deny", &denied]).await?;
    let second = requests(cluster, &node, 2).await?.into_iter().find(|name| *name != denied).unwrap();
    cluster.kubectl(&["certificate", "approve", &second]).await?;
    node.caller().trusting(&cluster.ca_file)?.until_status("/healthz", 401).await
}

async fn certificate_files_are_read_again_when_they_change() -> Result<()> {
    let cluster = shared().await?;
    let folder = scratch("certificate-files");
    let [certificate, key, first] = ["tls.crt", "tls.key", "first.crt"].map(|name| folder.join(name));
    let [first_certificate, first_key] = ageing_certificate("any")?;
    fs::write(&first, &first_certificate)?;
    fs::write(&certificate, first_certificate)?;
    fs::write(&key, first_key)?;
    let node = cluster.node(Backend::Mock).env("APISERVER_CERT_LOCATION", &certificate);
    let node = node.env("APISERVER_KEY_LOCATION", &key).start().await?;

    let (new_certificate, new_key) = cluster.serving_certificate("reloaded")?;
    fs::copy(new_certificate, &certificate)?;
    let log = async || Ok(node.program.log());
    until("a warning about half a pair", log, |log| log.contains("the private key is not the certificate's")).await?;
    assert_eq!(node.caller().trusting(&first)?.status("/healthz").await?, 401);
    fs::copy(new_key, &key)?;
    node.caller().trusting(&cluster.ca_file)?.until_status("/healthz", 401).await
}
