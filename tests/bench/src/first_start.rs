//! The start of a pod whose large image the node has never seen.

mod image;
mod registry;

use anyhow::{Context, Result};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::Options;
use crate::figures::{Figure, Run, number};
use crate::measure::Target;
use crate::pods::{Stage, Template};
use image::Image;
use registry::Registry;

pub(crate) struct FirstStart {
    image: Image,
    registry: Registry,
}

impl FirstStart {
    pub(crate) async fn prepare(options: &Options) -> Result<Self> {
        let megabytes = options.image_mb;
        eprintln!("Making an image of {megabytes} MB...");
        let image = spawn_blocking(move || Image::generate(u64::from(megabytes) * 1_000_000)).await?;
        Ok(Self { image: image.context("cannot make the image")?, registry: Registry::start().await? })
    }

    pub(crate) fn sizes(&self) -> String {
        let [plain, packed] = self.image.bytes().map(|bytes| number(bytes as f64 / 1e6));
        let (files, layers) = (number(self.image.files() as f64), self.image.layers());
        format!("An image of {plain} MB ({packed} MB packed, {files} files, {layers} layers), from loopback.")
    }

    pub(crate) async fn measure(&self, target: &Target<'_>) -> Result<Run> {
        let image = self.registry.publish(self.image.variant()?);
        let batch = target.namespace.batch(1, &target.nodes, Template::idle(&image)).await?;
        // What the last run left in the page cache must not be written out at this one's cost.
        spawn_blocking(rustix::fs::sync).await?;
        sleep(target.options.settle).await;
        let cpu_seconds = || target.processes.as_ref().map(|it| it.usage().map(|usage| usage.cpu_seconds)).transpose();
        let before = cpu_seconds()?;
        let mut run = Run::from([(Figure::FirstStart, batch.time_one(0, Stage::Ready).await?)]);
        run.extend(before.zip(cpu_seconds()?).map(|(before, after)| (Figure::FirstStartCpu, after - before)));
        batch.time_one(0, Stage::Gone).await?;
        Ok(run)
    }
}
