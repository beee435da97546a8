//! Takes images from a SIF file, an OCI layout or a `docker save` file.

#![expect(clippy::disallowed_methods, reason = "the calls that block are inside `blocking`")]

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use outrigger_contract::Error;
use outrigger_fs::blocking;
use tokio_util::sync::CancellationToken;

use super::partial::Partial;
use super::{Blob, Destination, Origin, PackedImage, is_sif};
use crate::import::{Found, Layout, parse_name, repository_of};
use crate::name::Name;
use crate::store::failed;

/// An image, and the file of each of its blobs.
type Packed = (Name, PackedImage, Vec<File>);

/// Returns the names that pods can now use. An archive is unpacked in `scratch_dir` meanwhile.
pub async fn import(path: &Path, scratch_dir: &Path, destination: &dyn Destination) -> Result<Vec<String>, Error> {
    let (source, folder, cancel) = (path.to_owned(), scratch_dir.to_owned(), CancellationToken::new());
    let _cancel_on_drop = cancel.clone().drop_guard();
    let scratch = Arc::new(blocking(move || Partial::new(&folder)).await?);
    let import = async {
        let (scratch, mut names) = (scratch.clone(), Vec::new());
        for (name, image, files) in blocking(move || read(&source, &scratch.0, &cancel)).await? {
            for (blob, file) in image.blobs.iter().zip(files) {
                if !destination.has(blob).await? {
                    destination.put(blob, &mut tokio::fs::File::from_std(file)).await?;
                }
            }
            destination.publish(&name.to_string(), &image).await?;
            names.push(name.to_string());
        }
        Ok(names)
    };
    let names = import.await.map_err(failed(format!("import {}", path.display())));
    let _ = tokio::task::spawn_blocking(move || scratch.remove()).await;
    names
}

fn measure(file: File) -> Result<(Blob, File)> {
    Ok((Blob::of(&file)?, file))
}

fn read(path: &Path, scratch: &Path, cancel: &CancellationToken) -> Result<Vec<Packed>> {
    let file = File::open(path)?;
    if is_sif(&file) {
        let (name, (blob, file)) = (parse_name(&repository_of(path))?, measure(file)?);
        let image = PackedImage::sif(name.at(blob.digest.clone()).to_string(), blob, Origin::Imported);
        return Ok(vec![(name, image, vec![file])]);
    }
    fs::create_dir(scratch)?;
    let layout = Layout::of(path, scratch, cancel)?;
    let pack = |Found { name, digest, config, layers, size }| {
        let measure_layer = |path: &Path| {
            let (blob, file) = measure(layout.open(path)?)?;
            // An OCI layout names each blob by its digest.
            let named = path.strip_prefix("blobs/sha256").ok().map(|hex| format!("sha256:{}", hex.display()));
            named.map(crate::digest::Digest::try_from).transpose()?.map(|it| it.verify(&blob.digest)).transpose()?;
            anyhow::Ok((blob, file))
        };
        let measured = layers.iter().map(|path| measure_layer(path).with_context(|| format!("layer {path:?}")));
        let (blobs, files) = measured.collect::<Result<_>>()?;
        let (id, process, diff_ids) =
            (name.at(digest).to_string(), config.process.unwrap_or_default(), config.rootfs.diff_ids);
        Ok((name, PackedImage { id, process, blobs, diff_ids, size, origin: Origin::Imported }, files))
    };
    layout.images()?.into_iter().map(pack).collect()
}
