//! Giving each run its prepared values, and making them again when their parameters have changed.
//!
//! A run reads its parameters and their versions at one moment. It takes a prepared value from its
//! [`Slot`] only if that was made from just those versions. If any is missing or stale, the run
//! makes them all from its own parameters. So no run waits for another, and none mixes old weights
//! with new ones.

use super::compiled_plan::{CompiledPlan, Snapshot};
use super::leaves::{Leaves, Source};
use super::{Destination, Stepper};
use crate::device::{PreparedValues, Recipe, Slot};
use crate::parameter::Version;
use crate::{Device, Kernel, Plan, Result, Tensor};
use gradloom_ir::Id;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub(super) struct Preparation {
    /// It has a workspace of its own, which is usually empty.
    pub compiled: CompiledPlan,
    /// What each kernel reads.
    operands: Vec<Vec<Operand>>,
    /// In the order of the plan's ports.
    kept: Vec<Kept>,
    /// Whether the last run found a stale value.
    was_stale: AtomicBool,
}

/// Where a kernel's input comes from, if it can change.
enum Operand {
    Parameter(usize),
    Kernel(usize),
}

/// A value that each run reads.
struct Kept {
    slot: Arc<Slot>,
    /// The kernel that makes it.
    step: usize,
    is_read_on_gpu: bool,
    is_read_on_host: bool,
}

impl Preparation {
    /// `compiled` is the preparation of `main`.
    pub fn new(compiled: CompiledPlan, main: &Plan, device: &Device) -> Preparation {
        let CompiledPlan { plan, leaves, .. } = &compiled;
        let store = device.prepared();
        let mut made: HashMap<Id, (usize, Recipe)> = HashMap::new();
        let mut operands = Vec::new();
        for (step, kernel) in plan.kernels.iter().enumerate() {
            let input = |id: &Id| match made.get(id) {
                Some(&(maker, recipe)) => (Some(Operand::Kernel(maker)), recipe),
                None => leaf(leaves, *id, store),
            };
            let (read, inputs): (Vec<_>, Vec<_>) = kernel.region.inputs.iter().map(input).unzip();
            operands.push(read.into_iter().flatten().collect());
            let work = store.recipe((code(kernel), inputs));
            for (position, &id) in kernel.region.outputs.iter().enumerate() {
                made.insert(id, (step, store.recipe((work, position))));
            }
        }
        // A value that lies on the GPU alone is lost with it, and so is not the host's to share.
        let recipe = |id| store.recipe((made[&id].1, plan.memory.gpu.values.contains_key(&id)));
        let slots = store.slots(main.kept().map(recipe));
        let kept = main.kept().zip(slots).map(|(id, slot)| Kept {
            slot,
            step: made[&id].0,
            is_read_on_gpu: main.memory.gpu.values.contains_key(&id),
            is_read_on_host: main.memory.host.values.contains_key(&id),
        });
        Preparation { kept: kept.collect(), compiled, operands, was_stale: false.into() }
    }

    /// Whether the host has to wait for the GPU on the way to the prepared values.
    pub fn waits(&self) -> bool {
        let memory = &self.compiled.plan.memory;
        let comes_back = |(kept, pages): (&Kept, &Vec<Id>)| {
            kept.is_read_on_host && memory.gpu.values.contains_key(&pages[0])
        };
        self.compiled.waits() || self.kept.iter().zip(memory.ports.values()).any(comes_back)
    }

    /// The prepared values for these parameters, each where `main` reads it.
    pub async fn values(&self, parameters: &Snapshot, main: &CompiledPlan) -> Result<Vec<Tensor>> {
        let versions = self.versions(&parameters.versions);
        let held = self.kept.iter().zip(&versions).map(|(kept, &version)| kept.slot.get(version));
        let mut values = match held.collect() {
            Some(values) => {
                if self.was_stale.swap(false, Ordering::Relaxed) {
                    self.compiled.workspace.free_scratch();
                }
                values
            }
            None => self.make(&parameters.values, &versions).await?,
        };

        let gpu = main.executable.as_ref().map(|executable| &executable.gpu);
        let mut absent = Vec::new();
        for ((kept, value), version) in self.kept.iter().zip(&mut values).zip(versions) {
            if let Some(gpu) = gpu.filter(|gpu| kept.is_read_on_gpu && value.memory(gpu).is_none())
            {
                *value = value.on(gpu)?;
                kept.slot.put(version, value.clone());
            }
            if kept.is_read_on_host && value.on_host().is_none() {
                absent.push(&*value);
            }
        }
        Tensor::download_all(&absent).await?;
        Ok(values)
    }

    /// The version of each kept value, from those of the parameters.
    fn versions(&self, parameters: &[Version]) -> Vec<Version> {
        let mut of_kernels = Vec::with_capacity(self.operands.len());
        for operands in &self.operands {
            let versions = operands.iter().map(|operand| match *operand {
                Operand::Parameter(position) => parameters[position],
                Operand::Kernel(step) => of_kernels[step],
            });
            of_kernels.push(versions.max().unwrap_or_default());
        }
        self.kept.iter().map(|kept| of_kernels[kept.step]).collect()
    }

    /// Runs the kernels, and fills the slots.
    async fn make(&self, parameters: &[Tensor], versions: &[Version]) -> Result<Vec<Tensor>> {
        let CompiledPlan { plan, workspace, .. } = &self.compiled;
        // A new value goes into the old one's buffer if no run holds that. So there are never two
        // copies, and the bind groups that read it stay valid.
        let mut is_stale = false;
        let mut destinations: Vec<Destination> = Vec::new();
        for ((kept, &wanted), port) in self.kept.iter().zip(versions).zip(plan.memory.ports.keys())
        {
            if let Some((version, old)) = kept.slot.take() {
                is_stale |= version != wanted;
                destinations.extend(old.into_buffer().map(|buffer| (port.clone(), buffer)));
            }
        }
        let mut stepper = Stepper::new(&self.compiled, &[], parameters, &[], &destinations)?;
        stepper.run().await?;
        let values = stepper.finish()?.tensors;

        // Scratch is worth keeping only while the parameters change before every run.
        let was_stale = self.was_stale.swap(is_stale, Ordering::Relaxed);
        if !(was_stale && is_stale) {
            workspace.free_scratch();
        }
        for ((kept, &version), value) in self.kept.iter().zip(versions).zip(&values) {
            kept.slot.put(version, value.clone());
        }
        Ok(values)
    }
}

/// The parameter behind a stored value, if there is one, and the value's recipe.
fn leaf(leaves: &Leaves, id: Id, store: &PreparedValues) -> (Option<Operand>, Recipe) {
    let stored = &leaves.stored[&id];
    match &stored.source {
        &Source::Parameter(position) => {
            let address = leaves.parameters[position].parameter.address();
            (Some(Operand::Parameter(position)), store.recipe(("parameter", address, stored.start)))
        }
        Source::Constant(tensor) => {
            let bytes = tensor.on_host().expect("a constant comes from the host").view::<u8>();
            (None, store.recipe(("constant", bytes, stored.start)))
        }
        Source::Input(_) | Source::Prepared(_) => unreachable!("preparation reads neither"),
    }
}

/// All that decides which bits a kernel makes of its inputs.
fn code(kernel: &Kernel) -> (&str, String, Vec<&str>) {
    let shaders = kernel.shaders().iter().map(|shader| shader.wgsl.as_str());
    (kernel.link(), kernel.region.graph.to_string(), shaders.collect())
}
