//! `outrigger gateway` and `outrigger stand-in`, which run in the pods of the chart until SIGTERM or SIGINT.

use std::net::{IpAddr, Ipv4Addr};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Context;

use crate::cli::signals::interrupted;
use crate::gateway::{Gateway, Listeners, PoolOptions, RangeOptions, stand_in};
use crate::telemetry::metrics::Metrics;
use crate::telemetry::readiness::Readiness;
use crate::{client, server};

#[derive(clap::Args)]
pub(crate) struct GatewayOptions {
    /// The addresses of the gateway's own pod. One must be IPv4.
    #[arg(long, value_name = "IP", required = true, value_delimiter = ',')]
    pod_ips: Vec<IpAddr>,
    /// Where nodes with --gateway-address connect.
    #[arg(long, value_name = "PORT", default_value_t = 10260)]
    tls_port: u16,
    /// Where to serve /metrics, /livez and /readyz over plain HTTP with no credentials.
    #[arg(long, value_name = "[IP]:PORT", default_value = ":10255")]
    metrics_addr: String,
    #[command(flatten)]
    ranges: RangeOptions,
    #[command(flatten)]
    pool: PoolOptions,
}

pub(crate) async fn run(options: GatewayOptions) -> anyhow::Result<ExitCode> {
    let interrupted = interrupted()?;
    let address = options.pod_ips.iter().find_map(|ip| if let IpAddr::V4(ip) = ip { Some(*ip) } else { None });
    let address: Ipv4Addr = address.context("the gateway needs an IPv4 address, and --pod-ips has none")?;
    let (metrics, readiness) = (Arc::new(Metrics::new()?), Readiness::default());
    let client = client::ApiServer::find(None, metrics.clone(), None).await?.client;
    let monitoring = server::listen_at(&options.metrics_addr).await;
    let monitoring = monitoring.with_context(|| format!("cannot listen on --metrics-addr {}", options.metrics_addr))?;
    let starting = readiness.wait_for("the list of stand-ins");
    let serve = async {
        let gateway = Gateway::start(client, address, &options.ranges, options.pool, &metrics).await?;
        let listeners = Listeners::bind(options.tls_port)?;
        drop(starting);
        match listeners.serve(gateway).await {}
    };
    tokio::select! {
        failure = serve => failure,
        never = server::serve_monitoring(monitoring, &metrics, &readiness) => match never {},
        () = interrupted => Ok(ExitCode::SUCCESS),
    }
}

pub(crate) async fn run_stand_in() -> anyhow::Result<ExitCode> {
    let interrupted = interrupted()?;
    let token = std::env::var(stand_in::TOKEN_VARIABLE).ok().context("only the gateway starts a stand-in")?;
    tokio::select! {
        failure = stand_in::run(&token) => match failure? {},
        () = interrupted => Ok(ExitCode::SUCCESS),
    }
}
