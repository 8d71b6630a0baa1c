//! One plan of a program, compiled, and a run of it as one step of its parameters.

use super::frame::Spares;
use super::leaves::{Leaves, Source, State};
use super::{Destination, Outputs, Stepper};
use crate::backend::cpu::Scratch;
use crate::backend::gpu::Executable;
use crate::backend::threads::Threads;
use crate::backend::waiting::{block, may_block};
use crate::parameter::Lock;
use crate::plan::{Code, Home};
use crate::{Device, Error, Graph, Parameter, Plan, Result, Tensor};
use gradloom_ir::{Port, Type};
use indexmap::IndexMap;
use std::sync::{Arc, Mutex};

pub(crate) struct Edition {
    pub plan: Arc<Plan>,
    pub(super) leaves: Leaves,
    /// The type of each of the plan's ports.
    pub(super) outputs: Vec<Type>,
    /// The GPU's kernels, if there are any.
    pub(super) executable: Option<Executable>,
    /// The device's threads, if any kernel shares out its work.
    pub(super) threads: Option<Threads>,
    /// The host's buffers that no run is using.
    pub(super) idle: Mutex<Vec<(Spares, Scratch)>>,
}

impl Edition {
    pub(super) fn new(graph: &Graph, device: &Device, plan: Plan, executable: Option<Executable>) -> Result<Edition> {
        let is_parallel = |code: &Code| matches!(code, Code::Routine(routine) if !routine.is_serial());
        Ok(Edition {
            leaves: Leaves::new(graph, &plan, executable.as_ref().map(|executable| &executable.gpu))?,
            outputs: graph.ir.outputs.iter().map(|output| graph.ir[output.value].ty.clone()).collect(),
            executable,
            threads: plan.kernels.iter().any(|kernel| is_parallel(&kernel.code)).then(|| device.threads().clone()),
            idle: Mutex::default(),
            plan: Arc::new(plan),
        })
    }

    /// Updates every parameter or none. After an error, each has its old value or says that it is lost.
    pub(super) async fn run(&self, inputs: &[&Tensor], destinations: &[Destination]) -> Result<Outputs> {
        if let Some(executable) = &self.executable {
            executable.pace().await?;
        }
        if !may_block().await {
            if self.plan.memory.downloads.iter().any(|ids| !ids.is_empty()) {
                return self.run_on_copies(inputs, destinations).await;
            }
            self.fetch(inputs).await;
        }
        self.run_locked(inputs, destinations)
    }

    fn run_locked(&self, inputs: &[&Tensor], destinations: &[Destination]) -> Result<Outputs> {
        let (mut locks, values) = self.gather(Tensor::unshare)?;
        // Writers keep their locks, and so take turns.
        for (lock, state) in locks.iter_mut().zip(self.leaves.parameters.values()) {
            lock.take_if(|_| !state.is_updated);
        }
        let mut stepper = Stepper::new(self, inputs, &values, destinations)?;
        let steps = block(stepper.advance(self.plan.kernels.len()));
        let is_spoilt = steps.is_ok() || stepper.has_overwritten();
        match steps.and_then(|()| stepper.finish()) {
            Err(cause) if is_spoilt => Err(self.roll_back(&mut locks, &values, cause)),
            tensors => Ok(self.commit(locks, tensors?)),
        }
    }

    /// A run that yields midway can hold no lock, and may be dropped. It starts over if another has updated meanwhile.
    async fn run_on_copies(&self, inputs: &[&Tensor], destinations: &[Destination]) -> Result<Outputs> {
        loop {
            let (mut stepper, values) = self.rehearse(inputs, destinations).await?;
            stepper.advance(self.plan.kernels.len()).await?;
            let (tensors, states) = (stepper.finish()?, self.leaves.parameters.values());
            let locks = Parameter::lock_all(states.clone().map(|state| &state.parameter));
            let mut updated = locks.iter().zip(&values).zip(states).filter(|(_, state)| state.is_updated);
            if updated.all(|((now, before), _)| now.as_ref().is_ok_and(|now| now.is(before))) {
                return Ok(self.commit(locks.into_iter().map(Some).collect(), tensors));
            }
        }
    }

    /// Downloads the leaves that the host reads, before any lock is taken. A failure shows again when one is used.
    async fn fetch(&self, inputs: &[&Tensor]) {
        loop {
            let is_read = |id| self.plan.memory.host.buffers.contains_key(&Home::Leaf(id));
            let read = self.leaves.stored.iter().filter(|(id, _)| is_read(**id));
            let tensors = read.filter_map(|(_, stored)| match &stored.source {
                &Source::Input(position) => Some(inputs[position].clone()),
                &Source::Parameter(position) => self.leaves.parameters[position].parameter.get().ok(),
                Source::Constant(_) => None,
            });
            let absent = Vec::from_iter(tensors.filter(|tensor| tensor.on_host().is_none()));
            if absent.is_empty() || Tensor::download_all(&Vec::from_iter(&absent)).await.is_err() {
                return;
            }
        }
    }

    fn commit(&self, mut locks: Vec<Option<Lock<'_>>>, tensors: Vec<Tensor>) -> Outputs {
        let mut outputs = IndexMap::new();
        for (port, tensor) in self.plan.memory.ports.keys().zip(tensors) {
            match port {
                Port::Result(name) => drop(outputs.insert(name.clone(), tensor)),
                Port::Update(name) => {
                    if let Some(lock) = self.leaves.parameters.get_index_of(name).and_then(|at| locks[at].as_mut()) {
                        **lock = Ok(tensor);
                    }
                }
            }
        }
        Outputs(outputs)
    }

    /// Begins a run that changes no parameter, and gives the values from which it starts.
    pub async fn rehearse(
        &self,
        inputs: &[&Tensor],
        destinations: &[Destination],
    ) -> Result<(Stepper<'_>, Vec<Tensor>)> {
        self.fetch(inputs).await;
        let (_, values) = self.gather(|_| Ok(()))?;
        let mut copies = values.clone();
        for (copy, state) in copies.iter_mut().zip(self.leaves.parameters.values()) {
            if state.is_overwritten {
                copy.unshare()?;
            }
        }
        Ok((Stepper::new(self, inputs, &copies, destinations)?, values))
    }

    /// Locks the parameters and brings each to where it is read. Those that will be overwritten go through `claim`.
    fn gather(&self, claim: fn(&mut Tensor) -> Result<()>) -> Result<(Vec<Option<Lock<'_>>>, Vec<Tensor>)> {
        let states = self.leaves.parameters.values();
        let mut locks = Parameter::lock_all(states.clone().map(|state| &state.parameter));
        let bring = |value: &mut Tensor, state: &State| {
            if let Some(executable) = self.executable.as_ref().filter(|_| state.is_on_gpu) {
                *value = value.on(&executable.gpu)?;
            }
            if state.is_on_host {
                value.array()?;
            }
            if state.is_overwritten {
                claim(value)?;
            }
            Ok(value.clone())
        };
        let value = |(lock, state): (&mut Lock<'_>, &State)| {
            bring(lock.as_mut().map_err(|error| error.clone())?, state).map_err(|error| state.parameter.blame(error))
        };
        let values = locks.iter_mut().zip(states).map(value).collect::<Result<_>>()?;
        Ok((locks.into_iter().map(Some).collect(), values))
    }

    /// Takes back each parameter that a failed run was overwriting to its copy on the host, or else marks it as lost.
    fn roll_back(&self, locks: &mut [Option<Lock<'_>>], values: &[Tensor], cause: Error) -> Error {
        let mut first_loss = None;
        for ((lock, old), state) in locks.iter_mut().zip(values).zip(self.leaves.parameters.values()) {
            if let Some(lock) = lock.as_mut().filter(|_| state.is_overwritten) {
                let lost = || Error::Lost(format!("its only copy is gone, as a run failed while updating it: {cause}"));
                **lock = old.off_device().ok_or_else(|| state.parameter.blame(lost()));
                first_loss = first_loss.or(lock.as_ref().err().cloned());
            }
        }
        first_loss.unwrap_or(cause)
    }
}
