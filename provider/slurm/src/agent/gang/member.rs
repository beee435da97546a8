//! The supervisor of one member of a gang, which is a task of the gang's job step.

use std::ffi::OsString;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};

use futures::StreamExt;
use outrigger_contract::{Error, Result};
use outrigger_fs::blocking;
use rustix::process::Signal;
use tokio::net::UdpSocket;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    FAILED_SIGNAL, GangState, Member, STATE, SUCCEEDED, ToLauncher, ToMembers, messages, parse_arguments, send,
};
use crate::agent::supervisor::{self, slurm_number};
use crate::agent::{read_required, runtime};
use crate::protocol::pod_folder::{self, PodFolder};
use crate::protocol::records::DesiredState;

/// This compute node's place in the job, its pod, and the pod's MPI ranks.
fn own_pod(arguments: &[OsString]) -> Result<(usize, PodFolder, u32)> {
    let ((mpi_ranks, pods), index) = (parse_arguments(arguments)?, slurm_number("SLURM_NODEID")? as usize);
    let pod = pods.into_iter().nth(index).ok_or_else(|| Error::rejected("the job has more compute nodes than pods"))?;
    Ok((index, pod, mpi_ranks))
}

pub(crate) async fn supervise(arguments: &[OsString]) -> Result<()> {
    // The other tasks exist so that PMIx expects their ranks, which run in the pod.
    if slurm_number("SLURM_LOCALID")? > 0 {
        return Ok(());
    }
    let (index, pod, mpi_ranks) = own_pod(arguments)?;
    let outcome = run(index, &pod, mpi_ranks).await;
    if let Err(error) = &outcome {
        let _ = writeln!(std::io::stderr(), "outrigger: member {index} of the gang: {error}");
    }
    let ended = ToLauncher::Ended { index, has_succeeded: outcome == Ok(true), has_status: outcome.is_ok() };
    send(&mut tokio::io::stdout(), &ended).await
}

/// Deletes what a supervisor that was killed has left.
pub(crate) async fn clean_up(arguments: &[OsString]) -> Result<()> {
    supervisor::clean_up(supervisor::scratch_folder(&own_pod(arguments)?.1).await?).await
}

/// Returns whether the pod has succeeded.
async fn run(index: usize, pod: &PodFolder, mpi_ranks: u32) -> Result<bool> {
    let (mut signals, mut orders) = (supervisor::signals()?, messages(tokio::io::stdin()));
    let (member, scratch) = (describe(pod).await?, PodFolder(supervisor::scratch_folder(pod).await?));
    supervisor::make_scratch(&scratch.0).await?;
    let run_pod = async {
        send(&mut tokio::io::stdout(), &ToLauncher::Ready(index, member)).await?;
        let members = loop {
            tokio::select! {
                error = supervisor::terminated(&mut signals) => return Err(error),
                order = orders.next() => match order {
                    Some(ToMembers::Start(members)) => break members,
                    Some(ToMembers::Signal(libc::SIGURG)) => {}
                    _ => return Err(Error::rejected("the gang has ended before its pods started")),
                },
            }
        };
        supervisor::take_unstarted(pod).await?;
        let write_state = |stop| {
            let (folder, state) = (scratch.clone(), GangState { members: members.clone(), index, mpi_ranks, stop });
            blocking(move || folder.write(STATE, &state))
        };
        write_state(None).await?;
        let ordered = orders.filter_map(async |order| match order {
            ToMembers::Stop(first, _) if first == index => None,
            ToMembers::Stop(_, cause) => Some(write_state(Some(cause)).await.map_or(Signal::TERM, |()| Signal::URG)),
            ToMembers::Signal(number) => Signal::from_named_raw(number),
            ToMembers::Start(_) => None,
        });
        let mut failed = signal(SignalKind::from_raw(FAILED_SIGNAL.as_raw()))?;
        let tell_failure = async {
            failed.recv().await;
            send(&mut tokio::io::stdout(), &ToLauncher::Failed(index)).await?;
            std::future::pending().await
        };
        tokio::select! {
            ran = supervisor::run_agent(pod, &scratch.0, futures::stream::select(signals, ordered)) => ran?,
            Err::<(), Error>(error) = tell_failure => return Err(error),
        }
        Ok(tokio::fs::try_exists(scratch.path(SUCCEEDED)).await?)
    };
    let outcome = run_pod.await;
    supervisor::clean_up(scratch.0).await.and(outcome)
}

async fn describe(pod: &PodFolder) -> Result<Member> {
    let folder = pod.clone();
    let state: DesiredState = blocking(move || read_required(&folder, pod_folder::DESIRED_STATE)).await?;
    let spec = state.manifest.parse().spec.clone().unwrap_or_default();
    let address = match runtime::own_address().await {
        Some(address) => address,
        None => address_towards_launcher().await.ok_or_else(|| Error::retry("the compute node has no address"))?,
    };
    Ok(Member {
        pod: state.manifest.id().name.to_string(),
        hostname: spec.hostname,
        subdomain: spec.subdomain,
        address,
    })
}

/// For a compute node whose own name resolves to loopback, as on Debian. Connecting a UDP socket sends nothing.
async fn address_towards_launcher() -> Option<IpAddr> {
    let launcher: IpAddr = std::env::var("SLURM_LAUNCH_NODE_IPADDR").ok()?.parse().ok()?;
    let any = if launcher.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { IpAddr::from([0u16; 8]) };
    let socket = UdpSocket::bind((any, 0)).await.ok()?;
    socket.connect((launcher, 9)).await.ok()?;
    Some(socket.local_addr().ok()?.ip())
}
