//! What the node and a gang's job both know of gangs.

use outrigger_contract::k8s::PodSpec;
use outrigger_contract::{Cause, ContainerState, PodReport, PodUid};
use serde::{Deserialize, Serialize};

pub(crate) const MEMBER_LOST: &str = "GangMemberLost";

/// The one job of a gang's pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GangJob {
    /// Takes the place of a pod's UID in the job's name.
    pub(crate) key: PodUid,
    /// The member whose folder has the job's output.
    pub(crate) first: PodUid,
}

/// `member` completes "… has failed or been deleted".
pub(crate) fn member_lost(member: &str) -> Cause {
    Cause::new(MEMBER_LOST, format!("{member} of the same gang has failed or been deleted"))
}

pub(crate) fn has_succeeded(spec: Option<&PodSpec>, report: &PodReport) -> bool {
    let exit_code = |name: &str| match &report.containers.iter().find(|one| &*one.name == name)?.state {
        ContainerState::Terminated(exit) => Some(exit.code),
        _ => None,
    };
    report.fault.is_none() && spec.iter().flat_map(|spec| &spec.containers).all(|one| exit_code(&one.name) == Some(0))
}
