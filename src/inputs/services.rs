//! The cluster's Services, watched from the first time that a container needs their variables.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::OnceLock;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Service;
use kube::runtime::watcher::{Config, Event};
use kube::{Api, Client};
use outrigger_contract::{Result, ServiceAddress, ServicePort};
use tokio::sync::watch;

use super::cached::{self, Cached};
use crate::client;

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
}

impl Services {
    pub(super) fn new(client: Client, api_address: Option<ApiAddress>) -> Self {
        Self { client, api_address, table: OnceLock::new() }
    }

    /// The API server's Service and those of `namespace`, one of which may take its name.
    pub(super) async fn visible_from(&self, namespace: Option<&str>) -> Result<Vec<ServiceAddress>> {
        let table = self.table.get_or_init(|| {
            let (publisher, table) = watch::channel(Cached::Unknown(None));
            tokio::spawn(run_watch(Api::all(self.client.clone()), publisher));
            table
        });
        cached::read(table.clone(), "the cluster's Services", |table| {
            let mut visible = namespace.and_then(|namespace| table.get(namespace)).cloned().unwrap_or_default();
            if let Some(ApiAddress { host, port }) = self.api_address.clone() {
                let ports = vec![ServicePort { name: "https".into(), protocol: "TCP".into(), port }];
                visible.insert(API_SERVICE.into(), ServiceAddress { name: API_SERVICE.into(), host, ports });
            } else if let Some(api) = table.get("default").and_then(|services| services.get(API_SERVICE)) {
                visible.entry(API_SERVICE.into()).or_insert_with(|| api.clone());
            }
            visible.into_values().collect()
        })
        .await
    }
}

async fn run_watch(api: Api<Service>, publisher: watch::Sender<Cached<Table>>) {
    let mut events = client::watch(api, Config::default());
    let mut listed = Table::new();
    let change = |service: Service, exists: bool| {
        publisher.send_modify(|state| {
            if let Cached::Value(table) = state {
                update_table(table, service, exists);
            }
        });
    };
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(service)) => update_table(&mut listed, service, true),
            Ok(Event::InitDone) => drop(publisher.send_replace(Cached::Value(std::mem::take(&mut listed)))),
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
    use super::*;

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
