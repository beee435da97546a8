//! The download of one blob, which is taken up again where it breaks off.

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes};
use reqwest::header::RANGE;
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use sha2::{Digest as _, Sha256};

use super::Session;
use super::response::{accepted, explain};
use crate::digest::Digest;
use crate::manifest::Descriptor;
use crate::unpack::MAX_LAYER_BYTES;

const MAX_RESUMES: usize = 5;

pub(crate) struct Transfer<'a> {
    session: &'a Session,
    blob: &'a Descriptor,
    response: Response,
    hasher: Sha256,
    received: u64,
    /// How much had been received when `response` began.
    resumed_at: u64,
    /// How much of `response` has been received before: a registry may ignore the range and start over.
    repeated: u64,
    resumes: usize,
}

impl Session {
    /// Begins to download a blob. The URLs that a descriptor may carry are never followed.
    pub(crate) async fn transfer<'a>(&'a self, blob: &'a Descriptor) -> Result<Transfer<'a>> {
        ensure!(blob.size <= MAX_LAYER_BYTES, "it is larger than {} GiB", MAX_LAYER_BYTES >> 30);
        let (response, hasher) = (self.blob_from(blob, 0).await?, Sha256::new());
        Ok(Transfer { session: self, blob, response, hasher, received: 0, resumed_at: 0, repeated: 0, resumes: 0 })
    }

    async fn blob_from(&self, blob: &Descriptor, from: u64) -> Result<Response> {
        let range = |get: RequestBuilder| if from > 0 { get.header(RANGE, format!("bytes={from}-")) } else { get };
        accepted(self.send(Method::GET, &format!("blobs/{}", blob.digest), range).await?).await
    }
}

impl Transfer<'_> {
    /// `None` once all has come and the digest is right. Until then nothing is verified.
    pub(crate) async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        loop {
            match self.response.chunk().await {
                Ok(Some(mut chunk)) => {
                    let repeated = self.repeated.min(chunk.len() as u64);
                    chunk.advance(repeated as usize);
                    (self.repeated, self.received) = (self.repeated - repeated, self.received + chunk.len() as u64);
                    let size = self.blob.size;
                    ensure!(self.received <= size, "it is larger than the {size} bytes that the manifest gives");
                    self.hasher.update(&chunk);
                    return Ok(Some(chunk));
                }
                Ok(None) => return self.blob.digest.verify(&Digest::finish(self.hasher.clone())).map(|()| None),
                Err(_) if self.received > self.resumed_at && self.resumes < MAX_RESUMES => {
                    self.response = self.session.blob_from(self.blob, self.received).await?;
                    let is_rest = self.response.status() == StatusCode::PARTIAL_CONTENT;
                    self.repeated = if is_rest { 0 } else { self.received };
                    (self.resumed_at, self.resumes) = (self.received, self.resumes + 1);
                }
                Err(error) => return Err(explain(error)),
            }
        }
    }
}
