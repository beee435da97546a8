//! The checks of the way to the gateway, and of what lies behind it.

use std::net::{IpAddr, SocketAddrV4};

use outrigger_tunnel::{Flow, Protocol};
use serde::de::IgnoredAny;

use super::Connection;
use super::report::Report;
use crate::cli::commands::node::NodeOptions;
use crate::network::Connector;
use crate::network::protocol::{DNS_PORT, Hello, Ranges, Status, VERSION};
use crate::telemetry::error_chain;

pub(super) async fn check(connection: &Connection, namespace: &str, options: &NodeOptions, report: &Report) {
    let connector = Connector { client: connection.client.clone(), namespace: namespace.to_owned() };
    let Status { ranges, free_stand_ins, shortage, .. } = match connector.status().await {
        Ok(status) if status.version == VERSION => status,
        Ok(Status { version, .. }) => {
            return report.fail(
                "gateway",
                format!("it speaks version {version}, and this program {VERSION}: upgrade the older"),
            );
        }
        Err(error) => return report.record("gateway", Err(error)),
    };
    let Ranges { services, pods, .. } = &ranges;
    report.ok(
        "gateway",
        format!("answers through the API server, and dials Services in {services:?} and pods in {pods:?}"),
    );
    if ranges.are_pods_guessed {
        report.warn("pod range", "is guessed, so it may lack some pods or hold other hosts: set gateway.podCIDRs");
    }
    if let Some(address) = &options.network.gateway_address {
        match connector.by_tls::<IgnoredAny>(address, &Hello::Status).await {
            Ok(_) => report.ok("gateway by TLS", format!("{address} is the same gateway")),
            Err(error) => report
                .warn("gateway by TLS", format!("{}; the node will go through the API server", error_chain(&error))),
        }
    }
    match shortage {
        Some(cause) if free_stand_ins == 0 => {
            report.fail("stand-ins", format!("pods would wait for an address: {cause}"))
        }
        Some(cause) => report.warn("stand-ins", format!("only {free_stand_ins} are ready: {cause}")),
        None if free_stand_ins == 0 => report.warn("stand-ins", "none is ready, so a pod waits for one to start"),
        None => report.ok("stand-ins", format!("{free_stand_ins} are ready, and the gateway reaches them")),
    }
    report.record("cluster DNS", check_name_server(&ranges, &options.cluster_dns));
}

fn check_name_server(ranges: &Ranges, given: &[IpAddr]) -> anyhow::Result<String> {
    let server = given.first().copied().or(ranges.name_server.map(IpAddr::V4));
    let Some(IpAddr::V4(server)) = server else { anyhow::bail!("no IPv4 name server is known; pass --cluster-dns") };
    let destination = SocketAddrV4::new(server, DNS_PORT);
    let is_dialed = ranges.contain(Flow { protocol: Protocol::Udp, source: destination, destination });
    anyhow::ensure!(
        is_dialed,
        "the gateway does not dial {server}; leave out --cluster-dns, or set gateway.serviceCIDRs"
    );
    Ok(format!("pods' lookups go through the gateway to {server}"))
}
