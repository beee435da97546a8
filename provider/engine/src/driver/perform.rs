//! Turns the machine's actions into jobs.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use futures::FutureExt;
use outrigger_contract::k8s::Pod;
use outrigger_contract::{AttemptId, Sandbox};
use tokio::sync::oneshot;

use super::jobs::{Done, Tag};
use super::{Driver, calls, volumes};
use crate::check::Subject;
use crate::machine::{Action, Index, Input, Outcome, Task};

impl Driver {
    pub(super) fn perform(&mut self, action: Action) {
        match action {
            Action::Event(event) => self.link.reporter.event(event),
            Action::OpenSandbox { stands } => {
                (self.sandbox, self.provided) = Default::default();
                let manifest = self.machine.manifest().clone();
                let open = calls::open_sandbox(self.link.clone(), manifest, self.pod(), self.prior.clone(), stands);
                self.jobs.add(Tag::Binding, open.map(Done::Sandbox));
            }
            Action::ProvideVolumes => {
                let (sender, sandbox) = oneshot::channel();
                match &self.sandbox {
                    Some(sandbox) => drop(sender.send(sandbox.clone())),
                    None => self.sandbox_awaited = Some(sender),
                }
                let provide =
                    volumes::provide(self.link.clone(), self.pod(), sandbox, std::mem::take(&mut self.provided));
                self.jobs.add(Tag::Volumes, provide);
            }
            Action::DestroySandbox => {
                self.jobs.cancel(|tag| tag != Tag::Binding);
                let destroy = calls::destroy(self.sandbox.take());
                self.jobs.add(Tag::Other, destroy.map(|result| Done::Input(Input::Destroyed(result))));
            }
            Action::Run(index, attempt, task) => self.launch(index, attempt, task),
            Action::Cancel(index, lane) => self.jobs.cancel(|tag| tag == Tag::Container(index, lane)),
        }
    }

    fn launch(&mut self, index: Index, attempt: AttemptId, task: Task) {
        let tag = task.lane().map_or(Tag::Other, |lane| Tag::Container(index, lane));
        let done = move |outcome| Done::Input(Input::Container(index, outcome));
        let link = self.link.clone();
        match (task, self.sandbox.clone()) {
            (Task::Inspect(image), _) => {
                let inspect = calls::inspect(link, self.pod(), image);
                self.jobs.add(tag, inspect.map(Outcome::Inspected).map(done));
            }
            (Task::Pull(image), _) => {
                let pull = calls::pull(link, self.pod(), image);
                self.jobs.add(tag, pull.map(Outcome::Pulled).map(done));
            }
            (Task::Configure { image, target }, _) => {
                let configure = calls::configure(link, self.pod(), attempt, image, self.addresses().0, target);
                self.jobs.add(tag, configure.map(Outcome::Configured).map(done));
            }
            (Task::Hook(handler), Some(sandbox)) => {
                let subject = self.subject(sandbox, attempt);
                self.jobs.add(tag, async move { done(Outcome::Hooked(subject.hook(&handler).await)) });
            }
            (Task::Probe(kind, handler, timeout), Some(sandbox)) => {
                let subject = self.subject(sandbox, attempt);
                self.jobs.add(tag, async move {
                    done(Outcome::Probed(kind, subject.probe(kind.into(), &handler, timeout).await))
                });
            }
            (Task::Stopping, _) => {
                let span = tracing::info_span!("container.stop", k8s.container.name = &*attempt.container);
                let span = link.reporter.trace(span);
                self.jobs.add(tag, tracing::Instrument::instrument(std::future::pending(), span));
            }
            (Task::Start(spec), Some(sandbox)) => {
                self.jobs.add(Tag::Binding, calls::start(link, sandbox, spec).map(Outcome::Started).map(done));
            }
            (Task::Wait { logs_as_message }, Some(sandbox)) => {
                self.jobs.add(tag, calls::wait(link, sandbox, attempt, logs_as_message).map(Outcome::Exited).map(done));
            }
            (Task::Signal(signal), Some(sandbox)) => {
                self.jobs.add(tag, calls::signal(link, sandbox, attempt, signal).map(|()| Done::Nothing));
            }
            (task, None) => tracing::error!(k8s.pod.uid = %link.uid, ?task, "a task was ordered with no sandbox open"),
        }
    }

    fn pod(&mut self) -> Arc<Pod> {
        self.parsed.get_or_insert_with(|| self.machine.manifest().parse()).clone()
    }

    /// The pod's addresses, and whether they are its own rather than the node's.
    fn addresses(&self) -> (Vec<IpAddr>, bool) {
        let own = self.sandbox.as_ref().map(|sandbox| sandbox.ips()).filter(|ips| !ips.is_empty());
        own.map_or_else(|| (self.link.inputs.node().ips.clone(), false), |own| (own, true))
    }

    fn subject(&self, sandbox: Arc<dyn Sandbox>, attempt: AttemptId) -> Subject {
        let (ips, has_own_ip) = self.addresses();
        let ip = ips.first().copied().unwrap_or(Ipv4Addr::LOCALHOST.into());
        Subject { access: self.link.runtime.clone(), sandbox, uid: self.link.uid.clone(), attempt, ip, has_own_ip }
    }
}
