//! Taking a plan's steps, and moving values between the host and the GPU as they need.

use super::edition::Edition;
use super::frame::{Block, Frame};
use super::leaves::Source;
use crate::backend::cpu::Scratch;
use crate::backend::gpu::{Resident, Run, lock};
use crate::backend::host::zeros;
use crate::plan::{Code, Home};
use crate::{Error, Result, Tensor};
use gradloom_ir::{Array, Graph, Id, Type, interpreter};
use smallvec::SmallVec;
use std::time::{Duration, Instant};

/// The values of a run in progress, on the host and on the GPU.
pub(crate) struct Stepper<'e> {
    edition: &'e Edition,
    host: Frame<'e>,
    scratch: Scratch,
    gpu: Option<Run<'e>>,
    /// How many steps have been begun.
    next: usize,
}

impl<'e> Stepper<'e> {
    /// Allocates all that the run needs, and puts each leaf where it will be read. Both lists are in the graph's order.
    pub(super) fn new(edition: &'e Edition, inputs: &[&Tensor], parameters: &[Tensor]) -> Result<Stepper<'e>> {
        let (plan, stored) = (&*edition.plan, &edition.leaves.stored);
        let tensor = |id: Id| match &stored[&id].source {
            &Source::Input(position) => inputs[position],
            &Source::Parameter(position) => &parameters[position],
            Source::Constant(tensor) => tensor,
        };
        let on_host = |id: Id| Ok(Block { array: tensor(id).array()?, start: stored[&id].start });
        let (spares, scratch) = lock(&edition.idle).pop().unwrap_or_default();
        let host = Frame::new(plan, spares, on_host)?;
        let Some(executable) = &edition.executable else {
            return Ok(Stepper { edition, host, scratch, gpu: None, next: 0 });
        };

        let mut missing = Vec::new();
        let mut run = executable.begin(plan, |home| {
            let Home::Leaf(id) = home else { return None };
            let buffer = tensor(id).memory(&executable.gpu).map(|memory| memory.pages[stored[&id].page].clone());
            missing.extend(buffer.is_none().then_some(id));
            buffer
        })?;
        for id in missing {
            let Block { array, start } = on_host(id)?;
            run.upload(plan.memory.gpu.values[&id], &array.view()[start..][..plan.graph[id].ty.bytes()])?;
        }
        Ok(Stepper { edition, host, scratch, gpu: Some(run), next: 0 })
    }

    /// Runs or queues the next `count` kernels.
    pub fn advance(&mut self, count: usize) -> Result<()> {
        self.on_threads(|stepper| (0..count).try_for_each(|_| stepper.step()))
    }

    /// Runs the next kernel, and gives its time. That of a kernel on the host includes its transfers.
    pub fn time(&mut self) -> Result<Duration> {
        let step = self.next;
        if self.edition.plan.kernels[step].is_on_gpu() {
            self.next += 1;
            return running(&mut self.gpu).time(step);
        }
        self.on_threads(|stepper| {
            let start = Instant::now();
            stepper.step().map(|()| start.elapsed())
        })
    }

    /// Runs the next kernel, and gives its inputs and its outputs.
    pub fn inspect(&mut self) -> Result<[Vec<Array>; 2]> {
        let plan = &*self.edition.plan;
        let kernel = &plan.kernels[self.next];
        let arrays = |stepper: &mut Self, ids: &[Id]| -> Result<Vec<Array>> {
            let array = |&id: &Id| match kernel.is_on_gpu() {
                true => running(&mut stepper.gpu).array(plan.memory.gpu.values[&id], &plan.graph[id].ty),
                false => Ok(stepper.host.array(id)),
            };
            ids.iter().map(array).collect()
        };
        // A shader may overwrite its input, and the host has its own only once the step has downloaded them.
        let before = kernel.is_on_gpu().then(|| arrays(self, &kernel.region.inputs)).transpose()?;
        self.advance(1)?;
        let inputs = before.map_or_else(|| arrays(self, &kernel.region.inputs), Ok)?;
        Ok([inputs, arrays(self, &kernel.region.outputs)?])
    }

    /// Whether a kernel that overwrites a parameter may have started.
    pub(super) fn has_overwritten(&self) -> bool {
        let plan = &self.edition.plan;
        plan.kernels[..self.next]
            .iter()
            .flat_map(|kernel| &kernel.overwrites)
            .any(|write| plan.graph[write.old].op.is_stored())
    }

    /// The tensor of each of the graph's outputs, once all steps are taken. It does not wait for the GPU.
    pub fn finish(mut self) -> Result<Vec<Tensor>> {
        let Edition { plan, executable, outputs, idle, .. } = self.edition;
        let buffers = self.gpu.take().map(Run::finish).transpose()?.unwrap_or_default();
        let tensor = |(ty, pages): (&Type, &Vec<Id>)| match (executable, &pages[..]) {
            (Some(executable), _) if plan.memory.gpu.values.contains_key(&pages[0]) => {
                let pages = pages.iter().map(|id| buffers[plan.memory.gpu.values[id]].clone()).collect();
                Ok(Tensor::resident(ty.clone(), Resident { gpu: executable.gpu.clone(), pages }))
            }
            (_, &[whole]) => Ok(Tensor::host(self.host.array(whole).reshape(&ty.shape))),
            _ => self.joined(ty, pages).map(Tensor::host),
        };
        let tensors = outputs.iter().zip(plan.memory.ports.values()).map(tensor).collect();
        lock(idle).push((self.host.finish(), self.scratch));
        tensors
    }

    fn joined(&self, ty: &Type, pages: &[Id]) -> Result<Array> {
        let (mut whole, mut start) = (zeros(ty)?, 0);
        for page in pages.iter().map(|&id| self.host.bytes(id)) {
            whole.bytes_mut().expect("it is new")[start..][..page.len()].copy_from_slice(page);
            start += page.len();
        }
        Ok(whole)
    }

    /// Changing threads takes longer than a small graph, so it is done once, and only for kernels that need it.
    fn on_threads<T: Send>(&mut self, work: impl FnOnce(&mut Self) -> Result<T> + Send) -> Result<T> {
        match &self.edition.threads {
            Some(threads) => threads.run(|| work(self)),
            None => work(self),
        }
    }

    fn step(&mut self) -> Result<()> {
        let (step, memory) = (self.next, &self.edition.plan.memory);
        let kernel = &self.edition.plan.kernels[step];
        let (region, downloads) = (&kernel.region, &memory.downloads[step]);
        self.next += 1;
        if !downloads.is_empty() {
            let buffers = downloads.iter().map(|id| memory.gpu.values[id]);
            self.host.write(downloads, |_, places| {
                running(&mut self.gpu).download(buffers.zip(places.iter_mut().map(|place| &mut **place)))
            })?;
        }
        match &kernel.code {
            Code::Shaders(_) => return running(&mut self.gpu).dispatch(step),
            Code::Routine(routine) => self.host.write(&region.outputs, |host, outputs| {
                let inputs: SmallVec<[_; 8]> = region.inputs.iter().map(|&id| host.bytes(id)).collect();
                routine.run(&inputs, outputs, &mut self.scratch).map_err(Error::Device)
            })?,
            Code::Interpreter => {
                require_room(&region.graph)?;
                let inputs = Vec::from_iter(region.inputs.iter().map(|&id| self.host.array(id)));
                let arrays = interpreter::run(&region.graph, &inputs).map_err(Error::graph)?;
                self.host.write(&region.outputs, |_, outputs| {
                    outputs.iter_mut().zip(arrays).for_each(|(output, array)| output.copy_from_slice(array.view()));
                });
            }
        }
        for (&id, &buffer) in region.outputs.iter().filter_map(|id| memory.gpu.values.get_key_value(id)) {
            running(&mut self.gpu).upload(buffer, self.host.bytes(id))?;
        }
        Ok(())
    }
}

/// The interpreter's allocations cannot fail gently, so this first tries what it holds at once: about three values.
fn require_room(region: &Graph) -> Result<()> {
    let computed = region.nodes.iter().filter(|node| !node.op.is_stored());
    let bytes = computed.map(|node| node.ty.bytes()).max().unwrap_or(0).saturating_mul(3);
    let mut room = Vec::<u8>::new();
    let outcome = room.try_reserve_exact(bytes);
    std::hint::black_box(room);
    outcome.map_err(|_| Error::Device(format!("the host cannot allocate the {bytes} bytes that the reference needs")))
}

fn running<'a, 'e>(gpu: &'a mut Option<Run<'e>>) -> &'a mut Run<'e> {
    gpu.as_mut().expect("a plan that uses the GPU has an executable")
}
