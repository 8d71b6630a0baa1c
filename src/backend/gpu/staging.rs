//! Moving bytes through a few buffers that the host can map. They are reused, as new memory is slow
//! to touch.
//!
//! A large transfer goes in chunks, so that the host copies one while the GPU copies another.

use super::completion::{RECEIPT_BYTES, Receipt};
use super::encoder::Encoder;
use super::queue::Submission;
use super::{Buffer, Gpu};
use crate::backend::waiting::block;
use crate::sync::lock;
use crate::{Error, Result};
use futures_channel::oneshot::{self, Receiver};
use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Mutex;
use wgpu::{BufferAsyncError, BufferUsages, MapMode};

const CHUNK: usize = 2 << 20;
/// How many chunks may be on their way, in each direction.
const IN_FLIGHT: usize = 8;
/// An upload of at most this size goes with the next submit, through wgpu's own staging.
const SMALL: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Pool {
    /// The oldest first.
    for_writing: Mutex<VecDeque<Mapping>>,
    for_reading: Mutex<Vec<wgpu::Buffer>>,
}

/// A chunk that the host can use once the GPU is done with it.
struct Mapping {
    chunk: wgpu::Buffer,
    after: Option<Submission>,
    outcome: Receiver<Result<(), BufferAsyncError>>,
}

/// Bytes that go from an offset in a buffer, through one after a chunk's receipt, to their place.
struct Piece<'a> {
    buffer: &'a Buffer,
    from: usize,
    through: usize,
    place: &'a mut [u8],
}

impl Piece<'_> {
    /// Copies move whole words, and every buffer is padded for that.
    fn padded(&self) -> usize {
        self.place.len().next_multiple_of(16)
    }

    fn end(&self) -> usize {
        self.through + self.padded()
    }
}

/// How much of a chunk a download fills.
fn loaded_bytes(load: &[Piece<'_>]) -> usize {
    RECEIPT_BYTES + load.last().map_or(0, Piece::end)
}

impl Gpu {
    /// Writes a buffer from `offset`, a multiple of 16, after all that has been submitted.
    pub fn write(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let (staged, rest) = bytes.split_at(if bytes.len() > SMALL && self.may_stall {
            bytes.len() / 16 * 16
        } else {
            0
        });
        for (number, part) in staged.chunks(CHUNK).enumerate() {
            self.write_chunk(buffer, offset + number * CHUNK, part)?;
        }
        let (words, tail) = rest.split_at(rest.len() / 4 * 4);
        let write = || {
            if !words.is_empty() {
                self.queue.write_buffer(buffer, (offset + staged.len()) as u64, words);
            }
            if !tail.is_empty() {
                let start = offset + bytes.len() - tail.len();
                self.queue.write_buffer(buffer, start as u64, &[tail, &[0; 3]].concat()[..4]);
            }
        };
        self.attempt(|| format!("upload {} bytes", bytes.len()), write)?;
        if rest.len() > SMALL {
            // wgpu holds its own staging memory until a submit is done.
            self.submit("upload a tensor", |_| ())?;
        }
        let mut counters = self.counters();
        counters.uploads += 1;
        counters.uploaded_bytes += bytes.len() as u64;
        Ok(())
    }

    fn write_chunk(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        let oldest = Some(lock(&self.staging.for_writing)).filter(|all| all.len() >= IN_FLIGHT);
        let mapping = match oldest.and_then(|mut all| all.pop_front()) {
            Some(mapping) => mapping,
            None => {
                let chunk = self.buffer(CHUNK, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?;
                self.map(chunk, MapMode::Write, CHUNK, None)?
            }
        };
        let chunk = block(self.mapped(mapping))?;
        let length = bytes.len() as u64;
        chunk
            .get_mapped_range_mut(..length)
            .map_err(|cause| self.unmappable(cause))?
            .copy_from_slice(bytes);
        let copy = self.send("upload a tensor", || {
            chunk.unmap();
            self.record(|encoder| {
                encoder.transfer(|raw| {
                    raw.copy_buffer_to_buffer(&chunk, 0, buffer, offset as u64, length)
                })
            })
        })?;
        let mapping = self.map(chunk, MapMode::Write, CHUNK, Some(copy))?;
        lock(&self.staging.for_writing).push_back(mapping);
        Ok(())
    }

    /// Fills each place from the start of its buffer. Small ones share one submit and one wait.
    ///
    /// `meanwhile` is called once the first copies are queued, so they do not wait for what it
    /// submits.
    pub(super) async fn read<'a>(
        &self,
        parts: Vec<(&'a Buffer, &'a mut [u8])>,
        meanwhile: impl FnOnce(),
    ) -> Result<()> {
        let mut loads: Vec<Vec<Piece<'a>>> = Vec::new();
        let mut count = 0;
        let mut bytes = 0;
        for (buffer, place) in parts.into_iter().filter(|(_, place)| !place.is_empty()) {
            (count, bytes) = (count + 1, bytes + place.len() as u64);
            for (number, place) in place.chunks_mut(CHUNK).enumerate() {
                let piece = Piece { buffer, from: number * CHUNK, through: 0, place };
                match loads.last_mut().and_then(|load| Some((load.last()?.end(), load))) {
                    Some((end, load)) if end + piece.padded() <= CHUNK => {
                        load.push(Piece { through: end, ..piece })
                    }
                    _ => loads.push(vec![piece]),
                }
            }
        }

        let mut loads = loads.into_iter();
        let mut in_flight = VecDeque::new();
        let mut meanwhile = Some(meanwhile);
        loop {
            for load in loads.by_ref().take(IN_FLIGHT - in_flight.len()) {
                in_flight.push_back((self.request(&load)?, load));
            }
            if let Some(meanwhile) = meanwhile.take() {
                meanwhile();
            }
            let Some((download, load)) = in_flight.pop_front() else { break };
            self.unload(download, load).await?;
        }
        let mut counters = self.counters();
        counters.downloads += count;
        counters.downloaded_bytes += bytes;
        Ok(())
    }

    /// Waits for a download of nothing but its receipt.
    pub(super) async fn read_receipt(&self) -> Result<()> {
        self.unload(self.request(&[])?, Vec::new()).await
    }

    fn request(&self, load: &[Piece<'_>]) -> Result<(Mapping, Receipt)> {
        let spare = lock(&self.staging.for_reading).pop();
        let chunk = spare.map_or_else(
            || self.buffer(RECEIPT_BYTES + CHUNK, BufferUsages::MAP_READ | BufferUsages::COPY_DST),
            Ok,
        )?;
        let receipt = self.receipt();
        let encode = |encoder: &mut Encoder<'_>| {
            for piece in load {
                let [from, through, length] =
                    [piece.from, RECEIPT_BYTES + piece.through, piece.padded()]
                        .map(|bytes| bytes as u64);
                encoder.transfer(|raw| {
                    raw.copy_buffer_to_buffer(piece.buffer, from, &chunk, through, length)
                });
            }
            encoder.end_with_receipt(&receipt, &chunk);
        };
        let copy = self.send("download a tensor", || self.record(encode))?;
        Ok((self.map(chunk, MapMode::Read, loaded_bytes(load), Some(copy))?, receipt))
    }

    async fn unload(
        &self,
        (mapping, receipt): (Mapping, Receipt),
        load: Vec<Piece<'_>>,
    ) -> Result<()> {
        let chunk = self.mapped(mapping).await?;
        let end = loaded_bytes(&load) as u64;
        let view = chunk.get_mapped_range(..end).map_err(|cause| self.unmappable(cause))?;
        let bytes = receipt.check(&view)?;
        for Piece { through, place, .. } in load {
            place.copy_from_slice(&bytes[through..][..place.len()]);
        }
        drop(view);
        self.attempt(|| "download a tensor".into(), || chunk.unmap())?;
        lock(&self.staging.for_reading).push(chunk);
        Ok(())
    }

    fn map(
        &self,
        chunk: wgpu::Buffer,
        mode: MapMode,
        bytes: usize,
        after: Option<Submission>,
    ) -> Result<Mapping> {
        let (sender, outcome) = oneshot::channel();
        let map =
            || chunk.map_async(mode, ..bytes as u64, move |outcome| drop(sender.send(outcome)));
        self.attempt(|| "map a buffer".into(), map)?;
        Ok(Mapping { chunk, after, outcome })
    }

    async fn mapped(&self, Mapping { chunk, after, outcome }: Mapping) -> Result<wgpu::Buffer> {
        let outcome = self.receive(after.as_ref(), outcome).await?;
        outcome.unwrap_or(Err(BufferAsyncError)).map_err(|cause| self.unmappable(cause))?;
        Ok(chunk)
    }

    /// A valid request to map fails only with the device.
    fn unmappable(&self, cause: impl Display) -> Error {
        self.abandon(&format!("its memory cannot be mapped ({cause})"))
    }
}
