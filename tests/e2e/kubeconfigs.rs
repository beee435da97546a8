//! What kubectl connects with, a node connects with.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(proxies_and_unusual_certificates_work_as_for_kubectl),
        test!(changed_credentials_are_taken_up_without_a_restart),
        test!(a_refusal_and_a_form_that_cannot_work_are_named),
    ]
}

/// The flag for a kubeconfig of the node `name`, after `change` has had its cluster and its user.
async fn kubeconfig(name: &str, change: impl FnOnce(&mut Value, &mut Value)) -> Result<String> {
    let identity = shared().await?.user(&format!("system:node:{name}"), "system:nodes")?;
    let mut all: Value = serde_json::from_str(&identity.flattened().await?)?;
    let (mut cluster, mut user) = (all["clusters"][0]["cluster"].take(), all["users"][0]["user"].take());
    change(&mut cluster, &mut user);
    (all["clusters"][0]["cluster"], all["users"][0]["user"]) = (cluster, user);
    let path = scratch("kubeconfig").join("config");
    fs::write(&path, all.to_string())?;
    Ok(format!("--kubeconfig={}", path.display()))
}

async fn both_connect(
    name: &str,
    variables: &[(&str, &str)],
    change: impl FnOnce(&mut Value, &mut Value),
) -> Result<()> {
    let flag = kubeconfig(name, change).await?;
    Finished::of(piped("kubectl").args([&flag, "auth", "whoami"]).envs(variables.to_vec()), b"").await?.success()?;
    let node = shared().await?.node(Backend::Mock).name(name).flag(flag).without("--startup-timeout");
    variables.iter().fold(node, |node, (name, value)| node.env(name, value)).start().await.map(drop)
}

async fn proxies_and_unusual_certificates_work_as_for_kubectl() -> Result<()> {
    let (cluster, proxy, folder) = (shared().await?, HttpProxy::start().await?, scratch("openssl"));
    let (server, closed) = (HttpProxy::server(cluster), format!("http://{HOST}:{}", free_port()));
    both_connect("by-variable", &[("https_proxy", &proxy.url)], |it, _| it["server"] = json!(server)).await?;
    let by_field = |it: &mut Value, _: &mut Value| (it["server"], it["proxy-url"]) = (json!(server), json!(proxy.url));
    both_connect("by-field", &[("HTTPS_PROXY", &closed), ("NO_PROXY", "*")], by_field).await?;
    both_connect("exempt", &[("HTTPS_PROXY", &closed), ("NO_PROXY", "a.test, 10.77.0.0/16")], |_, _| ()).await?;

    // OpenSSL makes version 1 by default until 3.2, and on request from then on.
    let script = r#"cd "$0"; subject="-newkey rsa:2048 -nodes -keyout key -subj /O=system:nodes/CN=system:node:version-1"
        signer="-CA $1 -CAkey ${1%.*}.key -set_serial 7 -days 1 -out crt"
        openssl req -x509v1 -config /dev/null $subject $signer || openssl req $subject | openssl x509 -req $signer
        openssl s_client -connect "$2" </dev/null | openssl x509 -out server; openssl x509 -in crt -noout -text"#;
    let [top, authority] = [&folder, &cluster.ca_file].map(|path| path.display().to_string());
    let described = output("sh", &["-ec", script, &top, &authority, &format!("{HOST}:{}", cluster.port)]).await?;
    assert!(described.contains("Version: 1 "), "{described}");
    let files = json!({"client-certificate": folder.join("crt"), "client-key": folder.join("key")});
    both_connect("version-1", &[], |_, user| *user = files).await?;
    let own = |it: &Value| json!({"server": it["server"], "certificate-authority": folder.join("server")});
    both_connect("own-authority", &[], |it, _| *it = own(it)).await
}

async fn changed_credentials_are_taken_up_without_a_restart() -> Result<()> {
    tokio::try_join!(are_taken_up("from-files"), are_taken_up("from-plugin")).map(drop)
}

async fn are_taken_up(name: &str) -> Result<()> {
    let (cluster, folder) = (shared().await?, scratch(name));
    let become_user = async |user: &str| {
        let (user, role) = (format!("{name}-{user}"), "--clusterrole=cluster-admin");
        cluster.kubectl(&["create", "clusterrolebinding", &user, role, "--user", &user]).await?;
        let identity = cluster.user(&user, "none")?;
        let (certificate, key) = (fs::read_to_string(identity.certificate)?, fs::read_to_string(identity.key)?);
        let expires = jiff::Timestamp::now().to_string();
        let status =
            json!({"clientCertificateData": certificate, "clientKeyData": key, "expirationTimestamp": expires});
        let printed = json!({"kind": "ExecCredential", "status": status}).to_string();
        [("crt", certificate), ("key", key), ("printed", printed)]
            .into_iter()
            .try_for_each(|(file, text)| anyhow::Ok(fs::write(folder.join(file), text)?))
    };
    become_user("first").await?;
    let user = match name {
        "from-files" => json!({"client-certificate": folder.join("crt"), "client-key": folder.join("key")}),
        _ => json!({"exec": {
            "apiVersion": "client.authentication.k8s.io/v1", "command": "cat", "args": [folder.join("printed")],
            "interactiveMode": "Never",
        }}),
    };
    let node =
        cluster.node(Backend::Mock).name(name).flag(kubeconfig(name, |_, old| *old = user).await?).start().await?;
    become_user("second").await?;
    cluster.kubectl(&["delete", "clusterrolebinding", &format!("{name}-first")]).await?;
    let first = format!("--as={name}-first");
    let may = async || Ok(cluster.kubectl(&["auth", "can-i", &first, "patch", "pods"]).await.is_ok());
    until("the first user to lose its rights", may, |may| !may).await?;
    node.case(async |c| c.start_ready("p", c.spec([c.sh(IDLE)])).await.map(drop)).await
}

async fn a_refusal_and_a_form_that_cannot_work_are_named() -> Result<()> {
    let stranger = shared().await?.user("stranger", "none")?;
    let files = json!({"client-certificate": stranger.certificate, "client-key": stranger.key});
    let (old, absent) =
        (json!({"auth-provider": {"name": "gcp"}}), json!({"exec": {"command": "absent", "installHint": "Get it"}}));
    for (user, words) in
        [(files, ["forbidden", "outrigger doctor"]), (old, ["auth-provider", "exec"]), (absent, ["absent", "Get it"])]
    {
        let node = shared()
            .await?
            .node(Backend::Mock)
            .flag(kubeconfig("refused", |_, old| *old = user).await?)
            .spawn()
            .await?;
        assert_eq!(within("the node to end", node.program.ended()).await?.code(), Some(1));
        let log = node.program.log();
        assert!(words.iter().all(|word| log.contains(word)) && !log.contains("cannot reach"), "{log}");
    }
    Ok(())
}
