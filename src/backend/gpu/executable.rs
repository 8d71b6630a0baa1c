//! A program's shaders, compiled, and one run of them.

use super::commands::{Command, MovedGroups, Recorder};
use super::encoder::Commands;
use super::gates::Gates;
use super::pipelines::{Pipeline, Pipelines};
use super::queue::Submission;
use super::sizes::Sizes;
use super::status::Request;
use super::{Buffer, Decode, Gpu, Status};
use crate::Result;
use crate::backend::arrays::require_room;
use crate::backend::places::{Place, Places};
use crate::backend::spares::{Need, Spares, take_idle};
use crate::backend::waiting::{IS_BROWSER, block};
use crate::sync::lock;
use gradloom_codegen::{Kernel as Shader, Part};
use gradloom_ir::{Array, Type, total_bytes};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// The dispatches in a run's first submit, which is small so that the GPU starts while the rest is
/// encoded.
const FIRST_SUBMIT: usize = 6;
const LARGEST_SUBMIT: usize = 128;
/// Those in the first submit of a run that follows an unfinished one. The GPU has work meanwhile,
/// and pauses between submits, so this holds a whole step of decoding.
const SUBMIT_BEHIND_A_RUN: usize = 512;
/// How far a loop that reads no result may run ahead of the GPU.
const RUNS_IN_FLIGHT: usize = 3;
/// How far one run may get ahead of it. A long loop would otherwise fill memory with commands.
const SUBMITS_IN_FLIGHT: usize = 64;
const RUN: &str = "run a program";

/// One kernel of a program. One that runs on the host makes no calls.
pub(crate) struct Step<'p> {
    pub calls: Vec<Call<'p>>,
    pub weight: u64,
}

/// A shader, and what each of its bindings gets.
pub(crate) struct Call<'p> {
    pub shader: &'p Shader,
    pub arguments: Vec<Argument>,
}

/// A buffer, from an offset to its end.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Argument {
    /// Its position among the plan's buffers.
    pub buffer: usize,
    pub offset: usize,
    pub writes: bool,
}

pub(crate) struct Executable {
    pub gpu: Arc<Gpu>,
    pub(super) dispatches: Vec<Dispatch>,
    /// Where each kernel's dispatches start, and where the last one's end.
    pub(super) starts: Vec<usize>,
    /// Each dispatch's share of its kernel's weight. A part of a long one has a whole submit's.
    weights: Vec<u64>,
    /// Whether it records its dispatches in [waves](super::waves).
    pub(super) overlaps: bool,
    pub(super) gates: Gates,
    pub(super) needs: Arc<[Need]>,
    idle: IdleFrames,
}

/// The frames that no run is using. Executables that share them share their scratch memory.
#[derive(Clone, Default)]
pub(crate) struct IdleFrames(Arc<Mutex<Vec<Frame>>>);

impl IdleFrames {
    /// Gives their memory back.
    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

pub(super) struct Dispatch {
    pub pipeline: Pipeline,
    pub arguments: Vec<Argument>,
    /// The uniform buffer that is bound after them, if the shader has one.
    pub sizes: Option<wgpu::Buffer>,
    pub grid: [u32; 2],
}

/// What one run leaves for the next to reuse.
#[derive(Default)]
struct Frame {
    spares: Spares<Buffer>,
    /// The buffer that gates write.
    grids: Option<Buffer>,
    /// The buffers that `groups` refer to.
    bound: Vec<wgpu::Buffer>,
    groups: Vec<wgpu::BindGroup>,
    moved: MovedGroups,
    in_flight: VecDeque<Submission>,
    /// The next run's first submit and its commands, recorded while the GPU was busy with the
    /// last run.
    ahead: Option<(Vec<Command>, Commands)>,
}

impl Executable {
    /// The dispatches of `steps`, which work on the buffers of `needs`. All have compiled.
    pub fn new(
        gpu: &Arc<Gpu>,
        steps: &[Step<'_>],
        overlaps: bool,
        needs: Arc<[Need]>,
        idle: IdleFrames,
        pipelines: &Pipelines<'_>,
    ) -> Result<Executable> {
        let mut sizes = Sizes::default();
        let mut dispatches = Vec::new();
        let mut starts = vec![0];
        let mut weights = Vec::new();
        for Step { calls, weight } in steps {
            for Call { shader, arguments } in calls {
                let dispatch = |sizes, grid| Dispatch {
                    pipeline: pipelines.get(shader),
                    arguments: arguments.clone(),
                    sizes,
                    grid,
                };
                if let Some(parts) = shader.parts() {
                    for Part { grid, sizes } in parts {
                        dispatches.push(dispatch(Some(gpu.uniform(&sizes)?), grid));
                        weights.push(gpu.heaviest_submit());
                    }
                } else {
                    dispatches.push(dispatch(sizes.of(gpu, shader)?, shader.grid));
                    weights.push(weight / calls.len() as u64);
                }
            }
            starts.push(dispatches.len());
        }
        let (gpu, gates) = (gpu.clone(), Gates::default());
        Ok(Executable { gpu, dispatches, starts, weights, overlaps, gates, needs, idle })
    }

    /// Waits until the next run would not be too far ahead of the GPU.
    pub async fn pace(&self) -> Result<()> {
        let full = |frame: &&mut Frame| frame.in_flight.len() >= RUNS_IN_FLIGHT;
        let oldest = lock(&self.idle.0)
            .last_mut()
            .filter(full)
            .and_then(|frame| frame.in_flight.pop_front());
        match oldest {
            Some(oldest) if self.gpu.may_stall => self.gpu.wait_for(oldest).await,
            _ => Ok(()),
        }
    }

    /// Begins a run, with all its memory. `given` has each buffer that the run does not own, by its
    /// position.
    pub fn begin(&self, mut given: impl FnMut(usize) -> Option<Buffer>) -> Result<Run<'_>> {
        let mut frame = take_idle(&mut lock(&self.idle.0), |frame| frame.spares.serve(&self.needs));
        if !frame.spares.serve(&self.needs) {
            // Its buffers are the host's memory, and the system grants each until it has none left.
            if self.gpu.target.is_software && !IS_BROWSER {
                let sizes = self.needs.iter().map(|need| need.bytes);
                require_room(total_bytes(sizes), "a software adapter")?;
            }
            let Frame { spares, in_flight, .. } = frame;
            frame = Frame {
                spares,
                in_flight,
                grids: self.gates.allocate(&self.gpu)?,
                ..Frame::default()
            };
            frame.spares.rearrange(&self.needs, |buffer| buffer.size() as usize);
        }
        let buffer = |at| given(at).map_or_else(|| self.spare(&mut frame, at), Ok);
        let mut buffers: Vec<Buffer> = (0..self.needs.len()).map(buffer).collect::<Result<_>>()?;
        buffers.extend(frame.grids.clone());
        let is_steady = frame.bound.iter().eq(buffers.iter().map(|buffer| &**buffer));
        if !is_steady {
            frame.ahead = None;
            self.gpu.attempt(
                || "bind a program's buffers".into(),
                || self.bind(&mut frame, &buffers),
            )?;
        }
        let is_busy = frame.in_flight.back().is_some_and(|last| !self.gpu.has_waited_for(last));
        Ok(Run {
            executable: self,
            frame,
            buffers,
            places: Places::default(),
            pending: Vec::new(),
            weight: 0,
            batch: if is_busy { SUBMIT_BEHIND_A_RUN } else { FIRST_SUBMIT },
            first: None,
            submitted: VecDeque::new(),
            is_steady,
        })
    }

    fn spare(&self, frame: &mut Frame, at: usize) -> Result<Buffer> {
        let made = &mut frame.spares.made[at];
        if let Some(free) = made.iter().find(|buffer| Arc::strong_count(buffer) == 1) {
            return Ok(free.clone());
        }
        made.truncate(1);
        made.insert(0, self.gpu.allocate(self.needs[at].bytes)?);
        Ok(made[0].clone())
    }

    /// Renews the bind groups whose buffers differ from the last run's.
    fn bind(&self, frame: &mut Frame, buffers: &[Buffer]) {
        let is_new: Vec<bool> =
            buffers.iter().enumerate().map(|(at, new)| frame.bound.get(at) != Some(new)).collect();
        for (at, dispatch) in self.dispatches.iter().enumerate() {
            if dispatch.arguments.iter().any(|argument| is_new[argument.buffer]) {
                let group = dispatch.bind(&self.gpu, buffers);
                if at < frame.groups.len() {
                    frame.groups[at] = group
                } else {
                    frame.groups.push(group)
                }
            }
        }
        frame.moved.retain(|buffer| !is_new[buffer]);
        frame.bound = buffers.iter().map(|buffer| wgpu::Buffer::clone(buffer)).collect();
    }
}

/// A run in progress. Buffers go by their position in the plan.
pub(crate) struct Run<'e> {
    executable: &'e Executable,
    frame: Frame,
    buffers: Vec<Buffer>,
    pub places: Places,
    /// The commands that are due but not submitted, and their weight.
    pending: Vec<Command>,
    weight: u64,
    batch: usize,
    /// The commands of the first submit.
    first: Option<Vec<Command>>,
    /// The latest submits, the oldest first.
    submitted: VecDeque<Submission>,
    /// Whether it has the last run's buffers, as the next one then is likely to.
    is_steady: bool,
}

impl Run<'_> {
    /// Queues the plan's next GPU kernel, which is at `step`.
    pub fn dispatch(&mut self, step: usize) -> Result<()> {
        let Executable { gpu, starts, weights, .. } = self.executable;
        for (at, weight) in (starts[step]..).zip(&weights[starts[step]..starts[step + 1]]) {
            if self.weight + weight > gpu.heaviest_submit() {
                self.submit()?;
            }
            self.pending.push(Command::dispatch(self.executable, at, &self.places));
            self.weight += weight;
        }
        if self.pending.len() >= self.batch {
            self.batch = LARGEST_SUBMIT.min(self.batch * 2);
            self.submit()?;
        }
        Ok(())
    }

    /// Queues a gate, if the executable has one of this number.
    pub fn open_gate(&mut self, number: usize) {
        let gate = self.executable.gates.by_number.get(&number);
        self.pending.extend(gate.map(|&at| Command::dispatch(self.executable, at, &self.places)));
    }

    /// Queues a copy of whole words between two buffers.
    pub fn copy(&mut self, from: Place, to: Place, bytes: usize) {
        self.pending.push(Command::Copy { from, to, bytes });
    }

    /// Runs the plan's next GPU kernel alone, and gives the time that the GPU took.
    pub async fn time(&mut self, step: usize) -> Result<Duration> {
        self.submit()?;
        let executable = self.executable;
        let own = executable.starts[step]..executable.starts[step + 1];
        let due =
            Vec::from_iter(own.clone().map(|at| Command::dispatch(executable, at, &self.places)));
        executable
            .gpu
            .attempt(|| RUN.into(), || self.frame.moved.bind(executable, &due, &self.buffers))?;
        let recorder = self.recorder();
        let weight: u64 = executable.weights[own].iter().sum();
        let together = if weight > executable.gpu.heaviest_submit() { 1 } else { due.len().max(1) };
        let mut time = Duration::ZERO;
        for commands in due.chunks(together) {
            let encode = |pass: &mut wgpu::ComputePass<'_>| {
                commands.iter().for_each(|command| recorder.dispatch(pass, command))
            };
            time += executable.gpu.time_pass(encode).await?;
        }
        Ok(time)
    }

    pub fn upload(&mut self, buffer: usize, bytes: &[u8]) -> Result<()> {
        self.submit()?;
        self.executable.gpu.write(&self.buffers[buffer], 0, bytes)
    }

    /// Fills each place from its buffer, in one wait.
    pub async fn download(&mut self, places: Vec<(usize, &mut [u8])>) -> Result<()> {
        self.submit()?;
        let parts = places
            .into_iter()
            .map(|(buffer, place)| (&self.buffers[self.places.of(buffer).buffer], place))
            .collect();
        self.executable.gpu.read(parts, || ()).await
    }

    pub async fn array(&mut self, buffer: usize, ty: &Type) -> Result<Array> {
        self.submit()?;
        let gpu = &self.executable.gpu;
        let Place { buffer, offset } = self.places.of(buffer);
        if offset == 0 {
            return gpu.array(ty, &self.buffers[buffer]).await;
        }
        let row = gpu.allocate(ty.bytes())?;
        gpu.submit("copy a row", |encoder| {
            encoder.copy_buffer_to_buffer(&self.buffers[buffer], offset as u64, &row, 0, row.size())
        })?;
        gpu.array(ty, &row).await
    }

    /// Submits what is left, without waiting for it, and gives each buffer.
    pub fn finish(mut self) -> Result<Vec<Buffer>> {
        self.submit()?;
        if let Some(first) = self.first.take().filter(|_| self.is_steady) {
            // The run is under way, and a failure here is the next one's to meet.
            let commands = self.executable.gpu.attempt(|| RUN.into(), || self.record(&first, None));
            self.frame.ahead = commands.ok().map(|commands| (first, commands));
        }
        self.frame.in_flight.extend(self.submitted.pop_back());
        lock(&self.executable.idle.0).push(self.frame);
        Ok(self.buffers)
    }

    /// Submits what is left, with a request for the status in some buffers.
    pub fn submit_with_status(&mut self, fields: &[usize], decode: Decode) -> Result<Status> {
        let gpu = &self.executable.gpu;
        let request = gpu
            .request_status(fields.iter().map(|&at| self.buffers[at].clone()).collect(), decode)?;
        let arrival = request.arrival.clone();
        let due = self.take_pending();
        let submission = gpu.send(RUN, || self.record(&due, Some(request)))?;
        self.submitted.push_back(submission.clone());
        Ok(Status::new(gpu, submission, arrival))
    }

    fn submit(&mut self) -> Result<()> {
        let due = self.take_pending();
        if due.is_empty() {
            return Ok(());
        }
        let gpu = &self.executable.gpu;
        self.first.get_or_insert_with(|| due.clone());
        let ahead = self.frame.ahead.take().filter(|(commands, _)| *commands == due);
        let commands = || ahead.map_or_else(|| self.record(&due, None), |(_, commands)| commands);
        let submission = gpu.send(RUN, commands)?;
        self.submitted.push_back(submission);
        if self.submitted.len() > SUBMITS_IN_FLIGHT
            && let Some(oldest) = self.submitted.pop_front().filter(|_| gpu.may_stall)
        {
            block(gpu.wait_for(oldest))?;
        }
        Ok(())
    }

    /// The commands that are due, which the caller must submit.
    fn take_pending(&mut self) -> Vec<Command> {
        self.weight = 0;
        let dispatches = self.pending.iter().filter(|command| command.is_dispatch()).count();
        self.executable.gpu.counters().dispatches += dispatches as u64;
        std::mem::take(&mut self.pending)
    }

    fn record(&mut self, due: &[Command], status: Option<Request>) -> Commands {
        let gpu = &self.executable.gpu;
        self.frame.moved.bind(self.executable, due, &self.buffers);
        gpu.record(|encoder| {
            self.recorder().record(encoder, due);
            if let Some(request) = status {
                gpu.encode_status(request, encoder);
            }
        })
    }

    fn recorder(&self) -> Recorder<'_> {
        let Frame { groups, moved, .. } = &self.frame;
        Recorder { executable: self.executable, buffers: &self.buffers, groups, moved }
    }
}

impl Dispatch {
    pub fn bind(&self, gpu: &Gpu, buffers: &[Buffer]) -> wgpu::BindGroup {
        self.bind_to(gpu, &self.arguments, buffers)
    }

    /// The same with other arguments than its own.
    pub fn bind_to(
        &self,
        gpu: &Gpu,
        arguments: &[Argument],
        buffers: &[Buffer],
    ) -> wgpu::BindGroup {
        let entry = |(binding, argument): (u32, &Argument)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer: &buffers[argument.buffer],
                offset: argument.offset as u64,
                size: None,
            }),
        };
        let mut entries: Vec<_> = (0..).zip(arguments).map(entry).collect();
        entries.extend(self.sizes.as_ref().map(|sizes| wgpu::BindGroupEntry {
            binding: arguments.len() as u32,
            resource: sizes.as_entire_binding(),
        }));
        gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.pipeline.layout,
            entries: &entries,
        })
    }

    pub fn encode(&self, pass: &mut wgpu::ComputePass<'_>, group: &wgpu::BindGroup) {
        pass.set_pipeline(&self.pipeline.pipeline);
        pass.set_bind_group(0, group, &[]);
        pass.dispatch_workgroups(self.grid[0], self.grid[1], 1);
    }
}
