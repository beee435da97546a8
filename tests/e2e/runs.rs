//! Run reports, time limits and clean-up, with a real HTTP receiver.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use anyhow::Result;
use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::harness::*;

pub(crate) fn tests() -> Vec<Test> {
    vec![
        test!(each_state_is_reported_in_order_and_signed),
        test!(no_report_is_lost_while_the_receiver_is_down_and_the_node_is_killed),
        test!(posts_that_hang_hold_no_other_pod_s_reports),
        test!(a_finished_run_is_deleted_only_after_its_report),
        test!(a_job_counts_its_pods_before_they_are_cleaned_up),
    ]
}

struct Receiver {
    url: String,
    /// What it answers. It keeps an event only with 200 or 409, and never answers for a pod named `hang-…`.
    status: Arc<AtomicU16>,
    kept: Arc<Mutex<Vec<(HeaderMap, String)>>>,
    _server: AbortOnDropHandle<()>,
}

impl Receiver {
    async fn start(status: u16) -> Result<Self> {
        let (status, kept) = (Arc::new(AtomicU16::new(status)), Arc::new(Mutex::new(Vec::new())));
        let (answer, keep) = (status.clone(), kept.clone());
        let receive = async move |headers: HeaderMap, body: String| {
            if body.contains(r#""name":"hang-"#) {
                std::future::pending::<()>().await;
            }
            let status = answer.load(Ordering::Relaxed);
            if matches!(status, 200 | 409) {
                keep.lock().push((headers, body));
            }
            StatusCode::from_u16(status).unwrap()
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("--report-url=http://{}/hook", listener.local_addr()?);
        let router = axum::Router::new().route("/hook", axum::routing::post(receive));
        let server = tokio::spawn(async { axum::serve(listener, router).await.unwrap() });
        Ok(Self { url, status, kept, _server: AbortOnDropHandle::new(server) })
    }

    fn events(&self, pod: &str) -> Vec<Value> {
        let all = self.kept.lock().iter().map(|(_, body)| serde_json::from_str(body).unwrap()).collect::<Vec<Value>>();
        all.into_iter().filter(|event| event["data"]["name"] == pod).collect()
    }

    /// Waits until the pod's reports are exactly `states`, and returns the last.
    async fn sees(&self, pod: &str, states: &[&str]) -> Result<Value> {
        let exactly =
            |events: &Vec<Value>| events.iter().map(|event| &event["data"]["state"]).eq(states.iter().copied());
        let mut events = until(&format!("{states:?} of {pod}"), async || Ok(self.events(pod)), exactly).await?;
        Ok(events.pop().unwrap())
    }
}

fn run() -> Value {
    json!({"labels": {"ci": "true"}})
}

async fn each_state_is_reported_in_order_and_signed() -> Result<()> {
    let (receiver, secrets) = (Receiver::start(409).await?, scratch("report-secrets"));
    std::fs::write(secrets.join("token"), "open-sesame\r\n")?;
    std::fs::write(secrets.join("key"), "k3y\n")?;
    let node = shared()
        .await?
        .node(Backend::Local)
        .flag(&receiver.url)
        .flag("--report-selector=ci=true")
        .flag("--report-pull-tries=2");
    let node = node.flag(format!("--report-token-file={}/token", secrets.display()));
    let node = node.flag(format!("--report-hmac-key-file={}/key", secrets.display())).start().await?;
    node.case(async |c| {
        c.apply_example("run.yaml").await?;
        c.start("unselected", c.spec([c.sh("true")])).await?;
        let good = c.start_with("good", run(), c.spec([c.sh("true")])).await?;
        c.start_with("bad", run(), c.spec([c.sh("exit 7")])).await?;
        c.start_with("imageless", run(), c.spec([c.sh("true").with(json!({"image": c.image("absent:1")}))])).await?;
        c.start_with("cut", run(), c.spec([c.sh(IDLE)]).grace(2)).await?;
        c.ready("cut").await?;
        c.delete("pods/cut").await?;

        let event = receiver.sees("good", &["running", "succeeded"]).await?;
        assert_eq!(event["id"], format!("{}.succeeded", good.uid()));
        assert_eq!([&event["specversion"], &event["type"]], ["1.0", "outrigger.run.succeeded"]);
        assert_eq!(
            [&event["data"]["labels"], &event["data"]["exitCodes"]],
            [&json!({"ci": "true"}), &json!({"main": 0})]
        );
        assert!(event["data"]["startTime"].is_string() && event["data"]["endTime"].is_string(), "{event}");
        assert!(event["traceparent"].as_str().unwrap().contains(&good.uid().replace('-', "")));
        assert_eq!(receiver.sees("bad", &["running", "failed"]).await?["data"]["exitCodes"]["main"], 7);
        assert_eq!(receiver.sees("imageless", &["running", "failed"]).await?["data"]["reason"], "ErrImagePull");
        receiver.sees("cut", &["running", "aborted", "cleanup"]).await?;
        receiver.sees("build", &["running", "timed_out"]).await?;
        assert_eq!(c.ended("build").await?["status"]["reason"], "DeadlineExceeded");
        assert_eq!(c.ended("imageless").await?.phase(), "Failed");
        c.delete("pods/good").await?;
        receiver.sees("good", &["running", "succeeded", "cleanup"]).await?;
        c.ended("unselected").await?;
        assert_eq!(receiver.events("unselected"), Vec::<Value>::new());
        Ok(())
    })
    .await?;

    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, b"k3y");
    for (headers, body) in receiver.kept.lock().iter() {
        let tag: String = hex::encode(ring::hmac::sign(&key, body.as_bytes()));
        assert_eq!(headers["x-outrigger-signature-256"], format!("sha256={tag}"));
        assert_eq!(headers["authorization"], "Bearer open-sesame");
    }
    assert!(!node.program.log().contains("open-sesame"));
    Ok(())
}

async fn no_report_is_lost_while_the_receiver_is_down_and_the_node_is_killed() -> Result<()> {
    let receiver = Receiver::start(503).await?;
    let node = shared().await?.node(Backend::Local).flag(&receiver.url).start().await?;
    node.case(async |c| {
        for (name, script) in [("good", "true"), ("bad", "exit 7"), ("cut", IDLE), ("vanished", IDLE), ("late", IDLE)] {
            c.start(name, c.spec([c.sh(script)]).grace(2)).await?;
        }
        for name in ["cut", "vanished", "late"] {
            c.ready(name).await?;
        }
        for name in ["good", "bad"] {
            c.ended(name).await?;
        }
        c.event("bad", "ReportFailed").await?;
        for name in ["good", "cut"] {
            c.delete(&format!("pods/{name}")).await?;
            c.gone(name).await?;
        }

        node.program.kill().await;
        c.request(Method::DELETE, "pods/vanished?gracePeriodSeconds=0", None).await?;
        c.patch("pods/late", json!({"metadata": {"annotations": {"outrigger/timeout": "1ms"}}})).await?;
        receiver.status.store(200, Ordering::Relaxed);
        node.program.start().await?;
        receiver.sees("good", &["running", "succeeded", "cleanup"]).await?;
        receiver.sees("cut", &["running", "aborted", "cleanup"]).await?;
        receiver.sees("vanished", &["running", "unknown", "cleanup"]).await?;
        receiver.sees("bad", &["running", "failed"]).await?;
        receiver.sees("late", &["running", "timed_out"]).await?;
        let stored = async || Ok(std::fs::read_dir(node.root.join("reports"))?.count());
        until("only the records of the two pods that exist", stored, |count| *count == 2).await.map(drop)
    })
    .await
}

async fn posts_that_hang_hold_no_other_pod_s_reports() -> Result<()> {
    let receiver = Receiver::start(200).await?;
    let node = shared().await?.node(Backend::Mock).flag(&receiver.url).flag("--report-timeout=1h").start().await?;
    node.case(async |c| {
        for number in 0..20 {
            c.start(&format!("hang-{number}"), c.spec([c.sh(IDLE)])).await?;
        }
        c.ready("hang-19").await?;
        c.start_with("good", json!({"annotations": {"mock.outrigger/run-for": "10ms"}}), c.spec([c.sh("true")]))
            .await?;
        receiver.sees("good", &["running", "succeeded"]).await?;
        assert_eq!(receiver.events("hang-0"), Vec::<Value>::new());
        Ok(())
    })
    .await
}

async fn a_finished_run_is_deleted_only_after_its_report() -> Result<()> {
    let receiver = Receiver::start(503).await?;
    let node = shared()
        .await?
        .node(Backend::Mock)
        .flag(&receiver.url)
        .flag("--cleanup-after=100ms")
        .flag("--max-pod-lifetime=3s");
    let node = node.start().await?;
    node.case(async |c| {
        c.start_with("capped", json!({"annotations": {"outrigger/timeout": "10h"}}), c.spec([c.sh(IDLE)])).await?;
        c.start("plain", c.spec([c.sh(IDLE)])).await?;
        for name in ["capped", "plain"] {
            assert_eq!(c.ended(name).await?["status"]["message"], "The pod ran longer than its limit of 3s");
        }
        c.stays("plain", Duration::from_secs(1), |pod| pod["metadata"]["deletionTimestamp"].is_null()).await?;
        receiver.status.store(200, Ordering::Relaxed);
        c.gone("plain").await?;
        receiver.sees("plain", &["running", "timed_out", "cleanup"]).await.map(drop)
    })
    .await
}

async fn a_job_counts_its_pods_before_they_are_cleaned_up() -> Result<()> {
    let receiver = Receiver::start(200).await?;
    let node = shared().await?.node(Backend::Mock).flag(&receiver.url).flag("--cleanup-after=100ms").start().await?;
    node.case(async |c| {
        let brief = json!({"annotations": {"mock.outrigger/run-for": "10ms"}});
        let template = json!({"metadata": brief, "spec": c.spec([c.sh("true")])});
        c.create("jobs", "j", json!({"spec": {"completions": 3, "template": template}})).await?;
        let job =
            until("the Job's end", async || c.get("jobs/j").await, |job| job["status"]["completionTime"].is_string())
                .await?;
        assert_eq!([&job["status"]["succeeded"], &job["status"]["failed"]], [&json!(3), &Value::Null]);
        until("its pods to go", async || c.pods().await, Vec::is_empty).await.map(drop)
    })
    .await
}
