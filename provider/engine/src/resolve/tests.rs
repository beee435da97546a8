use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use outrigger_contract::{
    AttemptId, ContainerSpec, Data, Error, Image, NodeFacts, Result, Sensitive, ServiceAddress, ServicePort,
    TokenRequest, Volume, VolumeSource,
};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::*;

/// A small cluster in which the name `down` cannot be read.
struct Cluster;

fn object(name: &str, entries: &[(&str, &'static [u8])]) -> Result<Option<Arc<Data>>> {
    let mut data = Data::default();
    data.entries.extend(entries.iter().map(|(key, value)| (key.to_string(), Sensitive(Bytes::from(*value)))));
    match name {
        "down" => Err(Error::retry("not known yet")),
        "none" => Ok(None),
        _ => Ok(Some(data.into())),
    }
}

#[async_trait]
impl Inputs for Cluster {
    fn node(&self) -> Arc<NodeFacts> {
        let mut node = NodeFacts::default();
        (node.name, node.hostname, node.cluster_domain) = ("node".into(), "machine".into(), "cluster.local".into());
        node.ips = vec![[192, 0, 2, 1].into()];
        node.cluster_dns = vec![[10, 96, 0, 10].into()];
        node.allocatable = [("cpu", "4"), ("memory", "1Gi")].map(|(k, v)| (k.into(), Quantity(v.into()))).into();
        node.resolv_conf = "# note\nsearch old\nnameserver 192.0.2.53\nsearch corp. .\noptions ndots:1 edns0\n".into();
        node.hosts = "192.0.2.1 machine\n".into();
        node.into()
    }

    fn changes(&self) -> watch::Receiver<()> {
        watch::channel(()).1
    }

    async fn config_map(&self, name: &str) -> Result<Option<Arc<Data>>> {
        object(name, &[("A", b"map"), ("B", b"$(A)")])
    }

    async fn secret(&self, name: &str) -> Result<Option<Arc<Data>>> {
        match name {
            "binary" => object(name, &[("A", b"\xff")]),
            "pull" => object(name, &[(".dockerconfigjson", b"{}")]),
            _ => object(name, &[("A", b"../hidden")]),
        }
    }

    async fn services(&self, links: bool) -> Result<Vec<ServiceAddress>> {
        let ports = vec![ServicePort { name: "sql-main".into(), protocol: "TCP".into(), port: 5432 }];
        Ok(Vec::from_iter(links.then(|| ServiceAddress { name: "my-db".into(), host: "fd00::1".into(), ports })))
    }

    async fn token(&self, request: &TokenRequest) -> Result<Sensitive<Bytes>> {
        Ok(Sensitive(request.audience.clone().unwrap_or("api".into()).into()))
    }

    async fn claim(&self, name: &str) -> Result<VolumeSource> {
        let path = PathBuf::from("/claims").join(name);
        Ok(if name == "host" {
            VolumeSource::HostPath { path, kind: String::new() }
        } else {
            VolumeSource::Claim(path)
        })
    }
}

#[derive(Default)]
struct Events(parking_lot::Mutex<Vec<Event>>);

impl Reporter for Events {
    fn report(&self, _: outrigger_contract::PodReport) {}

    fn event(&self, event: Event) {
        self.0.lock().push(event);
    }
}

fn pod(mut spec: Value, mut main: Value) -> Pod {
    main["name"] = "main".into();
    spec["containers"] = json!([main]);
    let metadata = json!({"name": "p", "namespace": "n", "uid": "u", "labels": {"b": "2", "a": "1"}});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

fn image() -> Image {
    let mut image = Image::new("id");
    (image.entrypoint, image.cmd) = (vec!["entry".into()], vec!["cmd".into()]);
    image.env = vec![("A".into(), "image".into()), ("PATH".into(), "/bin".into())];
    image
}

fn resolved_with(image: Image, spec: Value, main: Value) -> Result<ContainerSpec> {
    let attempt = AttemptId { container: "main".into(), number: 0 };
    let (pod, ips) = (pod(spec, main), [[10, 0, 0, 7].into()]);
    container(&pod, attempt, image, &ips, Some("00-trace"), Some(&Cluster), None).now_or_never().unwrap()
}

fn resolved(spec: Value, main: Value) -> ContainerSpec {
    resolved_with(image(), spec, main).unwrap()
}

fn failure(spec: Value, main: Value) -> String {
    resolved_with(image(), spec, main).unwrap_err().to_string()
}

fn variable<'a>(spec: &'a ContainerSpec, name: &str) -> Option<&'a str> {
    spec.env.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
}

fn from(source: Value) -> Value {
    json!({"env": [{"name": "X", "valueFrom": source}]})
}

fn volume(mut spec: Value, mut main: Value, mut source: Value) -> Result<Volume> {
    source["name"] = "v".into();
    spec["volumes"] = json!([source, {"name": "unused", "secret": {"secretName": "down"}}]);
    main["volumeMounts"] = json!([{"name": "v", "mountPath": "/v"}]);
    let [(_, volume)] = volumes(&pod(spec, main), &Cluster).now_or_never().unwrap().try_into().unwrap();
    volume
}

#[test]
fn every_file_volume_but_a_config_map_is_sticky() {
    let absent = json!({"name": "absent", "secretName": "absent", "optional": true});
    let sticky = |kind: &str| volume(json!({}), json!({}), json!({kind: absent})).unwrap().sticky;
    assert_eq!(["secret", "projected", "downwardAPI", "configMap"].map(sticky), [true, true, true, false]);
}

fn listing(spec: Value, source: Value) -> Vec<String> {
    let VolumeSource::Files(files) = volume(spec, json!({}), source).unwrap().source else { panic!("no files") };
    let owner = |owner: Option<u32>| owner.map(|owner| format!("@{owner}")).unwrap_or_default();
    let content = |content: &Bytes| String::from_utf8(content.to_vec()).unwrap();
    files
        .iter()
        .map(|f| format!("{} {:o}{} {}", f.path.display(), f.mode, owner(f.owner), content(&f.content.0)))
        .collect()
}

#[test]
fn later_sources_win_and_fetched_values_stay_text() {
    let spec = resolved(
        json!({}),
        json!({
            "envFrom": [{"configMapRef": {"name": "m"}}, {"secretRef": {"name": "s"}, "prefix": "S_"}],
            "env": [{"name": "C", "value": "$(A) $(B) $(D) $(PATH) $(MY_DB_PORT)"}, {"name": "D", "value": "d"}],
        }),
    );
    assert_eq!(variable(&spec, "C"), Some("map $(A) $(D) $(PATH) tcp://[fd00::1]:5432"));
    let expected =
        [("A", "map"), ("S_A", "../hidden"), ("PATH", "/bin"), ("HOSTNAME", "p"), ("TRACEPARENT", "00-trace")];
    for (name, value) in expected.into_iter().chain([("MY_DB_SERVICE_PORT_SQL_MAIN", "5432")]) {
        assert_eq!(variable(&spec, name), Some(value));
    }
    assert_eq!(variable(&resolved(json!({"enableServiceLinks": false}), json!({})), "MY_DB_PORT"), None);
}

#[test]
fn a_source_that_is_optional_may_be_absent_but_not_unknown() {
    let secret = |name, key, optional| from(json!({"secretKeyRef": {"name": name, "key": key, "optional": optional}}));
    assert_eq!(variable(&resolved(json!({}), secret("none", "A", true)), "X"), None);
    assert_eq!(variable(&resolved(json!({}), secret("s", "Z", true)), "X"), None);
    assert_eq!(failure(json!({}), secret("down", "A", true)), "not known yet");
    assert_eq!(failure(json!({}), secret("none", "A", false)), "secret \"none\" not found");
    assert_eq!(failure(json!({}), secret("s", "Z", false)), "couldn't find key Z in Secret n/s");
    assert!(failure(json!({}), secret("binary", "A", false)).contains("not UTF-8"));
}

#[test]
fn fields_and_resources_become_text() {
    let fields = [("metadata.labels['a']", "1"), ("metadata.annotations['x']", ""), ("status.podIPs", "10.0.0.7")];
    for (path, expected) in fields.into_iter().chain([("status.hostIP", "192.0.2.1"), ("spec.nodeName", "node")]) {
        assert_eq!(variable(&resolved(json!({}), from(json!({"fieldRef": {"fieldPath": path}}))), "X"), Some(expected));
    }
    let cases = [
        ("requests.cpu", "0", "2"),
        ("requests.cpu", "1m", "1250"),
        ("requests.memory", "1", "0"),
        ("limits.cpu", "1", "4"),
        ("limits.memory", "1Mi", "64"),
        ("limits.hugepages-2Mi", "1", "0"),
    ];
    for (resource, divisor, expected) in cases {
        let mut main = from(json!({"resourceFieldRef": {"resource": resource, "divisor": divisor}}));
        main["resources"] = json!({"requests": {"cpu": "1250m"}});
        let spec = resolved(json!({"resources": {"limits": {"memory": "64Mi"}}}), main);
        assert_eq!(variable(&spec, "X"), Some(expected), "{resource}");
        assert_eq!(spec.container.resources.unwrap().limits.unwrap()["memory"].0, "64Mi");
    }
}

#[test]
fn variables_cannot_grow_without_bound() {
    let doubling = vec![json!({"name": "A", "value": "x$(A)$(A)"}); 64];
    assert!(failure(json!({}), json!({"env": doubling})).contains("more than 8 MiB"));
}

#[test]
fn a_command_replaces_the_images_arguments_too() {
    let argv = |main| resolved(json!({}), main).argv.join(" ");
    assert_eq!(argv(json!({})), "entry cmd");
    assert_eq!(argv(json!({"args": ["$(X)"], "env": [{"name": "X", "value": "x"}]})), "entry x");
    assert_eq!(argv(json!({"command": ["own"]})), "own");
    let error = resolved_with(Image::new("bare"), json!({}), json!({})).unwrap_err();
    assert_eq!(error.reason(), Some("CreateContainerError"));
}

#[test]
fn a_probe_sees_only_written_values() {
    let main = find_container(&pod(json!({}), json!({"env": [{"name": "X", "value": "$(Y)"}]})), "main").unwrap();
    assert_eq!(probe_command(&main, &["$(X) $(Z)".into()]), ["$(Y) $(Z)"]);
}

#[test]
fn run_as_non_root_needs_a_number_that_is_not_zero() {
    let cases = [
        ("", None, Some("image will run as root (pod: \"p_n(u)\", container: main)")),
        ("0:5", None, Some("will run as root")),
        ("app", None, Some("non-numeric user (app)")),
        ("4294967296", None, Some("cannot verify")),
        ("7", Some(0), Some("breaks non-root policy")),
        ("7:0", None, None),
        ("root", Some(7), None),
    ];
    for (user, run_as, problem) in cases {
        let mut image = image();
        image.user = user.into();
        let spec = json!({"securityContext": {"runAsNonRoot": true, "runAsUser": run_as}});
        match (resolved_with(image, spec, json!({})), problem) {
            (Err(error), Some(problem)) => assert!(error.to_string().contains(problem), "{error}"),
            (result, _) => assert!(result.is_ok() && problem.is_none(), "{user}"),
        }
    }
}

#[test]
fn mounts_are_ordered_and_stay_in_their_volume() {
    let spec = json!({"volumes": [{"name": "v", "emptyDir": {}}, {"name": "m", "configMap": {"name": "m"}}]});
    let mounts = json!([{"name": "m", "mountPath": "/a/b/"}, {"name": "v", "mountPath": "x/../a", "subPath": "./c/"}]);
    let mounts = resolved(spec.clone(), json!({"volumeMounts": mounts})).mounts;
    let shown = mounts.iter().map(|m| format!("{} {} {}", m.path.display(), m.sub_path.display(), m.read_only));
    assert_eq!(Vec::from_iter(shown), ["/a c false", "/a/b  true"]);
    let cases = [
        ("$(A)", "unable to provision SubPath `$(A)`: must not contain '..'"),
        ("/x", "error SubPath `/x` must not be an absolute path"),
        ("$(Z)/$(Y)", "missing value for Y, Z"),
    ];
    for (expression, expected) in cases {
        let mounts = json!([{"name": "v", "mountPath": "/v", "subPathExpr": expression}]);
        let main = json!({"volumeMounts": mounts, "envFrom": [{"secretRef": {"name": "s"}}]});
        assert_eq!(failure(spec.clone(), main), expected);
    }
    let mounts = json!([{"name": "v", "mountPath": "/v", "subPathExpr": "$(A)"}]);
    let main = json!({"volumeMounts": mounts, "env": [{"name": "A", "value": "/plain"}]});
    assert_eq!(failure(spec, main), "error SubPath `/plain` must not be an absolute path");
}

#[test]
fn host_names_fit_the_kernel() {
    let named = |spec| hostname(&pod(spec, json!({})), &Cluster.node(), true);
    assert_eq!(named(json!({"hostname": format!("{}-b", "a".repeat(62))})), Ok("a".repeat(62)));
    assert_eq!(named(json!({"subdomain": "s", "setHostnameAsFQDN": true})), Ok("p.s.n.svc.cluster.local".into()));
    assert!(named(json!({"subdomain": "s".repeat(50), "setHostnameAsFQDN": true})).is_err());
    let own = resolved(json!({"subdomain": "s", "hostAliases": [{"ip": "::2", "hostnames": ["a", "b"]}]}), json!({}));
    assert!(
        own.hosts.ends_with("10.0.0.7\tp.s.n.svc.cluster.local\tp\n\n# Entries added by HostAliases.\n::2\ta\tb\n")
    );
    let shared = resolved(json!({"hostNetwork": true}), json!({}));
    assert_eq!(shared.hosts, "# Kubernetes-managed hosts file (host network).\n192.0.2.1 machine\n");
    assert_eq!(variable(&shared, "HOSTNAME"), Some("machine"));
}

#[test]
fn the_resolver_follows_the_policy_within_limits() {
    let file = |spec| resolv_conf(&pod(spec, json!({})), &Cluster.node()).0;
    let cluster =
        "search n.svc.cluster.local svc.cluster.local cluster.local corp\nnameserver 10.96.0.10\noptions ndots:5\n";
    assert_eq!(file(json!({})), cluster);
    assert_eq!(file(json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"})), cluster);
    assert_eq!(file(json!({"hostNetwork": true})), "search corp\nnameserver 192.0.2.53\noptions edns0 ndots:1\n");
    let config = json!({"nameservers": ["::1", "::1", "::2", "::3"], "options": [{"name": "ndots", "value": "2"}]});
    assert_eq!(
        file(json!({"dnsPolicy": "Default", "dnsConfig": config})),
        "search corp\nnameserver 192.0.2.53\nnameserver ::1\nnameserver ::2\noptions edns0 ndots:2\n"
    );
    let searches = |count, width| {
        let searches: Vec<_> = (0..count).map(|index| format!("{index:0width$}")).collect();
        file(json!({"dnsPolicy": "None", "dnsConfig": {"searches": searches}})).split_whitespace().count() - 1
    };
    assert_eq!((searches(40, 2), searches(20, 200)), (32, 10));
}

#[test]
fn items_choose_keys_paths_and_modes() {
    assert_eq!(listing(json!({}), json!({"configMap": {"name": "m"}})), ["A 644 map", "B 644 $(A)"]);
    let items = json!([{"key": "A", "path": "./x//a", "mode": 0o400}, {"key": "Z", "path": "z"}]);
    assert_eq!(
        listing(json!({}), json!({"configMap": {"name": "m", "items": items, "optional": true}})),
        ["x/a 400 map"]
    );
    let error = |source| volume(json!({}), json!({}), source).unwrap_err().to_string();
    assert_eq!(error(json!({"secret": {"secretName": "s", "items": items}})), "references non-existent secret key: Z");
    assert_eq!(error(json!({"configMap": {"name": "none"}})), "configmap \"none\" not found");
}

#[test]
fn a_token_is_private_where_its_reader_is_known() {
    let labels = json!({"items": [{"path": "l", "fieldRef": {"fieldPath": "metadata.labels"}}]});
    let sources = json!([{"downwardAPI": labels}, {"serviceAccountToken": {"path": "t", "audience": "vault"}}]);
    let files = |spec| listing(spec, json!({"projected": {"sources": sources}}));
    assert_eq!(files(json!({})), ["l 644 a=\"1\"\nb=\"2\"", "t 644 vault"]);
    assert_eq!(files(json!({"securityContext": {"runAsUser": 7}}))[1], "t 600@7 vault");
    assert_eq!(files(json!({"securityContext": {"fsGroup": 7}}))[1], "t 600 vault");
    let other = json!([{"name": "init", "securityContext": {"runAsUser": 8}}]);
    assert_eq!(files(json!({"securityContext": {"runAsUser": 7}, "initContainers": other}))[1], "t 644 vault");
}

#[test]
fn a_memory_volume_is_no_larger_than_its_pod() {
    let limited = |memory: &str| json!({"name": "c", "resources": {"limits": {"memory": memory}}});
    let size =
        |spec, main, own: &str| match volume(spec, main, json!({"emptyDir": {"medium": "Memory", "sizeLimit": own}})) {
            Ok(Volume { source: VolumeSource::Scratch { memory: true, limit_bytes }, .. }) => {
                limit_bytes.unwrap() >> 20
            }
            other => panic!("{other:?}"),
        };
    let mut sidecar = limited("10Mi");
    sidecar["restartPolicy"] = "Always".into();
    assert_eq!(size(json!({}), json!({}), "0"), 1024);
    assert_eq!(size(json!({}), limited("20Mi"), "8Mi"), 8);
    assert_eq!(size(json!({"initContainers": [sidecar, limited("15Mi")]}), limited("20Mi"), "1Ti"), 30);
    assert_eq!(size(json!({"initContainers": [sidecar, limited("25Mi")]}), limited("20Mi"), "1Ti"), 35);
    assert_eq!(size(json!({"initContainers": [{"name": "free"}]}), limited("20Mi"), "1Ti"), 1024);
}

#[test]
fn fs_group_is_not_applied_to_a_host_path() {
    let of = |source| volume(json!({"securityContext": {"fsGroup": 7}}), json!({}), source).unwrap();
    assert_eq!(of(json!({"hostPath": {"path": "/etc"}})).group, None);
    assert_eq!(of(json!({"persistentVolumeClaim": {"claimName": "c", "readOnly": true}})).group, None);
    assert_eq!(of(json!({"persistentVolumeClaim": {"claimName": "host"}})).group, None);
    let ephemeral = of(json!({"ephemeral": {}}));
    assert_eq!((ephemeral.source, ephemeral.group), (VolumeSource::Claim("/claims/p-v".into()), Some(7)));
}

#[test]
fn pull_secrets_that_cannot_be_read_are_skipped() {
    let secrets = ["none", "down", "s", "pull"].map(|name| json!({"name": name}));
    let (uid, pod) = (PodUid::new("u").unwrap(), pod(json!({"imagePullSecrets": secrets}), json!({})));
    let events = Events::default();
    let request = image_request(&uid, &pod, "app", &Cluster, &events).now_or_never().unwrap();
    assert!(events.0.lock()[0].cause.message.contains("secrets (none, down);"));
    assert_eq!(request.credentials, [Sensitive(Bytes::from("{}"))]);
}

#[test]
fn an_ephemeral_container_is_found_like_any_other() {
    let pod =
        pod(json!({"ephemeralContainers": [{"name": "d", "tty": true, "targetContainerName": "main"}]}), json!({}));
    assert_eq!(find_container(&pod, "d").unwrap().tty, Some(true));
    assert_eq!(find_container(&pod, "other"), None);
}
