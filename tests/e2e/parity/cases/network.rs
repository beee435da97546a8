//! Addresses and names.

use super::*;

cases!(containers_share_localhost, host_name_and_aliases, a_long_name_is_cut, full_name_as_host_name, resolver,
    resolver_with_additions, too_many_name_servers, resolver_on_the_host_s_network, host_network,
    containers_share_their_resolver_file;
    root: two_pods_on_one_port_reach_each_other, hosts_file);

const RESOLVER: &str =
    "for k in nameserver search options; do grep ^$k /etc/resolv.conf | tr ' ' '\\n' | sort | xargs; done";

async fn containers_share_localhost(c: &Case) -> Result<Value> {
    c.start_ready("p", c.spec([web_server(c, "hello", 18084), c.sh(IDLE).named("other")])).await?;
    Ok(json!(c.exec_in("p", "other", "wget -qO- http://127.0.0.1:18084/").await?))
}

async fn two_pods_on_one_port_reach_each_other(c: &Case) -> Result<Value> {
    let serving = |name| c.start_ready(name, c.spec([web_server(c, name, 80)]));
    let (p, q) = tokio::try_join!(serving("p"), serving("q"))?;
    let (p, q) = (text(&p["status"]["podIP"]), text(&q["status"]["podIP"]));
    let other = c.exec("p", &format!("wget -qO- http://{q}/")).await?;
    Ok(json!([p != q, other, c.exec("p", "wget -qO- http://127.0.0.1/").await?]))
}

async fn host_name_and_aliases(c: &Case) -> Result<Value> {
    let script =
        "hostname; echo $HOSTNAME; grep -c 'box.sub.*svc.cluster.local' /etc/hosts; grep alias /etc/hosts | xargs";
    let names = json!({"hostname": "box", "subdomain": "sub", "hostAliases": [{"ip": "127.0.0.9", "hostnames": ["alias1", "alias2"]}]});
    Ok(json!([printed(c, c.sh("hostname")).await?, c.output("q", c.spec([c.sh(script)]).with(names)).await?]))
}

async fn a_long_name_is_cut(c: &Case) -> Result<Value> {
    Ok(json!(c.output(&format!("{}-and-more", "a".repeat(62)), c.spec([c.sh("hostname; cat /etc/hostname")])).await?))
}

async fn full_name_as_host_name(c: &Case) -> Result<Value> {
    let names = json!({"hostname": "box", "subdomain": "sub", "setHostnameAsFQDN": true});
    Ok(json!(c.output("p", c.spec([c.sh("hostname; echo $HOSTNAME")]).with(names)).await?))
}

async fn hosts_file(c: &Case) -> Result<Value> {
    let spec = c.spec([c.sh(IDLE)]).with(json!({"hostAliases": [{"ip": "127.0.0.9", "hostnames": ["one", "two"]}]}));
    let pod = c.start_ready("p", spec).await?;
    Ok(json!(masked(&c.exec("p", "echo '# writable' >> /etc/hosts; cat /etc/hosts; hostname -i").await?, &pod)))
}

async fn resolver(c: &Case) -> Result<Value> {
    let own = json!({"nameservers": ["127.0.0.9"], "searches": ["a.example"], "options": [{"name": "ndots", "value": "2"}, {"name": "edns0"}]});
    let spec = c.spec([c.sh(RESOLVER)]).with(json!({"dnsPolicy": "None", "dnsConfig": own}));
    Ok(json!([printed(c, c.sh(RESOLVER)).await?, c.output("q", spec).await?]))
}

async fn resolver_with_additions(c: &Case) -> Result<Value> {
    let more = json!({"nameservers": ["127.0.0.9"], "searches": ["a.example", "cluster.local"], "options": [{"name": "ndots", "value": "1"}]});
    Ok(json!(c.output("p", c.spec([c.sh("sort /etc/resolv.conf")]).with(json!({"dnsConfig": more}))).await?))
}

async fn too_many_name_servers(c: &Case) -> Result<Value> {
    let more = json!({"nameservers": ["127.0.0.7", "127.0.0.8", "127.0.0.9"]});
    let kept =
        c.output("p", c.spec([c.sh("grep nameserver /etc/resolv.conf")]).with(json!({"dnsConfig": more}))).await?;
    let warning = c.event("p", "DNSConfigForming").await?;
    Ok(json!([kept, warning["type"], warning["message"]]))
}

async fn resolver_on_the_host_s_network(c: &Case) -> Result<Value> {
    let mut uses_the_cluster = json!({});
    for policy in ["Default", "ClusterFirst", "ClusterFirstWithHostNet"] {
        let spec = c.spec([c.sh("grep -c svc.cluster.local /etc/resolv.conf")]);
        let spec = spec.with(json!({"hostNetwork": true, "dnsPolicy": policy}));
        uses_the_cluster[policy] = json!(c.output(&policy.to_lowercase(), spec).await?);
    }
    Ok(uses_the_cluster)
}

async fn host_network(c: &Case) -> Result<Value> {
    let pod = c.start_ready("p", c.spec([c.sh(IDLE)]).with(json!({"hostNetwork": true}))).await?;
    Ok(json!(pod["status"]["podIP"] == pod["status"]["hostIP"]))
}

async fn containers_share_their_resolver_file(c: &Case) -> Result<Value> {
    let first = c.sh("echo nameserver 127.0.0.9 >/etc/resolv.conf; echo 10.9.9.9 added >>/etc/hosts").named("first");
    Ok(json!(c.output("p", c.spec([c.sh("cat /etc/resolv.conf; grep added /etc/hosts; true")]).after([first])).await?))
}
