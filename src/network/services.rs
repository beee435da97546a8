//! Services without a gateway: the node picks one of its own pods, as kube-proxy would pick among the cluster's.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::{SinkExt, StreamExt};
use k8s_openapi::api::core::v1::{Pod, Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, ResourceExt};
use outrigger_contract::{Connection, NodeFacts};
use outrigger_tunnel::{DialError, Dialed, Flow, Protocol, ROUTER, dial_from_machine, udp};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::dns::{self, Endpoint, Record};
use super::member::Member;
use super::protocol::DNS_PORT;
use super::table::Table;
use crate::client;

/// How long a flow waits for the first list of Services, and a lookup for the machine's name server.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A connection to the name server is closed after this long without a query.
const DNS_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const LOOKUPS_AT_ONCE: usize = 16;
/// How many aliases in a row are followed.
const MAX_ALIASES: usize = 8;

/// A namespace and a name.
type Key = (String, String);

#[derive(Default)]
struct Services {
    specs: HashMap<Key, Arc<ServiceSpec>>,
    by_address: HashMap<Ipv4Addr, Key>,
}

fn cluster_ip(spec: &ServiceSpec) -> Option<Ipv4Addr> {
    spec.cluster_ips.iter().flatten().find_map(|ip| ip.parse().ok())
}

impl Services {
    fn update(&mut self, service: Service, exists: bool) {
        let key = (service.namespace().unwrap_or_default(), service.name_any());
        let old = self.specs.remove(&key).and_then(|spec| cluster_ip(&spec));
        old.filter(|ip| self.by_address.get(ip) == Some(&key)).inspect(|ip| drop(self.by_address.remove(ip)));
        if let Some(spec) = service.spec.filter(|_| exists) {
            self.by_address.extend(cluster_ip(&spec).map(|ip| (ip, key.clone())));
            self.specs.insert(key, Arc::new(spec));
        }
    }
}

pub(super) struct LocalServices {
    client: Client,
    api_server: http::Uri,
    domain: String,
    /// The addresses at which the node answers lookups.
    name_servers: Vec<IpAddr>,
    /// The machine's, for names outside the cluster.
    machine_name_server: Option<Ipv4Addr>,
    pods: Arc<Mutex<Table>>,
    /// Watched from the first flow on.
    services: OnceLock<watch::Receiver<Option<Services>>>,
}

async fn watch_services(client: Client, publisher: watch::Sender<Option<Services>>) {
    let mut events = client::watch_logging_errors(Api::<Service>::all(client), Config::default(), None);
    let mut listed = Services::default();
    while let Some(event) = events.next().await {
        let update = |service, exists| publisher.send_modify(|all| all.get_or_insert_default().update(service, exists));
        match event {
            Event::Init => listed = Services::default(),
            Event::InitApply(service) => listed.update(service, true),
            Event::InitDone => drop(publisher.send_replace(Some(std::mem::take(&mut listed)))),
            Event::Apply(service) => update(service, true),
            Event::Delete(service) => update(service, false),
        }
    }
}

fn protocol_name(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "TCP",
        Protocol::Udp => "UDP",
    }
}

/// The pod's port that a Service's port leads to.
fn target_port(pod: &Pod, port: &ServicePort) -> Option<u16> {
    let number = match &port.target_port {
        None => port.port,
        Some(IntOrString::Int(number)) => *number,
        Some(IntOrString::String(name)) => {
            let spec = pod.spec.as_ref()?;
            let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
            let mut ports = containers.flat_map(|container| container.ports.iter().flatten());
            ports.find(|it| it.name.as_ref() == Some(name) && it.protocol == port.protocol)?.container_port
        }
    };
    number.try_into().ok()
}

impl LocalServices {
    pub(super) fn new(client: Client, api_server: http::Uri, facts: &NodeFacts, pods: Arc<Mutex<Table>>) -> Self {
        let name_servers = facts.cluster_dns.iter().copied().chain([ROUTER.into()]).collect();
        let (domain, machine_name_server) = (facts.cluster_domain.clone(), dns::first_name_server(&facts.resolv_conf));
        Self { client, api_server, domain, name_servers, machine_name_server, pods, services: OnceLock::new() }
    }

    async fn read<T>(&self, read: impl FnOnce(&Services) -> T) -> Result<T, DialError> {
        let start = || {
            let (publisher, services) = watch::channel(None);
            tokio::spawn(watch_services(self.client.clone(), publisher));
            services
        };
        let mut services = self.services.get_or_init(start).clone();
        let listed = timeout(TIMEOUT, services.wait_for(Option::is_some)).await;
        listed.ok().and_then(|services| services.ok()?.as_ref().map(read)).ok_or(DialError::Unavailable)
    }

    /// The pods that a Service sends to, in the order of their addresses.
    fn endpoints(&self, namespace: &str, spec: &ServiceSpec) -> BTreeMap<Ipv4Addr, (Arc<Member>, Box<Pod>)> {
        let Some(selector) = spec.selector.as_ref().filter(|selector| !selector.is_empty()) else {
            return BTreeMap::new();
        };
        let members = self.pods.lock().in_namespace(namespace);
        let endpoint = |member: Arc<Member>| {
            let view = member.handle.view();
            let is_selected = selector.iter().all(|(key, value)| view.pod.labels().get(key) == Some(value));
            let is_ready = (view.is_ready() && !view.is_deleted) || spec.publish_not_ready_addresses == Some(true);
            let address = member.address().filter(|_| is_selected && is_ready && !view.report.finished)?;
            Some((address, (member, view.pod)))
        };
        members.into_iter().filter_map(endpoint).collect()
    }

    pub(super) async fn dial(self: &Arc<Self>, mut flow: Flow) -> Dialed {
        let destination = flow.destination;
        if destination.port() == DNS_PORT && self.name_servers.contains(&IpAddr::V4(*destination.ip())) {
            let (ours, theirs) = udp::pipe();
            tokio::spawn(self.clone().serve_dns(ours, flow.protocol));
            return Ok(Box::new(theirs));
        }
        let find = |all: &Services| {
            let key = all.by_address.get(destination.ip())?;
            Some((key.clone(), all.specs.get(key)?.clone()))
        };
        let ((namespace, name), spec) = self.read(find).await?.ok_or(DialError::OutsideCluster)?;
        let is_dialed = |port: &&ServicePort| {
            port.port == i32::from(destination.port()) && port.protocol.as_deref() == Some(protocol_name(flow.protocol))
        };
        let port = spec.ports.iter().flatten().find(is_dialed).ok_or(DialError::Refused)?;
        if (namespace.as_str(), name.as_str()) == ("default", "kubernetes") {
            return self.dial_api_server().await;
        }
        let endpoints = self.endpoints(&namespace, &spec).into_values();
        let targets: Vec<_> = endpoints.filter_map(|(member, pod)| Some((member, target_port(&pod, port)?))).collect();
        let is_sticky = spec.session_affinity.as_deref() == Some("ClientIP");
        let choice = if is_sticky { flow.source.ip().to_bits() } else { fastrand::u32(..) };
        let (member, port) = &targets[(choice as usize).checked_rem(targets.len()).ok_or(DialError::Refused)?];
        flow.destination.set_port(*port);
        member.dial(flow).await
    }

    async fn dial_api_server(&self) -> Dialed {
        let (host, port) = (self.api_server.host().unwrap_or_default(), self.api_server.port_u16().unwrap_or(443));
        let found =
            timeout(TIMEOUT, tokio::net::lookup_host((host, port))).await.map_err(|_| DialError::Unavailable)?;
        let address =
            found?.find_map(|address| if let SocketAddr::V4(address) = address { Some(address) } else { None });
        dial_from_machine(Protocol::Tcp, address.ok_or(DialError::Unreachable)?).await
    }

    async fn serve_dns(self: Arc<Self>, stream: impl Connection, protocol: Protocol) {
        let (mut sink, queries) = udp::datagrams(stream).split();
        let queries = futures::stream::unfold(queries, |mut queries| async move {
            Some((timeout(DNS_IDLE_TIMEOUT, queries.next()).await.ok()??.ok()?, queries))
        });
        let answers =
            queries.map(|query| self.answer_with_aliases(query.freeze(), protocol)).buffer_unordered(LOOKUPS_AT_ONCE);
        let _ = answers.filter_map(std::future::ready).map(Ok).forward(&mut sink).await;
        let _ = sink.close().await;
    }

    /// Resolvers do not follow an alias by themselves.
    async fn answer_with_aliases(&self, query: bytes::Bytes, protocol: Protocol) -> Option<bytes::Bytes> {
        let mut reply = self.answer(query, protocol).await?;
        for _ in 0..MAX_ALIASES {
            let Some(query) = dns::query_for_alias(&reply) else { break };
            let Some(more) = self.answer(query, protocol).await.and_then(|more| dns::join(&reply, &more)) else {
                break;
            };
            reply = more;
        }
        Some(reply)
    }

    async fn answer(&self, query: bytes::Bytes, protocol: Protocol) -> Option<bytes::Bytes> {
        let Some(name) = dns::ClusterName::in_query(&query, &self.domain) else {
            let forward = async {
                let server = SocketAddrV4::new(self.machine_name_server?, DNS_PORT);
                let mut server = udp::datagrams(dial_from_machine(protocol, server).await.ok()?);
                server.send(query.clone()).await.ok()?;
                Some(server.next().await?.ok()?.freeze())
            };
            return timeout(TIMEOUT, forward).await.ok().flatten().or_else(|| dns::failure(&query));
        };
        let key = name.service().map(|(namespace, name)| (namespace.to_owned(), name.to_owned()));
        let Ok(spec) = self.read(|all| all.specs.get(key.as_ref()?).cloned()).await else {
            return dns::failure(&query);
        };
        let record = key.zip(spec).map(|((namespace, name), spec)| self.record(&namespace, &name, &spec));
        name.answer(&query, record.as_ref(), &self.domain)
    }

    fn record(&self, namespace: &str, name: &str, spec: &ServiceSpec) -> Record {
        if let Some(other) = spec.external_name.clone().filter(|_| spec.type_.as_deref() == Some("ExternalName")) {
            return Record::Alias(other);
        }
        let named = |number: &dyn Fn(&ServicePort) -> Option<u16>| {
            let label = |port: &ServicePort| {
                Some(format!("_{}._{}", port.name.as_ref()?, port.protocol.as_ref()?).to_lowercase())
            };
            spec.ports.iter().flatten().filter_map(|port| label(port).zip(number(port))).collect()
        };
        if let Some(address) = cluster_ip(spec) {
            return Record::Addresses(vec![Endpoint {
                address,
                hostname: None,
                ports: named(&|port| port.port.try_into().ok()),
            }]);
        }
        let endpoint = |(address, (_, pod)): (Ipv4Addr, (_, Box<Pod>))| {
            let own = pod.spec.as_ref().filter(|spec| spec.subdomain.as_deref() == Some(name));
            let hostname =
                own.and_then(|spec| spec.hostname.clone()).unwrap_or_else(|| address.to_string().replace('.', "-"));
            Endpoint { address, hostname: Some(hostname), ports: named(&|port| target_port(&pod, port)) }
        };
        Record::Addresses(self.endpoints(namespace, spec).into_iter().map(endpoint).collect())
    }
}
