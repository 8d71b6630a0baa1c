//! Measuring kernels: by the GPU's own clock within a run, and by the host's apart from any
//! program.

use super::executable::{Argument, Dispatch};
use super::sizes::Sizes;
use super::{Buffer, Gpu};
use crate::backend::waiting::block;
use crate::{Error, Result};
use gradloom_codegen::{Binding, Lowered, Slot};
use gradloom_ir::{Array, DType, Type};
use std::time::{Duration, Instant};
use wgpu::BufferUsages;

impl Gpu {
    /// Submits one pass, and gives the time between its timestamps.
    pub(super) async fn time_pass(
        &self,
        encode: impl FnOnce(&mut wgpu::ComputePass<'_>),
    ) -> Result<Duration> {
        if !self.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::Device(
                "profiling needs timestamps, which this GPU or its limits do not offer".into(),
            ));
        }
        let stamps =
            Buffer::new(self.buffer(16, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?);
        self.submit("time a kernel", |encoder| {
            let descriptor =
                wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
            let query_set = &self.device.create_query_set(&descriptor);
            let writes = wgpu::ComputePassTimestampWrites {
                query_set,
                beginning_of_pass_write_index: Some(0),
                end_of_pass_write_index: Some(1),
            };
            encode(&mut encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
                label: None,
                timestamp_writes: Some(writes),
            }));
            encoder.resolve_query_set(query_set, 0..2, &stamps, 0);
        })?;
        let stamps = self.array(&Type::new(DType::I64, &[2]), &stamps).await?;
        let ticks = stamps.view::<u64>()[1].saturating_sub(stamps.view::<u64>()[0]);
        Ok(Duration::from_nanos(
            (ticks as f64 * f64::from(self.queue.get_timestamp_period())) as u64,
        ))
    }
}

/// Buffers on which to try out the ways to compute one region.
pub(crate) struct Trial<'g> {
    gpu: &'g Gpu,
    inputs: Vec<Buffer>,
    /// Each output's type, what it holds before an attempt, and its buffer.
    outputs: Vec<(Type, Buffer, Buffer)>,
    scratch: Vec<Buffer>,
}

impl<'g> Trial<'g> {
    /// `outputs` are what the outputs hold beforehand, which a kernel that works in place reads.
    ///
    /// All rivals share the `scratch`, whose sizes must suit each.
    pub fn new(
        gpu: &'g Gpu,
        inputs: &[Array],
        outputs: &[Array],
        scratch: &[usize],
    ) -> Result<Trial<'g>> {
        let upload = |array: &Array| gpu.upload(array.view());
        let output = |array: &Array| {
            Ok((array.ty().clone(), upload(array)?, gpu.allocate(array.ty().bytes())?))
        };
        let inputs = inputs.iter().map(upload).collect::<Result<_>>()?;
        let scratch = scratch.iter().map(|&bytes| gpu.allocate(bytes)).collect::<Result<_>>()?;
        Ok(Trial {
            gpu,
            inputs,
            scratch,
            outputs: outputs.iter().map(output).collect::<Result<_>>()?,
        })
    }

    pub fn enter(&self, lowered: &Lowered) -> Result<Rival<'_>> {
        let gpu = self.gpu;
        let mut bound = Vec::new();
        for kernel in &lowered.kernels {
            let buffers = kernel.bindings.iter().map(|binding| match binding.slot {
                Slot::Input(position) => self.inputs[position].clone(),
                Slot::Output(position) => self.outputs[position].2.clone(),
                Slot::Scratch(position) => self.scratch[position].clone(),
            });
            let buffers: Vec<Buffer> = buffers.collect();
            let argument =
                |(buffer, &Binding { writes, .. })| Argument { buffer, offset: 0, writes };
            let dispatch = Dispatch {
                pipeline: gpu.pipeline(kernel)?,
                arguments: kernel.bindings.iter().enumerate().map(argument).collect(),
                sizes: Sizes::default().of(gpu, kernel)?,
                grid: kernel.grid,
            };
            bound.push((
                gpu.attempt(|| "bind a kernel's buffers".into(), || dispatch.bind(gpu, &buffers))?,
                dispatch,
            ));
        }
        Ok(Rival { trial: self, bound })
    }
}

/// One way to compute a trial's region, ready to run.
pub(crate) struct Rival<'t> {
    trial: &'t Trial<'t>,
    bound: Vec<(wgpu::BindGroup, Dispatch)>,
}

impl Rival<'_> {
    /// The mean time of so many runs.
    pub fn time(&self, runs: u32) -> Result<Duration> {
        const WHAT: &str = "try a kernel";
        let gpu = self.trial.gpu;
        let record = || gpu.record(|encoder| encoder.pass(|pass, _| self.encode(pass, runs)));
        let commands = gpu.attempt(|| WHAT.into(), record)?;
        let start = Instant::now();
        gpu.send(WHAT, || commands)?;
        block(gpu.wait()).map(|()| start.elapsed() / runs)
    }

    /// The same by the GPU's clock, which leaves out what others have submitted.
    pub fn time_on_gpu(&self, runs: u32) -> Result<Duration> {
        Ok(block(self.trial.gpu.time_pass(|pass| self.encode(pass, runs)))? / runs)
    }

    fn encode(&self, pass: &mut wgpu::ComputePass<'_>, runs: u32) {
        let dispatches = (0..runs).flat_map(|_| &self.bound);
        dispatches.for_each(|(group, dispatch)| dispatch.encode(pass, group));
    }

    /// The outputs of one run from the trial's first state.
    pub fn outputs(&self) -> Result<Vec<Array>> {
        let Trial { gpu, outputs, scratch, .. } = self.trial;
        // A rival must not pass on what another left there.
        gpu.submit("clear a buffer", |encoder| {
            scratch.iter().for_each(|buffer| encoder.clear_buffer(buffer, 0, None))
        })?;
        outputs.iter().try_for_each(|(_, before, buffer)| gpu.copy(before, buffer))?;
        self.time(1)?;
        outputs.iter().map(|(ty, _, buffer)| block(gpu.array(ty, buffer))).collect()
    }
}
