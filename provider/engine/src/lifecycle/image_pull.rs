//! Image pulls: the pull policy, their events, and `ImagePullBackOff`.
//!
//! Before each attempt the images of the container's volumes take their turns, and then its own.

use std::sync::Arc;
use std::time::Duration;

use outrigger_contract::{Cause, Error, ErrorKind, Image, Result};

use super::actions::Operation;
use super::container::Container;
use super::container_start::{Creation, ERROR_SHOWN_FOR, RECHECK_INTERVAL};
use super::spec::{ImageVolume, PullPolicy};
use super::step::Step;
use crate::backoff::Backoff;
use crate::time::{Tick, go_duration};

pub(super) enum ImageResult {
    Present(Box<Image>),
    Absent,
    InspectFailed(Error),
    Pulled { result: Result<Box<Image>>, took: Duration, announced: bool },
}

impl Container {
    /// The image whose turn it is.
    fn wanted_image(&self) -> (&Arc<str>, PullPolicy) {
        let mut volumes = self.spec.extras.iter().flat_map(|extras| &extras.image_volumes);
        let volume = volumes.find(|volume| volume.id.is_none());
        volume.map_or((&self.spec.image, self.spec.pull), |volume| (&volume.image, volume.pull))
    }

    pub(super) fn image_volumes(&mut self) -> impl Iterator<Item = &mut ImageVolume> {
        self.spec.extras.iter_mut().flat_map(|extras| &mut extras.image_volumes)
    }

    pub(super) fn inspect(&mut self, step: &mut Step) {
        self.set_creation(Creation::Inspecting);
        self.begin(Operation::Inspect(self.wanted_image().0.clone()), step);
    }

    pub(super) fn handle_inspected(&mut self, result: Result<Option<Box<Image>>>, step: &mut Step) {
        let image_result = match (result, self.wanted_image().1) {
            (Err(error), _) => ImageResult::InspectFailed(error),
            (Ok(Some(image)), PullPolicy::IfNotPresent | PullPolicy::Never) => ImageResult::Present(image),
            (Ok(None), PullPolicy::Never) => ImageResult::Absent,
            (Ok(_), _) => {
                self.set_creation(Creation::Pulling { since: step.now.tick, announced: false });
                return self.begin(Operation::Pull(self.wanted_image().0.clone()), step);
            }
        };
        self.set_creation(Creation::ImageChecked { image_result, at: step.now.tick });
    }

    pub(super) fn handle_pulled(&mut self, result: Result<Box<Image>>, step: &mut Step) {
        if let Some(&mut Creation::Pulling { since, announced }) = self.creation() {
            let image_result = ImageResult::Pulled { result, took: step.now.tick - since, announced };
            self.set_creation(Creation::ImageChecked { image_result, at: step.now.tick });
        }
    }

    pub(super) fn announce_pull(&self, step: &mut Step) {
        self.normal_event("Pulling", format!("Pulling image {:?}", self.wanted_image().0), step);
    }

    /// Records the events and status for the image, and returns it if the container can use it.
    pub(super) fn report_image(&mut self, image_result: ImageResult, step: &mut Step) -> Option<Box<Image>> {
        let name = self.wanted_image().0.clone();
        let recheck = Some(step.now.tick + RECHECK_INTERVAL);
        if let ImageResult::Pulled { announced: false, .. } = image_result {
            self.announce_pull(step);
        }
        match image_result {
            ImageResult::Present(image) => {
                self.normal_event("Pulled", format!("Container image {name:?} already present on machine"), step);
                return Some(image);
            }
            ImageResult::Pulled { result: Ok(image), took, .. } => {
                let (took, size) = (go_duration(took), image.size);
                let message = format!(
                    "Successfully pulled image {name:?} in {took} ({took} including waiting). Image size: {size} bytes."
                );
                self.normal_event("Pulled", message, step);
                self.failed_pulls = 0;
                return Some(image);
            }
            ImageResult::Pulled { result: Err(error), .. } => {
                self.warning_event("Failed", format!("Failed to pull image {name:?}: {error}"), step);
                self.fail_image(error.reason().unwrap_or("ErrImagePull"), error.to_string(), step);
                let until = step.now.tick + Backoff::KUBELET.next(&mut self.failed_pulls);
                self.set_creation(Creation::PullFailed { shown_until: step.now.tick + ERROR_SHOWN_FOR, until });
            }
            ImageResult::Absent => {
                let message = format!("Container image {name:?} is not present with pull policy of Never");
                self.warning_event("ErrImageNeverPull", message.as_str(), step);
                self.fail_image("ErrImageNeverPull", message, step);
                self.set_creation(Creation::Waiting { until: recheck });
            }
            ImageResult::InspectFailed(error) => {
                let (reason, verb, until) = match error.kind() {
                    ErrorKind::Rejected => ("InvalidImageName", "apply default image tag", None),
                    _ => ("ImageInspectError", "inspect image", recheck),
                };
                let message = format!("Failed to {verb} {name:?}: {error}");
                self.warning_event("InspectFailed", message.as_str(), step);
                self.fail_image(error.reason().unwrap_or(reason), message, step);
                self.set_creation(Creation::Waiting { until });
            }
        }
        None
    }

    fn fail_image(&mut self, reason: &str, message: String, step: &mut Step) {
        self.warning_event("Failed", format!("Error: {reason}"), step);
        self.waiting_cause = Some(Box::new(Cause::new(reason, message)));
    }

    pub(super) fn back_off_pull(&mut self, until: Tick, step: &mut Step) {
        let mut message = format!("Back-off pulling image {:?}", self.wanted_image().0);
        self.normal_event("BackOff", message.as_str(), step);
        if let Some(cause) = &self.waiting_cause {
            message = format!("{message}: {}: {}", cause.reason, cause.message);
        }
        self.fail_image("ImagePullBackOff", message, step);
        self.set_creation(Creation::Waiting { until: Some(until) });
    }
}
