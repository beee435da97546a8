//! The way from this machine to a pod, which must be able to reach the addresses of the cluster's pods.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::{Instant, timeout};

use crate::Options;
use crate::figures::{Figure, Run, median};
use crate::measure::Target;
use crate::pods::{Stage, Template, WAIT_FOR_STOP};

const ECHO_PORT: u16 = 7007;
const DOWNLOAD_PORT: u16 = 7019;
const ROUND_TRIPS: usize = 1000;

pub(crate) fn sizes(Options { download_mb, connections, .. }: &Options) -> String {
    if *download_mb == 0 { String::new() } else { format!("Download: {download_mb} MB. Connections: {connections}. ") }
}

pub(crate) async fn measure(target: &Target<'_>) -> Result<Run> {
    let (options, api) = (target.options, &target.namespace.api);
    if options.download_mb == 0 {
        return Ok(Run::new());
    }
    let script = format!(
        "nc -ll -p {DOWNLOAD_PORT} -e dd if=/dev/zero bs=1000000 count={} status=none & nc -ll -p {ECHO_PORT} -e cat & {WAIT_FOR_STOP}",
        options.download_mb
    );
    let batch =
        target.namespace.batch(1, &target.nodes, Template { script: &script, ..Template::idle(target.image) }).await?;
    batch.time_all(Stage::Ready).await?;
    let pod = api.json(&batch.path_of(0)).await?;
    let ip: IpAddr = pod["status"]["podIP"].as_str().context("the pod has no address")?.parse()?;
    let echo = SocketAddr::new(ip, ECHO_PORT);
    api.poll(&format!("this machine cannot call the pod at {echo}"), async || Ok(open(echo).await.is_ok())).await?;
    let measure = async {
        anyhow::Ok(Run::from([
            (Figure::PortForward, port_forward(options, &pod).await?),
            (Figure::Download, download(options, (ip, DOWNLOAD_PORT).into()).await?),
            (Figure::RoundTrip, round_trip(echo).await? * 1e3),
            (Figure::Connections, many_connections(echo, options.connections).await?),
        ]))
    };
    let run = timeout(options.patience, measure).await.context("the network's measurements took too long")??;
    batch.time_all(Stage::Gone).await?;
    Ok(run)
}

/// In seconds.
async fn download(options: &Options, from: SocketAddr) -> Result<f64> {
    let (began, size) = (Instant::now(), u64::from(options.download_mb) * 1_000_000);
    let mut connection = BufReader::with_capacity(1 << 20, TcpStream::connect(from).await?).take(size);
    let read = tokio::io::copy_buf(&mut connection, &mut tokio::io::sink()).await?;
    ensure!(read == size, "{from} gave {read} of its {size} bytes");
    Ok(began.elapsed().as_secs_f64())
}

async fn port_forward(options: &Options, pod: &serde_json::Value) -> Result<f64> {
    let field = |name: &str| pod["metadata"][name].as_str().unwrap_or_default();
    let mut kubectl = Command::new("kubectl");
    kubectl.args([
        "port-forward",
        "--address=127.0.0.1",
        "-n",
        field("namespace"),
        field("name"),
        &format!(":{DOWNLOAD_PORT}"),
    ]);
    kubectl.envs(options.kubeconfig.iter().map(|file| ("KUBECONFIG", file))).stdout(Stdio::piped()).kill_on_drop(true);
    let mut kubectl = kubectl.spawn().context("cannot run kubectl")?;
    // It stays open, since kubectl prints a line for each connection.
    let mut lines = BufReader::new(kubectl.stdout.take().context("kubectl has no output")?).lines();
    let line = lines.next_line().await?.unwrap_or_default();
    let port = line.split([':', ' ']).find_map(|word| word.parse().ok()).context("kubectl port-forward has failed")?;
    download(options, (Ipv4Addr::LOCALHOST, port).into()).await
}

async fn echo(connection: &mut TcpStream) -> Result<()> {
    connection.write_u8(7).await?;
    ensure!(connection.read_u8().await? == 7, "another byte came back");
    Ok(())
}

async fn open(address: SocketAddr) -> Result<TcpStream> {
    let mut connection = TcpStream::connect(address).await?;
    connection.set_nodelay(true)?;
    echo(&mut connection).await.map(|()| connection)
}

/// The median, in seconds.
async fn round_trip(address: SocketAddr) -> Result<f64> {
    let (mut connection, mut times) = (open(address).await?, Vec::new());
    for _ in 0..ROUND_TRIPS {
        let began = Instant::now();
        echo(&mut connection).await?;
        times.push(began.elapsed().as_secs_f64());
    }
    median(times).context("no round trip")
}

/// The seconds to open them one by one, as busybox's server has no backlog, and then to use all at once.
async fn many_connections(address: SocketAddr, count: u32) -> Result<f64> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let (began, mut all) = (Instant::now(), Vec::new());
    for number in 1..=count {
        all.push(open(address).await.with_context(|| format!("connection {number}"))?);
    }
    futures::future::try_join_all(all.iter_mut().map(echo)).await?;
    Ok(began.elapsed().as_secs_f64())
}
