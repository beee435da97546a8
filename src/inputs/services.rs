//! The cluster's Services, watched from the first time that a container needs their variables.

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use futures::{Stream, StreamExt};
use k8s_openapi::api::core::v1::Service;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client, ResourceExt};
use outrigger_contract::{PodRef, PodUid, Result, ServiceAddress, ServicePort};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::cached::{self, Cached};
use crate::client;

const API_NAMESPACE: &str = "default";
const API_SERVICE: &str = "kubernetes";

/// By namespace, then by name.
type Table = BTreeMap<String, BTreeMap<String, ServiceAddress>>;

/// Where pods outside the cluster's network reach the API server.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ApiAddress {
    host: String,
    port: u16,
}

impl FromStr for ApiAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let authority = text.strip_prefix("https://").unwrap_or(text).trim_end_matches('/');
        let authority: http::uri::Authority = authority.parse().map_err(|_| "write HOST or HOST:PORT")?;
        let port = match &authority.as_str()[authority.host().len()..] {
            "" => 443,
            _ => authority.port_u16().ok_or("write HOST or HOST:PORT")?,
        };
        Ok(Self { host: authority.host().trim_matches(['[', ']']).to_owned(), port })
    }
}

pub(super) struct Services {
    client: Client,
    api_address: Option<ApiAddress>,
    table: OnceLock<watch::Receiver<Cached<Table>>>,
    subscribers: Arc<Subscribers>,
}

/// The pods that have asked for Services.
#[derive(Default)]
struct Subscribers(Mutex<HashMap<PodUid, Subscriber>>);

struct Subscriber {
    /// The pod's namespace, if it has asked for the Services there too.
    links: Option<Arc<str>>,
    changed: watch::Sender<()>,
}

/// A pod is told of changes until this is dropped.
pub(super) struct ServicesSubscription(Arc<Subscribers>, PodUid);

impl Drop for ServicesSubscription {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

impl Subscribers {
    fn add(
        self: &Arc<Self>,
        pod: &PodRef,
        links: bool,
        changed: &watch::Sender<()>,
        slot: &mut Option<ServicesSubscription>,
    ) {
        let mut all = self.0.lock();
        let subscriber =
            all.entry(pod.uid.clone()).or_insert_with(|| Subscriber { links: None, changed: changed.clone() });
        if links {
            subscriber.links = Some(pod.namespace.clone());
        }
        slot.get_or_insert_with(|| ServicesSubscription(self.clone(), pod.uid.clone()));
    }

    /// `has_changed` gets a pod's namespace if it has asked for the Services there.
    fn notify(&self, has_changed: impl Fn(Option<&str>) -> bool) {
        let all = self.0.lock();
        all.values().filter(|pod| has_changed(pod.links.as_deref())).for_each(|pod| pod.changed.send_replace(()));
    }
}

impl Services {
    pub(super) fn new(client: Client, api_address: Option<ApiAddress>) -> Self {
        Self { client, api_address, table: OnceLock::new(), subscribers: Arc::default() }
    }

    /// Fires `changed` when the Services that `pod` has asked for change, for as long as `slot` is kept.
    pub(super) fn subscribe(
        &self,
        pod: &PodRef,
        links: bool,
        changed: &watch::Sender<()>,
        slot: &mut Option<ServicesSubscription>,
    ) {
        self.subscribers.add(pod, links, changed, slot);
    }

    /// The API server's Service and those of `namespace`, one of which may take its name.
    pub(super) async fn visible_from(&self, namespace: Option<&str>) -> Result<Vec<ServiceAddress>> {
        let table = self.table.get_or_init(|| {
            let (publisher, table) = watch::channel(Cached::Unknown(None));
            let events = client::watch(Api::all(self.client.clone()), Config::default());
            tokio::spawn(run_watch(events, publisher, self.subscribers.clone()));
            table
        });
        cached::read(table.clone(), "the cluster's Services", |table| {
            let mut visible = namespace.and_then(|namespace| table.get(namespace)).cloned().unwrap_or_default();
            if let Some(ApiAddress { host, port }) = self.api_address.clone() {
                let ports = vec![ServicePort { name: "https".into(), protocol: "TCP".into(), port }];
                visible.insert(API_SERVICE.into(), ServiceAddress { name: API_SERVICE.into(), host, ports });
            } else if let Some(api) = find(table, API_NAMESPACE, API_SERVICE) {
                visible.entry(API_SERVICE.into()).or_insert_with(|| api.clone());
            }
            visible.into_values().collect()
        })
        .await
    }
}

fn find<'a>(table: &'a Table, namespace: &str, name: &str) -> Option<&'a ServiceAddress> {
    table.get(namespace)?.get(name)
}

async fn run_watch(
    mut events: impl Stream<Item = Result<Event<Service>>> + Unpin,
    publisher: watch::Sender<Cached<Table>>,
    subscribers: Arc<Subscribers>,
) {
    let (began, mut listed) = (Instant::now(), Table::new());
    let change = |service: Service, exists: bool| {
        let (namespace, name) = (service.namespace().unwrap_or_default(), service.name_any());
        let has_changed = publisher.send_if_modified(|state| {
            let Cached::Value(table) = state else { return false };
            let before = find(table, &namespace, &name).cloned();
            update_table(table, service, exists);
            before.as_ref() != find(table, &namespace, &name)
        });
        if has_changed {
            let is_api = (&*namespace, &*name) == (API_NAMESPACE, API_SERVICE);
            subscribers.notify(|links| is_api || links == Some(&*namespace));
        }
    };
    let replace = |table: Table| match publisher.send_replace(Cached::Value(table.clone())) {
        Cached::Unknown(_) => subscribers.notify(|_| !cached::is_awaited(began)),
        Cached::Value(before) => {
            let is_api = find(&before, API_NAMESPACE, API_SERVICE) != find(&table, API_NAMESPACE, API_SERVICE);
            subscribers.notify(|links| is_api || links.is_some_and(|own| before.get(own) != table.get(own)));
        }
    };
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(service)) => update_table(&mut listed, service, true),
            Ok(Event::InitDone) => replace(std::mem::take(&mut listed)),
            Ok(Event::Apply(service)) => change(service, true),
            Ok(Event::Delete(service)) => change(service, false),
            Err(error) => publisher.send_modify(|state| state.note_failure(error)),
        }
    }
}

fn update_table(table: &mut Table, service: Service, exists: bool) {
    let (Some(namespace), Some(name)) = (service.metadata.namespace, service.metadata.name) else { return };
    let spec = service.spec.unwrap_or_default();
    let services = table.entry(namespace.clone()).or_default();
    match spec.cluster_ip.filter(|ip| exists && !ip.is_empty() && ip != "None") {
        Some(host) => {
            let ports = spec.ports.into_iter().flatten().map(|port| ServicePort {
                name: port.name.unwrap_or_default(),
                protocol: port.protocol.unwrap_or_else(|| "TCP".into()),
                port: port.port.try_into().unwrap_or_default(),
            });
            services.insert(name.clone(), ServiceAddress { name, host, ports: ports.collect() });
        }
        None => {
            services.remove(&name);
            if services.is_empty() {
                table.remove(&namespace);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::channel::mpsc;
    use serde_json::json;
    use tokio::time::sleep;

    use super::*;

    fn service(namespace: &str, name: &str, ip: &str) -> Service {
        let service = json!({"metadata": {"namespace": namespace, "name": name}, "spec": {"clusterIP": ip}});
        serde_json::from_value(service).unwrap()
    }

    fn list(services: &[&Service]) -> Vec<Event<Service>> {
        let services = services.iter().map(|&service| Event::InitApply(service.clone()));
        [Event::Init].into_iter().chain(services).chain([Event::InitDone]).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_pod_is_told_when_the_services_that_it_sees_change() {
        let subscribers = Arc::new(Subscribers::default());
        let mut pods = [("a", true), ("b", true), ("c", false)].map(|(name, links)| {
            let pod = PodRef { uid: PodUid::new(name).unwrap(), namespace: name.into(), name: name.into() };
            let ((changed, changes), mut slot) = (watch::channel(()), None);
            subscribers.add(&pod, links, &changed, &mut slot);
            subscribers.add(&pod, false, &changed, &mut slot);
            (name, changes, slot)
        });
        let (sender, events) = mpsc::unbounded();
        tokio::spawn(run_watch(events, watch::Sender::new(Cached::Unknown(None)), subscribers.clone()));
        sleep(cached::FIRST_VALUE_TIMEOUT).await;

        let (api, web) = (service("default", "kubernetes", "10.0.0.1"), service("a", "web", "10.0.0.2"));
        for (events, expected) in [
            (list(&[]), "abc"),
            (vec![Event::Apply(api.clone())], "abc"),
            (vec![Event::Apply(web.clone())], "a"),
            (vec![Event::Apply(web.clone()), Event::Apply(service("a", "headless", "None"))], ""),
            (list(&[&api, &web]), ""),
            (list(&[&api, &web, &service("b", "db", "10.0.0.3"), &service("c", "db", "10.0.0.4")]), "b"),
            (vec![Event::Delete(web.clone())], "a"),
        ] {
            events.into_iter().for_each(|event| sender.unbounded_send(Ok(event)).unwrap());
            sleep(Duration::from_secs(1)).await;
            let told = pods
                .iter_mut()
                .filter_map(|(name, changes, _)| changes.borrow_and_update().has_changed().then_some(*name));
            assert_eq!(told.collect::<String>(), expected);
        }
        drop(pods);
        assert!(subscribers.0.lock().is_empty());
    }

    #[test]
    fn an_api_address_is_a_host_with_an_optional_port() {
        let cases =
            [("api.example", "api.example", 443), ("https://10.0.0.1:6443/", "10.0.0.1", 6443), ("[::1]:8", "::1", 8)];
        for (text, host, port) in cases {
            assert_eq!(text.parse(), Ok(ApiAddress { host: host.into(), port }));
        }
        for text in ["", "a b", "host:port", "host:70000"] {
            assert!(text.parse::<ApiAddress>().is_err(), "{text}");
        }
    }
}
