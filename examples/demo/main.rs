//! `make demo`: runs one pod in `outrigger dev`, then calls a Service by name, and prints the first pod's trace.
//!
//! Arguments: the `outrigger` program, the manifest of a pod named `hello`, and that of a Service with a pod `client`.

mod collector;

use anyhow::{Context, Result, bail, ensure};
use tokio::process::Command;

use self::collector::{Collector, Protocol, Span};

const STEPS: &str = r#"
show() { printf '\n$ %s\n' "$*"; "$@"; }
show kubectl get nodes
show kubectl apply -f "$1"
show kubectl wait pod/hello --for=jsonpath={.status.phase}=Succeeded --timeout=90s || { kubectl describe pod hello; exit 1; }
show kubectl logs hello
show kubectl delete pod hello
show kubectl apply -f "$2"
show kubectl wait pod/client --for=jsonpath={.status.phase}=Succeeded --timeout=90s || { kubectl describe pods; exit 1; }
show kubectl logs client
echo
"#;

const BAR_WIDTH: u64 = 30;

fn main() -> Result<()> {
    tokio::runtime::Runtime::new()?.block_on(demonstrate())
}

async fn demonstrate() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [outrigger, hello, service] = &arguments[..] else {
        bail!("usage: demo OUTRIGGER POD_MANIFEST SERVICE_MANIFEST")
    };
    let collector = Collector::start(Protocol::Http).await?;
    // Ctrl-C is for `outrigger dev`, which must be waited for while it clears up.
    let _interrupts = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::interrupt())?;
    let mut dev = Command::new(outrigger);
    dev.args(["dev", "--services", "--", "sh", "-ec", STEPS, "demo"]).args([hello, service]);
    dev.envs(collector.environment()).env("OTEL_BSP_SCHEDULE_DELAY", "100").env("NO_PROXY", "127.0.0.1");
    ensure!(dev.status().await.context("cannot run outrigger")?.success(), "the demo did not finish");

    let mut spans = collector.spans();
    let trace = spans
        .iter()
        .filter(|span| span.name == "pod.create")
        .min_by_key(|span| span.start)
        .context("no pod.create span arrived")?
        .trace
        .clone();
    spans.retain(|span| span.trace == trace);
    println!("\nThe trace of pod hello, {trace}, as received over OTLP:\n");
    println!("{:>9} {:>9}  {:width$}  span", "start ms", "took ms", "", width = BAR_WIDTH as usize);
    print_children(&spans, "", 0);
    Ok(())
}

fn print_children(spans: &[Span], parent: &str, depth: usize) {
    let first = spans.iter().map(|span| span.start).min().unwrap_or_default();
    let last = spans.iter().map(|span| span.end).max().unwrap_or_default();
    let column = |time: u64| (time.saturating_sub(first) * BAR_WIDTH / (last.saturating_sub(first) + 1)) as usize;
    let millis = |from: u64, to: u64| to.saturating_sub(from) as f64 / 1e6;
    for span in spans.iter().filter(|span| span.parent == parent) {
        let bar = " ".repeat(column(span.start)) + &"█".repeat(column(span.end).saturating_sub(column(span.start)) + 1);
        let notes = ["k8s.container.name", "k8s.pod.phase"].iter().filter_map(|&key| span.attributes.get(key));
        let notes: String = notes.chain(&span.error).map(|note| format!(" ({note})")).collect();
        println!(
            "{:>9.1} {:>9.1}  {bar:width$}  {}{}{notes}",
            millis(first, span.start),
            millis(span.start, span.end),
            "  ".repeat(depth),
            span.name,
            width = BAR_WIDTH as usize
        );
        print_children(spans, &span.id, depth + 1);
    }
}
