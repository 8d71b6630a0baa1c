//! The uniform buffers from which a shader that serves many shapes reads the numbers of one.

use super::Gpu;
use crate::Result;
use gradloom_codegen::Kernel;
use std::collections::HashMap;
use wgpu::BufferUsages;

/// The buffers of one plan, by their contents. Layers repeat, so most kernels find theirs here.
#[derive(Default)]
pub(super) struct Sizes<'k>(HashMap<&'k [u32], wgpu::Buffer>);

impl<'k> Sizes<'k> {
    /// The buffer of `kernel`, if it reads one.
    pub fn of(&mut self, gpu: &Gpu, kernel: &'k Kernel) -> Result<Option<wgpu::Buffer>> {
        let words = &kernel.sizes[..];
        if !words.is_empty() && !self.0.contains_key(words) {
            self.0.insert(words, gpu.uniform(words)?);
        }
        Ok(self.0.get(words).cloned())
    }
}

impl Gpu {
    /// A new uniform buffer that holds `words`.
    pub(super) fn uniform(&self, words: &[u32]) -> Result<wgpu::Buffer> {
        let bytes = bytemuck::cast_slice(words);
        let buffer = self.buffer(bytes.len(), BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
        let write = || self.queue.write_buffer(&buffer, 0, bytes);
        self.attempt(|| "upload a shader's sizes".into(), write).map(|()| buffer)
    }
}
