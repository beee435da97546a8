//! Which nodes a process serves: those that it registers, and those that it adopts.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::api::ObjectMeta;

/// Picks the Nodes to adopt.
pub(crate) type Selection = Box<dyn Fn(&ObjectMeta) -> bool + Send + Sync>;
/// Says how a simulated node fares at a time, and until when.
pub(crate) type Script = Arc<dyn Fn(&ObjectMeta, Timestamp) -> (Simulated, Option<Timestamp>) + Send + Sync>;

/// The state of a node by its script. A node with none is always `Ready`.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(not(feature = "mock"), allow(dead_code))]
pub(crate) enum Simulated {
    #[default]
    Ready,
    /// For this reason. It takes in no pod, and writes nothing about those that it has.
    NotReady(String),
    /// It serves its pods, and leaves the Node's status to others.
    Frozen,
}

/// A node that the process registers.
#[derive(Clone, Default)]
pub(crate) struct Member {
    pub(crate) name: String,
    /// `None` unless it is one of many.
    pub(crate) number: Option<u16>,
    /// The labels, taints, capacity and provider id of its group.
    pub(crate) group: Option<Arc<Node>>,
}

#[derive(Default)]
pub(crate) struct Fleet {
    pub(crate) members: Vec<Member>,
    pub(crate) adopts: Option<Selection>,
    pub(crate) script: Option<Script>,
}

impl Fleet {
    /// Whether it is the one node of `--nodename`.
    pub(crate) fn is_single(&self) -> bool {
        self.adopts.is_none() && matches!(&self.members[..], [Member { number: None, .. }])
    }

    /// The name of its first member, or else its own.
    pub(crate) fn first_name<'a>(&'a self, own: &'a str) -> &'a str {
        self.members.first().map_or(own, |member| &member.name)
    }

    /// For the log, given its own name.
    pub(crate) fn describe(&self, name: &str) -> String {
        let adopted = if self.adopts.is_some() { ", and those that it adopts," } else { "" };
        match self.members.len() {
            _ if self.is_single() => format!("node {name}"),
            count => format!("the fleet {name} of {count} nodes{adopted}"),
        }
    }
}
