//! Events about a pod.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Cause;

/// An event's `type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum EventKind {
    /// Progress.
    Normal,
    /// Something has gone wrong.
    Warning,
}

/// Something that happened to a pod, as `kubectl describe` shows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// `Normal` or `Warning`.
    pub kind: EventKind,
    /// What happened.
    pub cause: Cause,
    /// The container that it concerns.
    pub container: Option<Arc<str>>,
}

impl Event {
    /// An event of type `Normal`.
    pub fn normal(reason: &str, message: impl Into<Box<str>>) -> Self {
        Self { kind: EventKind::Normal, cause: Cause::new(reason, message), container: None }
    }

    /// An event of type `Warning`.
    pub fn warning(reason: &str, message: impl Into<Box<str>>) -> Self {
        Self { kind: EventKind::Warning, ..Self::normal(reason, message) }
    }

    /// Ties the event to a container.
    #[must_use]
    pub fn of(mut self, container: impl Into<Arc<str>>) -> Self {
        self.container = Some(container.into());
        self
    }
}
