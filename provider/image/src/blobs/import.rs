//! Takes images from a SIF file, an OCI layout or a `docker save` file.

#![expect(clippy::disallowed_methods, reason = "the calls that block are inside `blocking`")]

use std::fs::{self, File};
use std::io::Seek;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use outrigger_contract::Error;
use outrigger_fs::blocking;
use tokio_util::sync::CancellationToken;

use super::partial::Partial;
use super::sif;
use super::{Blob, Destination, Origin, PackedImage};
use crate::digest::Digest;
use crate::import::{Found, Layout, parse_name, repository_of};
use crate::name::Name;
use crate::store::failed;
use crate::unpack;

/// An image, and the file of each of its blobs.
type Packed = (Name, PackedImage, Vec<File>);

/// Takes the images for `architecture`, and returns the names that pods can now use. An archive is unpacked
/// in `scratch_dir` meanwhile.
pub async fn import(
    path: &Path,
    scratch_dir: &Path,
    architecture: String,
    destination: &dyn Destination,
) -> Result<Vec<String>, Error> {
    let (source, folder, cancel) = (path.to_owned(), scratch_dir.to_owned(), CancellationToken::new());
    let _cancel_on_drop = cancel.clone().drop_guard();
    let scratch = Arc::new(blocking(move || Partial::new(&folder)).await?);
    let import = async {
        let (scratch, mut names) = (scratch.clone(), Vec::new());
        for (name, image, files) in blocking(move || read(&source, &scratch.0, &architecture, &cancel)).await? {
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

fn read(path: &Path, scratch: &Path, architecture: &str, cancel: &CancellationToken) -> Result<Vec<Packed>> {
    let file = File::open(path)?;
    if sif::is_sif(&file) {
        sif::root_offset(&file)?;
        let (name, (blob, file)) = (parse_name(&repository_of(path))?, measure(file)?);
        let image = PackedImage::sif(name.at(blob.digest.clone()).to_string(), blob, Origin::Imported);
        return Ok(vec![(name, image, vec![file])]);
    }
    fs::create_dir(scratch)?;
    let layout = Layout::of(path, scratch, cancel)?;
    let pack = |Found { name, digest, config, layers, size }| {
        let measure_layer = |path: &Path, diff_id: &Digest| {
            let (blob, mut file) = measure(layout.open(path)?)?;
            // An OCI layout names each blob by its digest.
            let named = path.strip_prefix("blobs/sha256").ok().map(|hex| format!("sha256:{}", hex.display()));
            named.map(Digest::try_from).transpose()?.map(|it| it.verify(&blob.digest)).transpose()?;
            // No pull could replace a layer that turns out wrong on a compute node.
            diff_id.verify(&unpack::diff_id(&file, cancel)?)?;
            file.rewind()?;
            anyhow::Ok((blob, file))
        };
        let measured = layers
            .iter()
            .zip(&config.rootfs.diff_ids)
            .map(|(path, id)| measure_layer(path, id).with_context(|| format!("layer {path:?}")));
        let (blobs, files) = measured.collect::<Result<_>>()?;
        let (id, process, diff_ids) =
            (name.at(digest).to_string(), config.process.unwrap_or_default(), config.rootfs.diff_ids);
        Ok((name, PackedImage { id, process, blobs, diff_ids, size, origin: Origin::Imported }, files))
    };
    layout.images(architecture)?.into_iter().map(pack).collect()
}
