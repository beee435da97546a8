//! Who may call the kubelet API.

use anyhow::Result;
use serde_json::json;

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(every_route_needs_credentials_and_rights),
        test!(a_right_covers_its_own_verb_subresource_and_node),
        test!(the_client_ca_is_found_in_the_cluster_once_the_node_may_read_it),
        test!(callers_are_refused_while_the_api_server_is_away),
    ]
}

/// The paths in the manual's table of routes, which a test of the API crate holds equal to the router's.
fn routes() -> Vec<String> {
    let rows = include_str!("../../docs/kubelet-api.md").lines().filter(|line| line.starts_with("| `/"));
    let paths = rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2));
    paths.map(|path| path.replace(['{', '}'], "")).collect()
}

async fn every_route_needs_credentials_and_rights() -> Result<()> {
    let (cluster, node) = (shared().await?, mock().await?);
    let callers = [
        (node.caller(), 401),
        (node.caller().with_token("not-a-token"), 401),
        (node.caller().with_token(&token_without_rights(cluster).await?), 403),
        (node.caller().with_certificate(&cluster.user("nobody", "nobodies")?), 403),
    ];
    let admin = node.caller().with_certificate(&cluster.user("admin", "system:masters")?);
    assert!(routes().len() > 10);
    for path in routes() {
        for method in ["GET", "POST"] {
            for (caller, status) in &callers {
                assert_eq!(caller.call(method, &path).await?.0, *status, "{method} {path}");
            }
        }
        let (status, text) = admin.call("GET", &path).await?;
        assert!(!matches!(status, 401 | 403) && text != "404 page not found", "{path}: {status} {text}");
    }
    Ok(())
}

async fn token_without_rights(cluster: &Cluster) -> Result<String> {
    let name = format!("caller-{:08x}", fastrand::u32(..));
    cluster.kubectl(&["create", "serviceaccount", &name]).await?;
    Ok(cluster.kubectl(&["create", "token", &name]).await?.trim().to_owned())
}

/// Gives `user` a right, and waits until the API server knows: a node would remember a refusal.
pub(crate) async fn grant(cluster: &Cluster, user: &str, verb: &str, subresource: &str, node: &str) -> Result<()> {
    let (name, rule) = (format!("{user}-{node}"), format!("--verb={verb} --resource=nodes/{subresource}"));
    for command in [
        format!("create clusterrole {name} {rule} --resource-name={node}"),
        format!("create clusterrolebinding {name} --clusterrole={name} --user={user}"),
    ] {
        cluster.kubectl(&command.split(' ').collect::<Vec<_>>()).await?;
    }
    let question = format!("auth can-i {verb} nodes/{node} --subresource={subresource} --as={user}");
    let question: Vec<_> = question.split(' ').collect();
    until("the right", async || cluster.kubectl(&question).await, |_| true).await.map(drop)
}

async fn a_right_covers_its_own_verb_subresource_and_node() -> Result<()> {
    let (cluster, node) = (shared().await?, mock().await?);
    let paths = ["/metrics/resource", "/stats/summary", "/pods", "/exec/n/p/c?command=ls&output=1"];
    for (user, verb, subresource, node_name, expected) in [
        ("scraper", "get", "metrics", node.name.as_str(), [200, 403, 403, 403]),
        ("lister", "get", "pods", &node.name, [403, 403, 200, 403]),
        ("reader", "get", "proxy", &node.name, [403, 403, 200, 403]),
        ("operator", "create", "proxy", &node.name, [403, 403, 403, 404]),
        ("neighbour", "get", "metrics", "another-node", [403, 403, 403, 403]),
    ] {
        grant(cluster, user, verb, subresource, node_name).await?;
        let caller = node.caller().with_certificate(&cluster.user(user, "people")?);
        for (path, status) in paths.into_iter().zip(expected) {
            assert_eq!(caller.status(path).await?, status, "{user} {path}");
        }
    }
    Ok(())
}

async fn the_client_ca_is_found_in_the_cluster_once_the_node_may_read_it() -> Result<()> {
    let cluster = shared().await?;
    let node = cluster.node(Backend::Mock).without("--client-ca-file").start().await?;
    let admin = node.caller().with_certificate(&cluster.user("admin", "system:masters")?);
    assert_eq!(admin.status("/healthz").await?, 401);
    assert_eq!(admin.clone().with_token(&token_without_rights(cluster).await?).status("/healthz").await?, 403);
    assert!(node.program.log().contains("Pass --client-ca-file, or bind the Role"), "{}", node.program.log());

    let binding = json!({
        "metadata": {"name": node.name},
        "roleRef": {"kind": "Role", "name": "extension-apiserver-authentication-reader"},
        "subjects": [{"kind": "User", "name": format!("system:node:{}", node.name)}],
    });
    let path = "/apis/rbac.authorization.k8s.io/v1/namespaces/kube-system/rolebindings";
    node.case(async |c| c.post(path, binding).await).await?;
    admin.until_status("/healthz", 200).await
}

async fn callers_are_refused_while_the_api_server_is_away() -> Result<()> {
    let cluster = Cluster::private(&[]).await?;
    let node = cluster.node(Backend::Mock).start().await?;
    let known = node.caller().with_certificate(&cluster.user("known", "system:masters")?);
    let new = node.caller().with_certificate(&cluster.user("new", "system:masters")?);
    assert_eq!(known.status("/healthz").await?, 200);

    cluster.api_server().kill().await;
    assert_eq!(known.status("/healthz").await?, 200, "an answer is remembered");
    assert_eq!(new.status("/healthz").await?, 500);
    assert_eq!(node.caller().with_token("a-secret-token").status("/healthz").await?, 500);
    assert!(!node.program.log().contains("a-secret-token"));
    Ok(())
}
