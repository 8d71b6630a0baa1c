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
            let bytes = bytemuck::cast_slice(words);
            let buffer = gpu.buffer(bytes.len(), BufferUsages::UNIFORM | BufferUsages::COPY_DST)?;
            let write = || gpu.queue.write_buffer(&buffer, 0, bytes);
            gpu.attempt(|| "upload a shader's sizes".into(), write)?;
            self.0.insert(words, buffer);
        }
        Ok(self.0.get(words).cloned())
    }
}
