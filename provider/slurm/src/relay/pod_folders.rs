//! What the relay reads and writes in the pods' folders. Every call blocks.

#![expect(clippy::disallowed_methods, reason = "callers run this on a blocking thread")]

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;

use outrigger_contract::{ContainerUsage, PodRef, PodUid, PodUsage, Result, Timestamp};

use super::program_gc;
use crate::paths::AtPath;
use crate::protocol::pod_folder::{self, PodFolder};
use crate::protocol::records::{DesiredState, Owner, PodRecords, Submission};
use crate::protocol::requests::{SbatchOutcome, SbatchRequest};

const OUTPUT_TAIL_BYTES: u64 = 1024;

pub(super) fn list(node: &Path) -> Result<Vec<PodRef>> {
    let mut pods = Vec::new();
    for entry in fs::read_dir(node).if_present(node)?.into_iter().flatten() {
        let entry = entry.at(node)?;
        let Ok(uid) = PodUid::new(&entry.file_name().to_string_lossy()) else { continue };
        // A pod whose record cannot be read is still there to be adopted or removed.
        pods.push(match PodFolder(entry.path()).read(pod_folder::POD) {
            Ok(Some(named)) => PodRef { uid, ..named },
            _ => PodRef { namespace: "unknown".into(), name: uid.as_str().into(), uid },
        });
    }
    Ok(pods)
}

pub(super) fn create(pod: &PodFolder, id: &PodRef) -> Result<()> {
    // A request of an earlier process of the node may arrive late.
    let records = pod.read_records()?;
    if records.submission.is_some() || records.owner.is_some() {
        return Ok(());
    }
    pod_folder::make_private(&pod.0)?;
    pod.write(pod_folder::POD, id)?;
    // The program of release 0.1 would run the pod and leave `UNSTARTED` in place.
    pod.delete(pod_folder::AGENT)?;
    // Slurm fails a job whose output file it cannot make, as with a full quota.
    for name in [pod_folder::OUTPUT, pod_folder::UNSTARTED] {
        File::options().create(true).append(true).mode(0o600).open(pod.path(name)).at(&pod.path(name))?;
    }
    Ok(())
}

/// Does not make the folder: one that has been deleted must stay so.
pub(super) fn write_desired_state(pod: &PodFolder, state: &DesiredState) -> Result<()> {
    pod.write(pod_folder::DESIRED_STATE, state)
}

/// Writes what a job needs, and the submission, before `sbatch` runs.
pub(super) fn begin_submission(pod: &PodFolder, request: &SbatchRequest, at: Timestamp) -> Result<Submission> {
    let link = pod.path(pod_folder::AGENT);
    if fs::symlink_metadata(&link).if_present(&link)?.is_none() || pod.version(pod_folder::SETTINGS)?.is_none() {
        pod.delete(pod_folder::AGENT)?;
        // The runtime is settled here, since the RuntimeClass may be gone by the time the job starts.
        let has_choice = !request.settings.runtime_handlers.is_empty();
        let state = has_choice.then(|| pod.read::<DesiredState>(pod_folder::DESIRED_STATE)).transpose()?.flatten();
        let handler = state.and_then(|state| state.inputs.runtime_handler);
        pod.write(pod_folder::SETTINGS, &request.settings.for_handler(handler.as_ref())?)?;
        symlink(program_gc::own_path()?, &link).at(&link)?;
    }
    let repeated = pod.read::<Submission>(pod_folder::SUBMISSION)?.is_some();
    let submission = Submission { at, job: None, repeated, gang: request.gang.clone() };
    pod.write(pod_folder::SUBMISSION, &submission).map(|()| submission)
}

/// Adds the job's id to the submission, or deletes the submission if it is certain that no job exists.
pub(super) fn finish_submission(pod: &PodFolder, outcome: &SbatchOutcome, begun: Submission) -> Result<()> {
    match outcome {
        SbatchOutcome::Job(id) => pod.write(pod_folder::SUBMISSION, &Submission { job: Some(*id), ..begun }),
        SbatchOutcome::Later(_) | SbatchOutcome::Refused(_) if !begun.repeated => pod.delete(pod_folder::SUBMISSION),
        _ => Ok(()),
    }
}

/// Leaves out the pods whose usage cannot be read.
pub(super) fn usage(pods: Vec<(PodUid, PodFolder)>) -> Vec<PodUsage> {
    let of_pod = |(uid, pod): (PodUid, PodFolder)| {
        let containers: Vec<ContainerUsage> = pod.read(pod_folder::USAGE).ok()??;
        (!containers.is_empty()).then_some(PodUsage::new(uid, containers))
    };
    pods.into_iter().filter_map(of_pod).collect()
}

/// Keeps every job from starting the pod, unless one already has. The records show whether that has worked.
pub(super) fn withdraw(pod: &PodFolder) -> Result<PodRecords> {
    let _ = pod.try_set_owner(Owner::Withdrawn);
    pod.read_records()
}

pub(super) fn job_output_tail(pod: &PodFolder) -> Result<String> {
    let gang = pod.read::<Submission>(pod_folder::SUBMISSION).ok().flatten().and_then(|submission| submission.gang);
    let folder = gang.map_or_else(|| pod.0.clone(), |gang| pod.0.with_file_name(gang.first.as_str()));
    let (path, mut tail) = (folder.join(pod_folder::OUTPUT), Vec::new());
    let read = |mut file: File| {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(OUTPUT_TAIL_BYTES)))?;
        file.take(OUTPUT_TAIL_BYTES).read_to_end(&mut tail)
    };
    File::open(&path).and_then(read).if_present(&path)?;
    Ok(String::from_utf8_lossy(&tail).trim().into())
}
