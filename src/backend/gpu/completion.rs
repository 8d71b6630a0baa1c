//! Proving from the GPU's side that submits ran to their end.
//!
//! A system may kill a submit. Vulkan and Direct3D then report the loss of the device. On Metal,
//! and so perhaps in a browser, the submit looks finished, and its buffers hold whatever they did.
//!
//! There each pass ends with a *mark*: a dispatch that adds one to a counter on the GPU. The host
//! counts the marks that it submits. Whatever it reads back starts with a *receipt*, a copy of the
//! counter, and a count that falls short gives the device up. So the proof takes no wait of its own.
//!
//! A mark is in the pass that it vouches for, as Metal has a command buffer for each pass, and
//! fails them one by one. Copies cannot be in a pass, so the next mark or receipt of their submit
//! vouches for them.

use super::Gpu;
use super::connection::lost;
use super::encoder::Commands;
use super::fault::Fault;
use crate::sync::lock;
use crate::{Error, Result};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use wgpu::{Backend, BufferUsages, DeviceType};

/// The bytes for a receipt at the start of a buffer that is read back. A whole cache line leaves
/// what follows aligned.
pub(super) const RECEIPT_BYTES: usize = 64;
const COUNTER_BYTES: u64 = size_of::<u32>() as u64;

const MARK: &str = "
@group(0) @binding(0) var<storage, read_write> marks: u32;

@compute @workgroup_size(1)
fn main() {
    marks += 1u;
}
";

/// The counts of one GPU's marks, which wrap around.
#[derive(Default)]
pub(super) struct Proof {
    /// It is made for the first submit.
    marker: OnceLock<Marker>,
    /// Its lock is held over a submit, so that it counts in the queue's order.
    tally: Mutex<Tally>,
    /// The count on the receipt that was checked last.
    proven: AtomicU32,
}

#[derive(Default)]
struct Tally {
    submitted: u32,
    /// The count that the latest receipt should have.
    last_due: u32,
}

/// The counter on the GPU, and the shader that advances it.
pub(super) struct Marker {
    counter: wgpu::Buffer,
    pipeline: wgpu::ComputePipeline,
    group: wgpu::BindGroup,
}

/// What the start of a buffer must hold once it has come back.
#[derive(Clone)]
pub(super) struct Receipt {
    proof: Option<Arc<Proof>>,
    /// It is set when its commands are submitted.
    due: Arc<AtomicU32>,
    failure: Arc<OnceLock<String>>,
}

impl Proof {
    /// There is none where the driver reports a killed submit, as a mark takes a few microseconds.
    /// They are nothing to a software adapter, on which every test thus runs with marks.
    pub fn if_needed(adapter: &wgpu::Adapter, fault: Option<Fault>) -> Option<Arc<Proof>> {
        let info = adapter.get_info();
        let is_reported = matches!(info.backend, Backend::Vulkan | Backend::Dx12)
            && !matches!(fault, Some(Fault::Kill(_)));
        (!is_reported || info.device_type == DeviceType::Cpu).then(Arc::default)
    }
}

impl Marker {
    fn new(device: &wgpu::Device) -> Marker {
        let label = Some("mark");
        let counter = device.create_buffer(&wgpu::BufferDescriptor {
            label,
            size: COUNTER_BYTES,
            usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC,
            mapped_at_creation: false,
        });
        let source = wgpu::ShaderSource::Wgsl(MARK.into());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: None,
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
            entry_point: Some("main"),
            compilation_options: Default::default(),
            cache: None,
        });
        let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: counter.as_entire_binding() }],
        });
        Marker { counter, pipeline, group }
    }

    pub fn mark(&self, pass: &mut wgpu::ComputePass<'_>) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    pub fn copy_count(&self, encoder: &mut wgpu::CommandEncoder, to: &wgpu::Buffer) {
        encoder.copy_buffer_to_buffer(&self.counter, 0, to, 0, COUNTER_BYTES);
    }
}

impl Receipt {
    /// The bytes that follow the receipt, if every submit up to theirs ran to its end.
    pub fn check<'b>(&self, bytes: &'b [u8]) -> Result<&'b [u8]> {
        if let Some(proof) = &self.proof {
            let count: u32 = bytemuck::pod_read_unaligned(&bytes[..COUNTER_BYTES as usize]);
            if count != self.due.load(Ordering::Acquire) {
                let cause = || lost("the system killed a submit before its end");
                return Err(Error::Device(self.failure.get_or_init(cause).clone()));
            }
            proof.proven.store(count, Ordering::Relaxed);
        }
        Ok(&bytes[RECEIPT_BYTES..])
    }
}

impl Gpu {
    pub(super) fn marker(&self) -> Option<&Marker> {
        Some(self.proof.as_ref()?.marker.get_or_init(|| Marker::new(&self.device)))
    }

    /// One for a submit that is yet to be recorded.
    pub(super) fn receipt(&self) -> Receipt {
        Receipt { proof: self.proof.clone(), due: Arc::default(), failure: self.failure.clone() }
    }

    /// Whether a receipt has vouched for every submit so far, or none needs to.
    pub(super) fn is_proven(&self) -> bool {
        let is_level = |proof: &Arc<Proof>| {
            lock(&proof.tally).submitted == proof.proven.load(Ordering::Relaxed)
        };
        self.proof.as_ref().is_none_or(is_level)
    }

    /// Hands commands to the queue, and counts their marks.
    pub(super) fn enqueue(&self, commands: Commands) -> Option<wgpu::SubmissionIndex> {
        let Some(proof) = &self.proof else { return self.queue.submit([commands.buffer]) };
        let mut tally = lock(&proof.tally);
        // Buffers are reused. Were a count due twice, an old receipt would pass for a killed one.
        let repeats =
            commands.receipt.is_some() && commands.marks == 0 && tally.submitted == tally.last_due;
        let lone_mark = repeats.then(|| self.record(|encoder| encoder.mark()));
        tally.submitted = tally.submitted.wrapping_add(commands.marks + u32::from(repeats));
        if let Some(receipt) = &commands.receipt {
            tally.last_due = tally.submitted;
            receipt.due.store(tally.submitted, Ordering::Release);
        }
        self.queue.submit(lone_mark.into_iter().chain([commands]).map(|own| own.buffer))
    }
}
