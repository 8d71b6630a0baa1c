//! Taking a plan's steps, and moving values between the host and the GPU as they need.

use super::compiled_plan::CompiledPlan;
use super::flow::Progress;
use super::frame::{Block, Frame};
use super::leaves::Source;
use super::status::{self, Standing};
use super::workspace::HostMemory;
use crate::backend::arrays::{require_room, zeros};
use crate::backend::cpu::{Scratch, with_threads_standing_by};
use crate::backend::gpu::{Buffer, Resident, Run};
use crate::backend::places::Places;
use crate::backend::spares::take_idle;
use crate::plan::{self, Code, Home, Instruction};
use crate::sync::lock;
use crate::{Error, Result, Tensor};
use gradloom_ir::{Array, Graph, Id, Port, Type, interpreter};
use gradloom_passes::partition::Region;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::collections::HashMap;
use std::time::Duration;
use web_time::Instant;

/// An output, and a caller's buffer for it.
pub(crate) type Destination = (Port, Buffer);

/// A run whose steps have all been taken or queued.
pub(crate) struct Finished {
    /// The tensor of each of the plan's ports.
    pub tensors: Vec<Tensor>,
    pub standing: Standing,
}

/// The values of a run in progress, on the host and on the GPU.
pub(crate) struct Stepper<'e> {
    pub(super) compiled: &'e CompiledPlan,
    pub(super) host: Frame<'e>,
    scratch: Scratch,
    pub(super) gpu: Option<Run<'e>>,
    /// The position of the next instruction.
    pub(super) next: usize,
    /// The kernels before this position may have started.
    begun: usize,
    /// That of each block.
    pub(super) progress: Vec<Progress>,
    /// The condition that the next instruction has waited for.
    pub(super) fetched: Option<bool>,
    /// Whether it may queue work that has no effect, to wait less often: the steps past the end of
    /// a while loop, and a branch that is not taken.
    pub may_idle: bool,
}

impl<'e> Stepper<'e> {
    /// Allocates all that the run needs, and puts each leaf where it will be read. Inputs and
    /// parameters are in the graph's order.
    pub(super) fn new(
        compiled: &'e CompiledPlan,
        inputs: &[&Tensor],
        parameters: &[Tensor],
        prepared: &[Tensor],
        destinations: &[Destination],
    ) -> Result<Stepper<'e>> {
        let plan = &*compiled.plan;
        let stored = &compiled.leaves.stored;
        let tensor = |id: Id| match &stored[&id].source {
            &Source::Input(position) => inputs[position],
            &Source::Parameter(position) => &parameters[position],
            &Source::Prepared(position) => &prepared[position],
            Source::Constant(tensor) => tensor,
        };
        let on_host = |id: Id| Ok(Block { array: tensor(id).array()?, start: stored[&id].start });
        let is_arranged = |memory: &HostMemory| memory.spares.serve(&compiled.host_needs);
        let HostMemory { mut spares, scratch } =
            take_idle(&mut lock(&compiled.workspace.host), is_arranged);
        if !spares.serve(&compiled.host_needs) {
            spares.rearrange(&compiled.host_needs, |array| array.ty().bytes());
        }
        let host = Frame::new(plan, spares, on_host)?;
        let progress = vec![Progress::default(); plan.schedule.blocks.len()];
        let (gpu, next, begun, fetched) = Default::default();
        let stepper = Stepper {
            compiled,
            host,
            scratch,
            gpu,
            next,
            begun,
            progress,
            fetched,
            may_idle: true,
        };
        let Some(executable) = &compiled.executable else { return Ok(stepper) };

        let destinations: HashMap<Id, &Buffer> = (destinations.iter())
            .filter_map(|(port, buffer)| match plan.memory.ports[port][..] {
                [whole] => Some((whole, buffer)),
                _ => None,
            })
            .collect();
        let mut missing = Vec::new();
        let mut run = executable.begin(|at| {
            let id = match plan.memory.gpu.buffers.keys()[at] {
                Home::Leaf(id) => id,
                Home::Output(id) => return destinations.get(&id).copied().cloned(),
                Home::Shared(_) | Home::Moving(_) => return None,
            };
            let buffer = tensor(id)
                .memory(&executable.gpu)
                .map(|memory| memory.pages[stored[&id].page].clone());
            missing.extend(buffer.is_none().then_some(id));
            buffer
        })?;
        for id in missing {
            let Block { array, start } = on_host(id)?;
            run.upload(
                plan.memory.gpu.values[&id],
                &array.view()[start..][..plan.graph[id].ty.bytes()],
            )?;
        }
        Ok(Stepper { gpu: Some(run), ..stepper })
    }

    /// Takes all the memory that routines may yet ask for, and a copy of each parameter that they
    /// change if anything else can see it.
    pub(super) fn reserve(&mut self) -> Result<()> {
        let plan = &self.compiled.plan;
        let are_awake = self.compiled.threads.is_some();
        for kernel in &plan.kernels {
            if let Code::Routine(routine) = &kernel.code {
                routine.reserve(&mut self.scratch, are_awake).map_err(Error::Memory)?;
            }
        }
        plan.memory.changed_on_host.iter().try_for_each(|&old| self.host.inherit(old, old))
    }

    /// Runs or queues all that is left.
    pub async fn run(&mut self) -> Result<()> {
        while self.instruction().is_some() {
            self.wait().await?;
            self.on_threads(|stepper| {
                stepper.execute()?;
                while stepper.instruction().is_some() && !stepper.must_wait() {
                    stepper.execute()?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Follows loops and branches as far as the next kernel, and gives its position in the plan.
    /// Each call must be followed by [`Stepper::take`], [`Stepper::time`] or [`Stepper::inspect`].
    pub async fn next_kernel(&mut self) -> Result<Option<usize>> {
        while let Some(instruction) = self.instruction() {
            if let Instruction::Kernel(step) = instruction {
                return Ok(Some(step));
            }
            self.wait().await?;
            self.execute()?;
        }
        Ok(None)
    }

    /// Runs or queues the next kernel.
    pub async fn take(&mut self) -> Result<()> {
        self.wait().await?;
        self.on_threads(Stepper::execute)
    }

    /// Runs the next kernel, which is at `step`, and gives its time. That of a kernel on the host
    /// includes its transfers, unless it is in a loop or a branch.
    pub async fn time(&mut self, step: usize) -> Result<Duration> {
        if self.compiled.plan.kernels[step].is_on_gpu() {
            self.next += 1;
            return running(&mut self.gpu).time(step).await;
        }
        let start = Instant::now();
        self.wait().await?;
        let waited = start.elapsed();
        self.on_threads(|stepper| {
            let start = Instant::now();
            stepper.execute().map(|()| waited + start.elapsed())
        })
    }

    /// Runs the next kernel, which is at `step`, and gives its inputs and its outputs.
    pub async fn inspect(&mut self, step: usize) -> Result<[Vec<Array>; 2]> {
        let kernel = &self.compiled.plan.kernels[step];
        let Region { graph, inputs, outputs, .. } = &kernel.region;
        // A shader may overwrite its input, and the host has its own only once it has waited.
        self.wait().await?;
        let types = graph.inputs().map(|(.., ty)| ty).collect();
        let before = self.arrays(inputs, types, kernel.is_on_gpu()).await?;
        self.on_threads(Stepper::execute)?;
        let types = graph.outputs.iter().map(|output| &graph[output.value].ty).collect();
        Ok([before, self.arrays(outputs, types, kernel.is_on_gpu()).await?])
    }

    /// Some values, in the `types` that a region has for them.
    async fn arrays(
        &mut self,
        ids: &[Id],
        types: Vec<&Type>,
        are_on_gpu: bool,
    ) -> Result<Vec<Array>> {
        let values = &self.compiled.plan.memory.gpu.values;
        let mut arrays = Vec::new();
        for (&id, ty) in ids.iter().zip(types) {
            arrays.push(match are_on_gpu {
                true => running(&mut self.gpu).array(values[&id], ty).await?,
                false => self.host.array(id).reshape(&ty.shape),
            });
        }
        Ok(arrays)
    }

    /// Whether a kernel that overwrites a parameter may have started.
    pub(super) fn has_overwritten(&self) -> bool {
        let plan = &self.compiled.plan;
        plan.kernels[..self.begun]
            .iter()
            .flat_map(|kernel| &kernel.overwrites)
            .any(|write| plan.graph[write.old].op.is_stored())
    }

    /// Ends a run whose steps have all been taken. It does not wait for the GPU.
    pub fn finish(mut self) -> Result<Finished> {
        let CompiledPlan { plan, executable, workspace, .. } = self.compiled;
        let standing = status::read(plan, &self.host, self.gpu.as_mut())?;
        let buffers = self.gpu.take().map(Run::finish).transpose()?.unwrap_or_default();
        let tensor = |(ty, pages): (&Type, &Vec<Id>)| match (executable, &pages[..]) {
            (Some(executable), _) if plan.memory.gpu.values.contains_key(&pages[0]) => {
                let pages =
                    pages.iter().map(|id| buffers[plan.memory.gpu.values[id]].clone()).collect();
                Ok(Tensor::resident(ty.clone(), Resident::new(&executable.gpu, pages)))
            }
            (_, &[whole]) => Ok(Tensor::host(self.host.array(whole).reshape(&ty.shape))),
            _ => self.joined(ty, pages).map(Tensor::host),
        };
        let tensors: Result<_> =
            plan.port_types.iter().zip(plan.memory.ports.values()).map(tensor).collect();
        lock(&workspace.host)
            .push(HostMemory { spares: self.host.finish(), scratch: self.scratch });
        Ok(Finished { tensors: tensors?, standing })
    }

    fn joined(&self, ty: &Type, pages: &[Id]) -> Result<Array> {
        let mut whole = zeros(ty)?;
        let mut start = 0;
        for page in pages.iter().map(|&id| self.host.bytes(id)) {
            whole.bytes_mut().expect("it is new")[start..][..page.len()].copy_from_slice(page);
            start += page.len();
        }
        Ok(whole)
    }

    /// Changing threads takes longer than a small graph, so it is done once between waits, and only
    /// for kernels that need it.
    fn on_threads<T: Send>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T> + Send,
    ) -> Result<T> {
        match &self.compiled.threads {
            Some(threads) => threads.run(|| with_threads_standing_by(|| work(self))),
            None => work(self),
        }
    }

    fn instruction(&self) -> Option<Instruction> {
        self.compiled.plan.schedule.instructions.get(self.next).copied()
    }

    /// The buffer of each value on a block's side, and the places of those buffers.
    pub(super) fn side(&mut self, block: &plan::Block) -> (&'e FxHashMap<Id, usize>, &mut Places) {
        let plan = &self.compiled.plan;
        match plan.kernels[block.steps.start].is_on_gpu() {
            true => (&plan.memory.gpu.values, &mut running(&mut self.gpu).places),
            false => (&plan.memory.host.values, &mut self.host.places),
        }
    }

    /// The values from the GPU that the next instruction brings to the host.
    fn downloads(&self) -> &'e [Id] {
        let plan = &self.compiled.plan;
        match self.instruction() {
            Some(Instruction::Kernel(step)) if plan.schedule.nest_of(step).is_none() => {
                &plan.memory.downloads[step]
            }
            Some(Instruction::Open(nest)) => {
                &plan.memory.downloads[plan.schedule.nests[nest].steps.start]
            }
            _ => &[],
        }
    }

    fn must_wait(&self) -> bool {
        match self.instruction() {
            Some(Instruction::Enter(block)) => self.awaits_condition(block),
            _ => !self.downloads().is_empty(),
        }
    }

    /// Brings the host what the next instruction needs from the GPU.
    async fn wait(&mut self) -> Result<()> {
        if !self.must_wait() {
            return Ok(());
        }
        if let Some(Instruction::Enter(block)) = self.instruction() {
            return self.fetch_condition(block).await;
        }
        let memory = &self.compiled.plan.memory;
        let ids = self.downloads();
        let mut taken = self.host.take(ids);
        let places = ids.iter().map(|id| memory.gpu.values[id]).zip(taken.places()).collect();
        let outcome = running(&mut self.gpu).download(places).await;
        self.host.put_back(taken);
        outcome
    }

    /// Carries out the next instruction, whose wait is over.
    fn execute(&mut self) -> Result<()> {
        let plan = &self.compiled.plan;
        let instruction = plan.schedule.instructions[self.next];
        self.next += 1;
        match instruction {
            Instruction::Kernel(step) => return self.step(step),
            Instruction::Open(_) => {}
            Instruction::Close(nest) => {
                let nest = &plan.schedule.nests[nest];
                if !plan.kernels[nest.steps.start].is_on_gpu() {
                    self.upload(&nest.results)?;
                }
            }
            Instruction::Enter(block) => self.enter(block),
            Instruction::Leave(block) => self.leave(block),
        }
        Ok(())
    }

    fn step(&mut self, step: usize) -> Result<()> {
        let plan = &self.compiled.plan;
        let kernel = &plan.kernels[step];
        let region = &kernel.region;
        self.begun = self.begun.max(step + 1);
        match &kernel.code {
            Code::Shaders(_) => return running(&mut self.gpu).dispatch(step),
            Code::Routine(routine) => {
                let overwrite = kernel.host_overwrite();
                overwrite.map_or(Ok(()), |(old, new)| self.host.inherit(old, new))?;
                self.host.write(&region.outputs, |host, outputs| {
                    let is_old = |id| overwrite.is_some_and(|(old, _)| old == id);
                    let bytes = |&id: &Id| if is_old(id) { &[] } else { host.bytes(id) };
                    let inputs: SmallVec<[_; 8]> = region.inputs.iter().map(bytes).collect();
                    routine.run(&inputs, outputs, &mut self.scratch).map_err(Error::Memory)
                })?
            }
            Code::Interpreter => {
                require_room(interpreted_bytes(&region.graph), "the reference")?;
                let inputs = region.inputs.iter().zip(region.graph.inputs());
                let inputs = Vec::from_iter(
                    inputs.map(|(&id, (.., ty))| self.host.array(id).reshape(&ty.shape)),
                );
                let arrays = interpreter::run(&region.graph, &inputs).map_err(Error::graph)?;
                self.host.write(&region.outputs, |_, outputs| {
                    outputs
                        .iter_mut()
                        .zip(arrays)
                        .for_each(|(output, array)| output.copy_from_slice(array.view()));
                });
            }
        }
        if plan.schedule.nest_of(step).is_some() { Ok(()) } else { self.upload(&region.outputs) }
    }

    /// Gives the GPU those of the host's new values that it will read.
    fn upload(&mut self, ids: &[Id]) -> Result<()> {
        let values = &self.compiled.plan.memory.gpu.values;
        for (&id, &buffer) in ids.iter().filter_map(|id| values.get_key_value(id)) {
            running(&mut self.gpu).upload(buffer, self.host.bytes(id))?;
        }
        Ok(())
    }
}

/// What the interpreter holds at once: about three values.
fn interpreted_bytes(region: &Graph) -> usize {
    let computed = region.nodes.iter().filter(|node| !node.op.is_stored());
    computed.map(|node| node.ty.bytes()).max().unwrap_or(0).saturating_mul(3)
}

pub(super) fn running<'a, 'e>(gpu: &'a mut Option<Run<'e>>) -> &'a mut Run<'e> {
    gpu.as_mut().expect("a plan that uses the GPU has an executable")
}
