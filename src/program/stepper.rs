//! Taking a plan's steps, and moving values between the host and the GPU as they need.

use super::compiled_plan::CompiledPlan;
use super::frame::{Block, Frame};
use super::leaves::Source;
use super::status::{self, Standing};
use super::workspace::HostMemory;
use crate::backend::arrays::zeros;
use crate::backend::cpu::{Scratch, with_threads_standing_by};
use crate::backend::gpu::{Buffer, Resident, Run};
use crate::backend::spares::take_idle;
use crate::plan::{Code, Home};
use crate::sync::lock;
use crate::{Error, Result, Tensor};
use gradloom_ir::{Array, Graph, Id, Port, Type, interpreter};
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
    compiled: &'e CompiledPlan,
    host: Frame<'e>,
    scratch: Scratch,
    gpu: Option<Run<'e>>,
    /// How many steps have been begun.
    next: usize,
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
        let Some(executable) = &compiled.executable else {
            return Ok(Stepper { compiled, host, scratch, gpu: None, next: 0 });
        };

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
                Home::Shared(_) => return None,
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
        Ok(Stepper { compiled, host, scratch, gpu: Some(run), next: 0 })
    }

    /// Runs or queues the next `count` kernels.
    pub async fn advance(&mut self, count: usize) -> Result<()> {
        let end = self.next + count;
        let downloads = &self.compiled.plan.memory.downloads;
        while self.next < end {
            self.download().await?;
            let pause =
                (self.next + 1..end).find(|&step| !downloads[step].is_empty()).unwrap_or(end);
            self.on_threads(|stepper| (stepper.next..pause).try_for_each(|_| stepper.step()))?;
        }
        Ok(())
    }

    /// Runs the next kernel, and gives its time. That of a kernel on the host includes its
    /// transfers.
    pub async fn time(&mut self) -> Result<Duration> {
        let step = self.next;
        if self.compiled.plan.kernels[step].is_on_gpu() {
            self.next += 1;
            return running(&mut self.gpu).time(step).await;
        }
        let start = Instant::now();
        self.download().await?;
        let waited = start.elapsed();
        self.on_threads(|stepper| {
            let start = Instant::now();
            stepper.step().map(|()| waited + start.elapsed())
        })
    }

    /// Runs the next kernel, and gives its inputs and its outputs.
    pub async fn inspect(&mut self) -> Result<[Vec<Array>; 2]> {
        let kernel = &self.compiled.plan.kernels[self.next];
        // A shader may overwrite its input, and the host has its own only once the step has
        // downloaded them.
        let before = if kernel.is_on_gpu() {
            Some(self.arrays(&kernel.region.inputs, true).await?)
        } else {
            None
        };
        self.advance(1).await?;
        let inputs = match before {
            Some(inputs) => inputs,
            None => self.arrays(&kernel.region.inputs, false).await?,
        };
        Ok([inputs, self.arrays(&kernel.region.outputs, kernel.is_on_gpu()).await?])
    }

    async fn arrays(&mut self, ids: &[Id], are_on_gpu: bool) -> Result<Vec<Array>> {
        let plan = &*self.compiled.plan;
        let mut arrays = Vec::new();
        for &id in ids {
            arrays.push(match are_on_gpu {
                true => {
                    running(&mut self.gpu)
                        .array(plan.memory.gpu.values[&id], &plan.graph[id].ty)
                        .await?
                }
                false => self.host.array(id),
            });
        }
        Ok(arrays)
    }

    /// Whether a kernel that overwrites a parameter may have started.
    pub(super) fn has_overwritten(&self) -> bool {
        let plan = &self.compiled.plan;
        plan.kernels[..self.next]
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

    /// Brings the host what the next kernel is the first to read there.
    async fn download(&mut self) -> Result<()> {
        let memory = &self.compiled.plan.memory;
        let ids = &memory.downloads[self.next];
        if ids.is_empty() {
            return Ok(());
        }
        let mut taken = self.host.take(ids);
        let places = ids.iter().map(|id| memory.gpu.values[id]).zip(taken.places()).collect();
        let outcome = running(&mut self.gpu).download(places).await;
        self.host.put_back(taken);
        outcome
    }

    fn step(&mut self) -> Result<()> {
        let step = self.next;
        let memory = &self.compiled.plan.memory;
        let kernel = &self.compiled.plan.kernels[step];
        let region = &kernel.region;
        self.next += 1;
        match &kernel.code {
            Code::Shaders(_) => return running(&mut self.gpu).dispatch(step),
            Code::Routine(routine) => self.host.write(&region.outputs, |host, outputs| {
                let inputs: SmallVec<[_; 8]> =
                    region.inputs.iter().map(|&id| host.bytes(id)).collect();
                routine.run(&inputs, outputs, &mut self.scratch).map_err(Error::Memory)
            })?,
            Code::Interpreter => {
                require_room(&region.graph)?;
                let inputs = Vec::from_iter(region.inputs.iter().map(|&id| self.host.array(id)));
                let arrays = interpreter::run(&region.graph, &inputs).map_err(Error::graph)?;
                self.host.write(&region.outputs, |_, outputs| {
                    outputs
                        .iter_mut()
                        .zip(arrays)
                        .for_each(|(output, array)| output.copy_from_slice(array.view()));
                });
            }
        }
        for (&id, &buffer) in
            region.outputs.iter().filter_map(|id| memory.gpu.values.get_key_value(id))
        {
            running(&mut self.gpu).upload(buffer, self.host.bytes(id))?;
        }
        Ok(())
    }
}

/// The interpreter's allocations cannot fail gently, so this first tries what it holds at once:
/// about three values.
fn require_room(region: &Graph) -> Result<()> {
    let computed = region.nodes.iter().filter(|node| !node.op.is_stored());
    let bytes = computed.map(|node| node.ty.bytes()).max().unwrap_or(0).saturating_mul(3);
    let mut room = Vec::<u8>::new();
    let outcome = room.try_reserve_exact(bytes);
    std::hint::black_box(room);
    outcome.map_err(|_| {
        Error::Memory(format!(
            "the host cannot allocate the {bytes} bytes that the reference needs"
        ))
    })
}

fn running<'a, 'e>(gpu: &'a mut Option<Run<'e>>) -> &'a mut Run<'e> {
    gpu.as_mut().expect("a plan that uses the GPU has an executable")
}
