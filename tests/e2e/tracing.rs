//! Every step of a pod is a span, as an OTLP receiver gets it.

#[path = "../../examples/demo/collector.rs"]
pub(crate) mod collector;

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::json;
use tokio::net::TcpListener;

use self::collector::{Collector, Protocol, Span};
use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        Test::new("tracing::a_pods_life_is_one_trace_over_grpc", async || life_is_one_trace(Protocol::Grpc).await),
        Test::new("tracing::a_pods_life_is_one_trace_over_http", async || life_is_one_trace(Protocol::Http).await),
        test!(a_failed_create_has_the_error_status),
        test!(a_pod_joins_the_trace_that_its_annotation_names),
        test!(the_trace_goes_on_after_a_restart_of_the_node),
        test!(spans_are_flushed_at_exit),
        test!(a_silent_collector_holds_up_neither_pods_nor_the_exit),
        test!(json_logs_carry_the_trace_id),
    ]
}

/// A node that sends its spans to `collector` every `period_ms`.
async fn traced(backend: Backend, collector: &Collector, period_ms: &str) -> Result<Node> {
    let node = shared().await?.node(backend).env("OTEL_BSP_SCHEDULE_DELAY", period_ms);
    collector.environment().into_iter().fold(node, |node, (name, value)| node.env(name, value)).start().await
}

fn trace_of(pod: &Pod) -> String {
    pod.uid().replace('-', "")
}

/// The spans of a trace, once one of them has this name.
async fn received(collector: &Collector, trace: &str, name: &str) -> Result<Vec<Span>> {
    let look = async || Ok(collector.spans().into_iter().filter(|span| span.trace == trace).collect::<Vec<_>>());
    until(&format!("the span {name}"), look, |spans| spans.iter().any(|span| span.name == name)).await
}

#[track_caller]
fn named<'a>(spans: &'a [Span], name: &str) -> &'a Span {
    spans.iter().find(|span| span.name == name).unwrap_or_else(|| panic!("no {name} among {spans:#?}"))
}

/// The names from the top of the trace down to `span`.
fn path(spans: &[Span], span: &Span) -> String {
    match spans.iter().find(|parent| parent.id == span.parent) {
        Some(parent) => format!("{} > {}", path(spans, parent), span.name),
        None if span.parent.is_empty() => span.name.clone(),
        None => format!("{} > {}", span.parent, span.name),
    }
}

async fn life_is_one_trace(protocol: Protocol) -> Result<()> {
    let collector = Collector::start(protocol).await?;
    let node = traced(Backend::Local, &collector, "100").await?;
    node.case(async |c| {
        let main = c.sh("trap 'exit 0' TERM; echo armed; sleep 3600 & wait");
        let trace = trace_of(&c.start_ready("p", c.spec([main])).await?);
        c.logged("p", "main", "armed").await?;
        c.patch("pods/p", json!({"metadata": {"labels": {"changed": "yes"}}})).await?;
        received(&collector, &trace, "pod.update").await?;
        c.delete("pods/p").await?;
        c.gone("p").await?;
        received(&collector, &trace, "pod.delete").await?;
        // The exit sends whatever has ended since.
        assert!(node.program.terminate().await.success());

        let spans = received(&collector, &trace, "pod.delete").await?;
        let paths: BTreeSet<_> = spans.iter().map(|span| path(&spans, span)).collect();
        for expected in [
            "pod.create > queue.wait",
            "pod.create > provider.apply",
            "pod.create > sandbox.create",
            "pod.create > inputs.resolve",
            "pod.create > image.pull",
            "pod.create > container.start",
            "pod.update > provider.apply",
            "pod.status > api.patch_status",
            "pod.delete > container.stop",
            "pod.delete > provider.remove",
            "pod.delete > api.delete",
        ] {
            assert!(paths.contains(expected), "no {expected} among {paths:#?}");
        }
        assert!(paths.iter().all(|path| path.starts_with("pod.")), "a span lacks its parent: {paths:#?}");
        for span in &spans {
            assert!(span.start <= span.end && span.error.is_none(), "{span:#?}");
        }
        for span in spans.iter().filter(|span| span.parent.is_empty() || span.name == "container.start") {
            let keys = ["service.name", "k8s.pod.name", "k8s.namespace.name", "k8s.node.name"];
            assert_eq!(keys.map(|key| &span.attributes[key]), ["outrigger", "p", &c.namespace, &node.name]);
            assert_eq!(span.attributes["k8s.pod.uid"].replace('-', ""), trace);
        }
        let statuses = spans.iter().filter(|span| span.name == "pod.status");
        let phases: BTreeSet<_> = statuses.map(|span| span.attributes["k8s.pod.phase"].as_str()).collect();
        assert!(phases.contains("Running") && phases.contains("Succeeded"), "{phases:?}");
        Ok(())
    })
    .await
}

async fn a_failed_create_has_the_error_status() -> Result<()> {
    let collector = Collector::start(Protocol::Http).await?;
    let node = traced(Backend::Local, &collector, "100").await?;
    node.case(async |c| {
        let privileged = c.sh("true").with(json!({"securityContext": {"privileged": true}}));
        c.start("refused", c.spec([privileged])).await?;
        let pod = c.ended("refused").await?;
        let spans = received(&collector, &trace_of(&pod), "pod.create").await?;
        let create = named(&spans, "pod.create");
        assert!(create.error.as_ref().is_some_and(|message| message.contains("privileged")), "{create:#?}");
        assert_eq!(pod["status"]["reason"], create.attributes["k8s.pod.status.reason"]);

        let pod = c.start("unpulled", c.spec([c.sh("true").with(json!({"image": c.image("absent:1")}))])).await?;
        let spans = received(&collector, &trace_of(&pod), "image.pull").await?;
        let pull = named(&spans, "image.pull");
        assert!(pull.error.as_ref().is_some_and(|message| message.contains("absent")), "{pull:#?}");
        Ok(())
    })
    .await
}

async fn a_pod_joins_the_trace_that_its_annotation_names() -> Result<()> {
    const TRACE: &str = "7d1c0e5b9a2f4c6e8b3d5f7a9c1e2d40";
    const CALLER: &str = "1a2b3c4d5e6f7081";
    let collector = Collector::start(Protocol::Http).await?;
    let node = traced(Backend::Local, &collector, "100").await?;
    node.case(async |c| {
        let annotated = json!({"annotations": {"traceparent": format!("00-{TRACE}-{CALLER}-01")}});
        c.start_with("p", annotated, c.spec([c.sh("echo $TRACEPARENT")])).await?;
        let pod = c.ended("p").await?;
        let spans = received(&collector, TRACE, "pod.create").await?;
        let create = named(&spans, "pod.create");
        assert_eq!(create.parent, CALLER);
        assert_eq!(c.log("p", "main").await?.trim(), format!("00-{TRACE}-{}-01", create.id));
        assert!(collector.spans().iter().all(|span| span.trace != trace_of(&pod)));
        assert_eq!(c.output("plain", c.spec([c.sh("echo ${TRACEPARENT-unset}")])).await?, ["unset"]);
        Ok(())
    })
    .await
}

async fn the_trace_goes_on_after_a_restart_of_the_node() -> Result<()> {
    let collector = Collector::start(Protocol::Grpc).await?;
    let node = traced(Backend::Local, &collector, "100").await?;
    node.case(async |c| {
        let trace = trace_of(&c.start_ready("p", c.spec([c.sh(IDLE)])).await?);
        received(&collector, &trace, "container.start").await?;
        node.program.start().await?;
        let reconciles =
            async || Ok(collector.spans().into_iter().filter(|span| span.name == "node.reconcile").collect());
        let holds_the_pod = |span: &Span| ["pods.listed", "pods.held"].iter().all(|&key| span.attributes[key] == "1");
        until("a reconcile that counts the pod", reconciles, |spans: &Vec<_>| spans.iter().any(holds_the_pod)).await?;
        c.delete("pods/p").await?;
        let spans = received(&collector, &trace, "pod.delete").await?;
        assert_eq!(spans.iter().filter(|span| span.name == "container.start").count(), 1);
        Ok(())
    })
    .await
}

async fn spans_are_flushed_at_exit() -> Result<()> {
    for protocol in [Protocol::Grpc, Protocol::Http] {
        let collector = Collector::start(protocol).await?;
        let node = traced(Backend::Mock, &collector, "3600000").await?;
        node.case(async |c| {
            let pod = c.start_ready("p", c.spec([c.sh(IDLE)])).await?;
            assert!(collector.spans().is_empty());
            assert!(node.program.terminate().await.success());
            assert_eq!(named(&collector.spans(), "pod.create").trace, trace_of(&pod));
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn a_silent_collector_holds_up_neither_pods_nor_the_exit() -> Result<()> {
    // The kernel accepts connections for it, and nothing ever answers. An export would wait for an hour.
    let silent = TcpListener::bind("127.0.0.1:0").await?;
    for protocol in ["grpc", "http/protobuf"] {
        let node = shared().await?.node(Backend::Mock).env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol);
        let node = node.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", silent.local_addr()?));
        let node = node.env("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000").env("OTEL_BSP_SCHEDULE_DELAY", "1");
        let node = node.env("OTEL_BSP_MAX_QUEUE_SIZE", "4").start().await?;
        let _export = within("an export", silent.accept()).await??;
        node.case(async |c| {
            for name in ["a", "b", "c"] {
                c.start_ready(name, c.spec([c.sh(IDLE)])).await?;
                c.delete(&format!("pods/{name}")).await?;
                c.gone(name).await?;
            }
            Ok(())
        })
        .await?;
        assert!(within("the node's exit", node.program.terminate()).await?.success());
    }
    Ok(())
}

async fn json_logs_carry_the_trace_id() -> Result<()> {
    let node = shared().await?.node(Backend::Mock).flag("--log-format=json").flag("--log-level=debug").start().await?;
    node.case(async |c| {
        let trace = trace_of(&c.start_ready("p", c.spec([c.sh(IDLE)])).await?);
        until("the trace id in the log", async || Ok(node.program.log()), |log| log.contains(&trace)).await
    })
    .await?;
    node.program.terminate().await;
    for line in node.program.log().lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line)?["message"].is_string(), "{line}");
    }
    Ok(())
}
