//! A pod's task: it feeds the machine with orders, results and the time, and carries out what comes back.

mod calls;
mod history;
mod jobs;
mod link;
mod message;
mod perform;
mod volumes;

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use outrigger_contract::k8s::Pod;
use outrigger_contract::{PodReport, Sandbox, Timestamp};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, Sleep};

use self::jobs::{Done, Jobs, Tag};
use self::link::Order;
pub(crate) use self::link::PodLink;
use self::volumes::Digests;
use crate::machine::{Input, Lane, Machine, Now, Tick, Turn};

async fn run(link: Arc<PodLink>, start_time: Timestamp, prior: Option<Arc<PodReport>>) {
    // Boxed, so that its size is not paid for as long as the pod lives.
    if let Some(mut driver) = Box::pin(Driver::begin(link, start_time, prior)).await {
        poll_fn(move |cx| driver.poll(cx)).await;
    }
}

struct Driver {
    link: Arc<PodLink>,
    machine: Machine,
    epoch: Instant,
    jobs: Jobs,
    /// Only while the machine has a deadline.
    timer: Option<Pin<Box<Sleep>>>,
    sandbox: Option<Arc<dyn Sandbox>>,
    /// Volumes that were resolved ahead of the sandbox wait for this.
    sandbox_awaited: Option<oneshot::Sender<Arc<dyn Sandbox>>>,
    provided: Digests,
    /// The manifest, only while something is being started: it is ten times the size.
    parsed: Option<Arc<Pod>>,
    /// Until the first sandbox has been opened.
    prior: Option<Arc<PodReport>>,
}

impl Driver {
    /// `None` if the pod is dismissed first, or turns out to have finished.
    async fn begin(link: Arc<PodLink>, start_time: Timestamp, prior: Option<Arc<PodReport>>) -> Option<Box<Self>> {
        let mut record = tokio::select! {
            biased;
            () = poll_fn(|cx| link.poll_dismissed(cx)) => return None,
            record = history::fetch(&link, prior.as_deref()) => record,
        };
        let Order { manifest, stop } = poll_fn(|cx| Poll::Ready(link.take_order(cx))).await?;
        let manifest = manifest?;
        let pod = manifest.parse();
        if let Some(attempts) = &mut record.attempts {
            history::complete_messages(&link, &pod, attempts).await;
        }
        let epoch = Instant::now();
        let mut turn = Turn::at(now(epoch));
        let has_inputs = link.runtime.needs_inputs();
        let mut driver = Box::new(Self {
            machine: Machine::new(manifest, &pod, start_time, has_inputs, turn.now),
            link,
            epoch,
            jobs: Jobs::default(),
            timer: None,
            sandbox: None,
            sandbox_awaited: None,
            provided: Digests::default(),
            parsed: Some(pod),
            prior,
        });
        if has_inputs {
            driver.await_change(driver.link.inputs.changes());
        }
        driver.machine.handle_history(record.attempts.as_deref(), driver.prior.as_deref(), &mut turn);
        if let Some(deadline) = stop {
            driver.machine.handle_stop(deadline, &mut turn);
        }
        driver.complete(turn);
        if let Some(report) = driver.machine.report()
            && (report != PodReport::default() || driver.prior.is_some() || record.fault_was_shown)
        {
            driver.link.reporter.report(report);
        }
        (!driver.machine.is_finished()).then_some(driver)
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        // Worked out anew rather than kept, which would cost every idle pod its size.
        let before = self.machine.report();
        while !self.machine.is_finished() {
            let Some(order) = self.link.take_order(cx) else { return self.poll_dismissal(cx) };
            let Poll::Ready(turn) = self.poll_turn(order, cx) else { break };
            self.complete(turn);
        }
        if !self.jobs.any(|tag| matches!(tag, Tag::Binding | Tag::Volumes | Tag::Container(_, Lane::Launch))) {
            self.parsed = None;
        }
        if let Some(report) = self.machine.report().filter(|after| before.as_ref() != Some(after)) {
            self.link.reporter.report(report);
        }
        if self.machine.is_finished() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Hands the machine the next thing that has happened. Orders come first, so nothing starts after a stop.
    fn poll_turn(&mut self, order: Order, cx: &mut Context<'_>) -> Poll<Turn> {
        let manifest = order.manifest.filter(|manifest| manifest != self.machine.manifest());
        if manifest.is_some() || order.stop.is_some() {
            let mut turn = Turn::at(now(self.epoch));
            if let Some(deadline) = order.stop {
                self.machine.handle_stop(deadline, &mut turn);
            }
            if let Some(manifest) = manifest {
                let pod = self.parsed.insert(manifest.parse());
                self.machine.handle_manifest(manifest, pod, &mut turn);
            }
            return Poll::Ready(turn);
        }
        let input = match (self.jobs.poll_next(cx), &mut self.timer) {
            (Poll::Ready(done), _) => self.absorb(done),
            (Poll::Pending, Some(timer)) => {
                ready!(timer.as_mut().poll(cx));
                None
            }
            (Poll::Pending, None) => return Poll::Pending,
        };
        let mut turn = Turn::at(now(self.epoch));
        if let Some(input) = input {
            self.machine.handle(input, &mut turn);
        }
        Poll::Ready(turn)
    }

    /// Keeps the part of a result that is the driver's, and returns the machine's.
    fn absorb(&mut self, done: Done) -> Option<Input> {
        match done {
            Done::Input(input) => Some(input),
            Done::Sandbox(Ok((sandbox, opened))) => {
                if let Some(volumes) = self.sandbox_awaited.take() {
                    // If they have been called off, nobody needs it.
                    let _ = volumes.send(sandbox.clone());
                }
                (self.sandbox, self.prior) = (Some(sandbox), None);
                Some(Input::Sandbox(Ok(opened)))
            }
            Done::Sandbox(Err(error)) => {
                self.jobs.cancel(|tag| tag == Tag::Volumes);
                Some(Input::Sandbox(Err(error)))
            }
            Done::Volumes(provided, digests) => {
                self.provided = digests;
                Some(Input::Volumes(provided))
            }
            Done::Changed(changes) => {
                self.await_change(changes);
                Some(Input::InputsChanged)
            }
            Done::Nothing => None,
        }
    }

    fn await_change(&mut self, mut changes: watch::Receiver<()>) {
        self.jobs.add(Tag::Other, async move {
            if changes.changed().await.is_ok() { Done::Changed(changes) } else { Done::Nothing }
        });
    }

    fn complete(&mut self, mut turn: Turn) {
        self.machine.advance(&mut turn);
        turn.actions.into_iter().for_each(|action| self.perform(action));
        let deadline = turn.deadline.and_then(|deadline| self.epoch.checked_add(deadline - Tick::default()));
        match (deadline, &mut self.timer) {
            (Some(deadline), Some(timer)) => timer.as_mut().reset(deadline),
            (deadline, timer) => *timer = deadline.map(|deadline| Box::pin(tokio::time::sleep_until(deadline))),
        }
    }

    fn poll_dismissal(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.jobs.cancel(|tag| tag != Tag::Binding);
        while self.jobs.any(|_| true) {
            ready!(self.jobs.poll_next(cx));
        }
        Poll::Ready(())
    }
}

fn now(epoch: Instant) -> Now {
    Now { tick: Tick::default() + epoch.elapsed(), wall: Timestamp::now() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size_of_future<A, B, C, F>(_: fn(A, B, C) -> F) -> usize {
        size_of::<F>()
    }

    /// A node holds tens of thousands of these.
    #[test]
    fn what_every_pod_keeps_stays_small() {
        let sizes = (size_of_future(run), size_of::<Driver>(), size_of::<PodLink>(), Machine::BYTES_PER_CONTAINER);
        assert!(sizes.0 <= 64 && sizes.1 <= 320 && sizes.2 <= 208 && sizes.3 <= 208, "{sizes:?}");
    }
}
