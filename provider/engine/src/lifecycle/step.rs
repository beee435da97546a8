//! The time going into the state machine, and the actions coming out.

use outrigger_contract::Event;

use super::actions::Action;
use crate::time::{Now, Tick};

/// One step of the state machine: the time goes in, and the actions and the next deadline come out.
pub(crate) struct Step {
    pub(crate) now: Now,
    pub(crate) actions: Vec<Action>,
    /// When the next step is due, if nothing happens before then.
    pub(crate) deadline: Option<Tick>,
}

impl Step {
    pub(crate) fn at(now: Now) -> Self {
        Self { now, actions: Vec::new(), deadline: None }
    }

    /// Whether `time` has come. If not, the deadline is moved up to it, so there are no timers to set or clear.
    pub(super) fn is_due(&mut self, time: Tick) -> bool {
        let due = time <= self.now.tick;
        if !due {
            self.deadline = Some(self.deadline.map_or(time, |earlier| earlier.min(time)));
        }
        due
    }

    pub(super) fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub(super) fn event(&mut self, event: Event) {
        self.act(Action::Event(event));
    }
}
