//! A compiled plan, and running it as a transaction on its parameters.
//!
//! A run locks the parameters, has a [`Stepper`] run the kernels, and then commits every update or
//! none. Where it may not block, as in a browser, a run that has to wait midway works on copies
//! instead, and starts over if another run has updated a parameter meanwhile.

use super::leaves::{Leaves, Source, State};
use super::preparation::Preparation;
use super::status::Standing;
use super::stepper::Finished;
use super::{Destination, Outputs, Stepper, Workspace};
use crate::backend::gpu::{Executable, Status};
use crate::backend::spares::Need;
use crate::backend::threads::Threads;
use crate::backend::waiting::{block, may_block};
use crate::parameter::{Lock, Version};
use crate::plan::{Code, Home};
use crate::tune::LateTuner;
use crate::{Device, Error, Parameter, Plan, Result, Tensor};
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
    preparation: Option<Box<Preparation>>,
    pub(super) tuner: Option<LateTuner>,
}

/// The parameters at one moment, in the graph's order.
pub(crate) struct Snapshot {
    pub values: Vec<Tensor>,
    pub(super) versions: Vec<Version>,
}

impl CompiledPlan {
    /// Its scratch memory comes from `workspace`.
    pub(super) fn new(
        device: &Device,
        plan: Arc<Plan>,
        executable: Option<Executable>,
        leaves: Leaves,
        workspace: &Arc<Workspace>,
    ) -> CompiledPlan {
        let is_parallel =
            |code: &Code| matches!(code, Code::Routine(routine) if !routine.is_serial());
        CompiledPlan {
            leaves,
            executable,
            threads: plan
                .kernels
                .iter()
                .any(|kernel| is_parallel(&kernel.code))
                .then(|| device.threads().clone()),
            host_needs: plan.memory.host.needs(&plan.graph),
            workspace: workspace.clone(),
            preparation: None,
            tuner: None,
            plan,
        }
    }

    /// The same, with the compiled form of its plan's preparation.
    pub(super) fn prepared_by(mut self, compiled: CompiledPlan, device: &Device) -> CompiledPlan {
        self.leaves.serve(&compiled.leaves);
        self.preparation = Some(Box::new(Preparation::new(compiled, &self.plan, device)));
        self
    }

    /// Whether the host may have to wait for the GPU in the middle of a run.
    pub(super) fn waits(&self) -> bool {
        self.plan.memory.downloads.iter().any(|ids| !ids.is_empty())
            || self.plan.memory.awaits_condition.contains(&true)
            || self.preparation.as_ref().is_some_and(|preparation| preparation.waits())
    }

    /// Updates every parameter or none. After an error, each has its old value or says that it is
    /// lost.
    pub(super) async fn run(
        &self,
        inputs: &[&Tensor],
        destinations: &[Destination],
    ) -> Result<Outputs> {
        if let Some(tuner) = &self.tuner {
            tuner.note_run();
        }
        let preparation = self.preparation.as_ref().map(|preparation| &preparation.compiled);
        for compiled in preparation.into_iter().chain([self]) {
            if let Some(executable) = &compiled.executable {
                executable.pace().await?;
            }
        }
        // An update cannot be taken back, so it must not be made from the results of a run that
        // then turns out to fail.
        if self.leaves.parameters.values().any(|state| state.is_updated) {
            for input in inputs {
                input.confirm().await?;
            }
        }
        if !may_block() {
            if self.waits() {
                return self.run_on_copies(inputs, destinations).await;
            }
            self.fetch(inputs).await?;
        }
        self.run_locked(inputs, destinations)
    }

    fn run_locked(&self, inputs: &[&Tensor], destinations: &[Destination]) -> Result<Outputs> {
        let (mut locks, parameters) = self.gather(Tensor::unshare)?;
        // Writers keep their locks, and so take turns.
        for (lock, state) in locks.iter_mut().zip(self.leaves.parameters.values()) {
            lock.take_if(|_| !state.is_updated);
        }
        let prepared = block(self.prepared(&parameters))?;
        let mut values = parameters.values;
        let mut stepper = Stepper::new(self, inputs, &values, &prepared, destinations)?;
        self.hand_over(&mut stepper, &mut locks, &mut values)?;
        let steps = block(stepper.run());
        let is_spoilt = steps.is_ok() || stepper.has_overwritten();
        match steps.and_then(|()| stepper.finish()) {
            Err(cause) if is_spoilt => Err(self.roll_back(&mut locks, &values, cause)),
            finished => self.commit(locks, finished?, inputs),
        }
    }

    /// Leaves `stepper` the only handle to each parameter that the host changes in place, so that
    /// it needs no copy. That takes a run which cannot fail once it has its memory: one of routines
    /// alone.
    fn hand_over(
        &self,
        stepper: &mut Stepper<'_>,
        locks: &mut [Option<Lock<'_>>],
        values: &mut [Tensor],
    ) -> Result<()> {
        let Plan { kernels, memory, .. } = &*self.plan;
        let is_infallible = || {
            kernels.iter().all(|kernel| matches!(kernel.code, Code::Routine(_)))
                && memory.ports.values().all(|pages| pages.len() == 1)
        };
        if memory.changed_on_host.is_empty() || !is_infallible() {
            return Ok(());
        }
        let changed =
            memory.changed_on_host.iter().filter_map(|&id| match self.leaves.stored[&id].source {
                Source::Parameter(position) => Some((id, position)),
                _ => None,
            });
        let mut set = |position: usize, value| locks[position].as_mut().map(|lock| lock.set(value));
        for (_, position) in changed.clone() {
            values[position] = Tensor::scalar(0);
            set(position, Err(Error::Lost("a run panicked while it was updating this".into())));
        }
        stepper.reserve().inspect_err(|_| {
            for (id, position) in changed {
                set(position, Ok(Tensor::host(stepper.host.array(id))));
            }
        })
    }

    /// A run that yields midway can hold no lock, and may be dropped. It starts over if another has
    /// updated meanwhile.
    async fn run_on_copies(
        &self,
        inputs: &[&Tensor],
        destinations: &[Destination],
    ) -> Result<Outputs> {
        loop {
            let parameters = self.snapshot(inputs).await?;
            let mut stepper = self.rehearse(inputs, &parameters, destinations).await?;
            stepper.run().await?;
            let finished = stepper.finish()?;
            let states = self.leaves.parameters.values();
            let locks = Parameter::lock_all(states.clone().map(|state| &state.parameter));
            let versions = locks.iter().map(Lock::version).zip(parameters.versions);
            let mut updated = versions.zip(states).filter(|(_, state)| state.is_updated);
            if updated.all(|((now, before), _)| now == before) {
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
            let inputs = read.filter_map(|(_, stored)| match stored.source {
                Source::Input(position) => Some(inputs[position].clone()),
                _ => None,
            });
            let states = self.leaves.parameters.values().filter(|state| state.is_on_host);
            let tensors = inputs.chain(states.filter_map(|state| state.parameter.get().ok()));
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
                        lock.set(Ok(tensor));
                    }
                }
                Port::Failure | Port::Offender(_) => {}
            }
        }
        outcome.map(|()| outputs)
    }

    /// The parameters now, each where it is read.
    pub async fn snapshot(&self, inputs: &[&Tensor]) -> Result<Snapshot> {
        self.fetch(inputs).await?;
        Ok(self.gather(|_| Ok(()))?.1)
    }

    /// Begins a run that changes no parameter.
    pub async fn rehearse(
        &self,
        inputs: &[&Tensor],
        parameters: &Snapshot,
        destinations: &[Destination],
    ) -> Result<Stepper<'_>> {
        let prepared = self.prepared(parameters).await?;
        let mut copies = parameters.values.clone();
        for (copy, state) in copies.iter_mut().zip(self.leaves.parameters.values()) {
            if state.is_overwritten {
                copy.unshare()?;
            }
        }
        Stepper::new(self, inputs, &copies, &prepared, destinations)
    }

    /// Begins a run of the prepared kernels, if there are any. Dropping it frees its memory.
    pub fn rehearse_preparation(&self, parameters: &Snapshot) -> Result<Option<Stepper<'_>>> {
        let compiled = self.preparation.as_ref().map(|preparation| &preparation.compiled);
        compiled.map(|own| Stepper::new(own, &[], &parameters.values, &[], &[])).transpose()
    }

    async fn prepared(&self, parameters: &Snapshot) -> Result<Vec<Tensor>> {
        match &self.preparation {
            Some(preparation) => preparation.values(parameters, self).await,
            None => Ok(Vec::new()),
        }
    }

    /// Locks the parameters and brings each to where it is read. Those that will be overwritten go
    /// through `claim`.
    fn gather(
        &self,
        claim: fn(&mut Tensor) -> Result<()>,
    ) -> Result<(Vec<Option<Lock<'_>>>, Snapshot)> {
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
            bring(lock.copies()?, state).map_err(|error| state.parameter.blame(error))
        };
        let values = locks.iter_mut().zip(states).map(value).collect::<Result<_>>()?;
        let versions = locks.iter().map(Lock::version).collect();
        Ok((locks.into_iter().map(Some).collect(), Snapshot { values, versions }))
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
                lock.set(old.off_device().ok_or_else(|| state.parameter.blame(lost())));
                first_loss = first_loss.or(lock.value().err());
            }
        }
        first_loss.unwrap_or(cause)
    }
}
