//! A compiled plan, and running it as a transaction on its parameters.
//!
//! A run locks the parameters, has a [`Stepper`] run the kernels, and then commits every update or
//! none. Where it may not block, as in a browser, a run that has to wait midway works on copies
//! instead, and starts over if another run has updated a parameter meanwhile.

use super::leaves::{Leaves, Source, State};
use super::status::Standing;
use super::stepper::Finished;
use super::{Destination, Outputs, Stepper, Workspace};
use crate::backend::gpu::{Executable, Status};
use crate::backend::spares::Need;
use crate::backend::threads::Threads;
use crate::backend::waiting::{block, may_block};
use crate::parameter::Lock;
use crate::plan::{Code, Home};
use crate::{Device, Error, Graph, Parameter, Plan, Result, Tensor};
use gradloom_ir::Port;
use indexmap::IndexMap;
use std::sync::Arc;

/// A plan with all that it needs to run: its pipelines, its stored tensors and its memory.
pub(crate) struct CompiledPlan {
    pub plan: Arc<Plan>,
    pub(super) leaves: Leaves,
    /// The GPU's kernels, if there are any.
    pub(super) executable: Option<Executable>,
    /// The device's threads, if any kernel shares out its work.
    pub(super) threads: Option<Threads>,
    /// The plan's buffers on the host.
    pub(super) host_needs: Arc<[Need]>,
    pub(super) workspace: Arc<Workspace>,
}

impl CompiledPlan {
    pub(super) fn new(
        graph: &Graph,
        device: &Device,
        plan: Arc<Plan>,
        executable: Option<Executable>,
        workspace: &Arc<Workspace>,
    ) -> Result<CompiledPlan> {
        let is_parallel =
            |code: &Code| matches!(code, Code::Routine(routine) if !routine.is_serial());
        let gpu = executable.as_ref().map(|executable| &executable.gpu);
        Ok(CompiledPlan {
            leaves: Leaves::new(graph, &plan, gpu, workspace)?,
            executable,
            threads: plan
                .kernels
                .iter()
                .any(|kernel| is_parallel(&kernel.code))
                .then(|| device.threads().clone()),
            host_needs: plan.memory.host.needs(&plan.graph),
            workspace: workspace.clone(),
            plan,
        })
    }

    /// Updates every parameter or none. After an error, each has its old value or says that it is
    /// lost.
    pub(super) async fn run(
        &self,
        inputs: &[&Tensor],
        destinations: &[Destination],
    ) -> Result<Outputs> {
        if let Some(executable) = &self.executable {
            executable.pace().await?;
        }
        // An update cannot be taken back, so it must not be made from the results of a run that
        // then turns out to fail.
        if self.leaves.parameters.values().any(|state| state.is_updated) {
            for input in inputs {
                input.confirm().await?;
            }
        }
        if !may_block() {
            if self.plan.memory.downloads.iter().any(|ids| !ids.is_empty()) {
                return self.run_on_copies(inputs, destinations).await;
            }
            self.fetch(inputs).await?;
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
            finished => self.commit(locks, finished?, inputs),
        }
    }

    /// A run that yields midway can hold no lock, and may be dropped. It starts over if another has
    /// updated meanwhile.
    async fn run_on_copies(
        &self,
        inputs: &[&Tensor],
        destinations: &[Destination],
    ) -> Result<Outputs> {
        loop {
            let (mut stepper, values) = self.rehearse(inputs, destinations).await?;
            stepper.advance(self.plan.kernels.len()).await?;
            let finished = stepper.finish()?;
            let states = self.leaves.parameters.values();
            let locks = Parameter::lock_all(states.clone().map(|state| &state.parameter));
            let mut updated =
                locks.iter().zip(&values).zip(states).filter(|(_, state)| state.is_updated);
            if updated.all(|((now, before), _)| now.as_ref().is_ok_and(|now| now.is(before))) {
                return self.commit(locks.into_iter().map(Some).collect(), finished, inputs);
            }
        }
    }

    /// Downloads the leaves that the host reads, before any lock is taken. A loss shows again when
    /// one is used.
    async fn fetch(&self, inputs: &[&Tensor]) -> Result<()> {
        loop {
            let is_read = |id| self.plan.memory.host.buffers.contains_key(&Home::Leaf(id));
            let read = self.leaves.stored.iter().filter(|(id, _)| is_read(**id));
            let tensors = read.filter_map(|(_, stored)| match &stored.source {
                &Source::Input(position) => Some(inputs[position].clone()),
                &Source::Parameter(position) => {
                    self.leaves.parameters[position].parameter.get().ok()
                }
                Source::Constant(_) => None,
            });
            let is_absent = |tensor: &Tensor| {
                tensor.on_host().is_none() || tensor.open_statuses().next().is_some()
            };
            let absent = Vec::from_iter(tensors.filter(is_absent));
            match Tensor::download_all(&Vec::from_iter(&absent)).await {
                Ok(()) if !absent.is_empty() => {}
                Err(failure @ (Error::Assertion(_) | Error::EarlierRun(_))) => return Err(failure),
                _ => return Ok(()),
            }
        }
    }

    /// Stores the updates. After a failed assertion they hold the old values, which may have no
    /// other copy.
    fn commit(
        &self,
        mut locks: Vec<Option<Lock<'_>>>,
        finished: Finished,
        inputs: &[&Tensor],
    ) -> Result<Outputs> {
        let mut statuses: Vec<Status> = Vec::new();
        for status in inputs.iter().flat_map(|input| input.open_statuses()) {
            if !statuses.iter().any(|known| known.is(status)) {
                statuses.push(status.clone());
            }
        }
        let outcome = match finished.standing {
            Standing::Known(outcome) => outcome,
            Standing::Pending(status) => {
                status.register();
                statuses.push(status);
                Ok(())
            }
        };
        let mut outputs = Outputs { results: IndexMap::new(), watches: IndexMap::new() };
        for (port, tensor) in self.plan.memory.ports.keys().zip(finished.tensors) {
            match port {
                Port::Result(name) => {
                    drop(outputs.results.insert(name.clone(), tensor.subject_to(&statuses)))
                }
                Port::Watch(_, name) => outputs
                    .watches
                    .entry(name.clone())
                    .or_default()
                    .push(tensor.subject_to(&statuses)),
                Port::Update(name) => {
                    if let Some(lock) =
                        self.leaves.parameters.get_index_of(name).and_then(|at| locks[at].as_mut())
                    {
                        **lock = Ok(tensor);
                    }
                }
                Port::Failure | Port::Offender(_) => {}
            }
        }
        outcome.map(|()| outputs)
    }

    /// Begins a run that changes no parameter, and gives the values from which it starts.
    pub async fn rehearse(
        &self,
        inputs: &[&Tensor],
        destinations: &[Destination],
    ) -> Result<(Stepper<'_>, Vec<Tensor>)> {
        self.fetch(inputs).await?;
        let (_, values) = self.gather(|_| Ok(()))?;
        let mut copies = values.clone();
        for (copy, state) in copies.iter_mut().zip(self.leaves.parameters.values()) {
            if state.is_overwritten {
                copy.unshare()?;
            }
        }
        Ok((Stepper::new(self, inputs, &copies, destinations)?, values))
    }

    /// Locks the parameters and brings each to where it is read. Those that will be overwritten go
    /// through `claim`.
    fn gather(
        &self,
        claim: fn(&mut Tensor) -> Result<()>,
    ) -> Result<(Vec<Option<Lock<'_>>>, Vec<Tensor>)> {
        let states = self.leaves.parameters.values();
        let mut locks = Parameter::lock_all(states.clone().map(|state| &state.parameter));
        let bring = |value: &mut Tensor, state: &State| {
            // It may have been set to an output of another run.
            block(value.confirm())?;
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
            bring(lock.as_mut().map_err(|error| error.clone())?, state)
                .map_err(|error| state.parameter.blame(error))
        };
        let values = locks.iter_mut().zip(states).map(value).collect::<Result<_>>()?;
        Ok((locks.into_iter().map(Some).collect(), values))
    }

    /// Takes back each parameter that a failed run was overwriting to its copy on the host, or else
    /// marks it as lost.
    fn roll_back(&self, locks: &mut [Option<Lock<'_>>], values: &[Tensor], cause: Error) -> Error {
        let mut first_loss = None;
        for ((lock, old), state) in
            locks.iter_mut().zip(values).zip(self.leaves.parameters.values())
        {
            if let Some(lock) = lock.as_mut().filter(|_| state.is_overwritten) {
                let lost = || {
                    Error::Lost(format!(
                        "its only copy is gone, as a run failed while updating it: {cause}"
                    ))
                };
                **lock = old.off_device().ok_or_else(|| state.parameter.blame(lost()));
                first_loss = first_loss.or(lock.as_ref().err().cloned());
            }
        }
        first_loss.unwrap_or(cause)
    }
}
