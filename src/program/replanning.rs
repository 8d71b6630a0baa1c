//! Which plan a run takes. A program is planned anew when its GPU fails, or its inputs are
//! somewhere else than was assumed and that changes where kernels should run.

use super::compiled_plan::CompiledPlan;
use super::loading::{Failure, load};
use super::{Program, Workspace};
use crate::device::Setbacks;
use crate::plan::{Purpose, Residence, Sharing};
use crate::sync::lock;
use crate::{Device, Error, Graph, Kernel, Numerics, Plan, Result, Tensor};
use std::sync::Arc;
use web_time::Instant;

/// The plans that a program has compiled: at most one for each [`Residence`] of its inputs.
pub(super) struct PlanCache {
    ready: Vec<Arc<CompiledPlan>>,
    /// Plans for the GPU whose pipelines have been freed. They compile again as they are, so their
    /// bits do not depend on what the tuner would choose next time.
    unloaded: Vec<Arc<Plan>>,
    /// The plan of the last run, or else the first.
    pub latest: Arc<Plan>,
    /// Why this program keeps off a GPU that may still serve others, as when it does not fit.
    shunned: Option<String>,
}

/// What all of a program's plans are made from.
#[derive(Clone, Copy)]
pub(super) struct Request<'p> {
    pub graph: &'p Graph,
    pub device: &'p Device,
    pub numerics: Numerics,
    pub workspace: &'p Arc<Workspace>,
    pub sharing: Option<&'p Sharing>,
}

impl PlanCache {
    pub async fn new(request: Request<'_>) -> Result<PlanCache> {
        let mut shunned = None;
        let first = Arc::new(compile(request, Residence::Host, None, &mut shunned).await?);
        Ok(PlanCache {
            latest: first.plan.clone(),
            ready: vec![first],
            unloaded: Vec::new(),
            shunned,
        })
    }
}

impl Program {
    /// The plan for these inputs, which is compiled on first use.
    pub(crate) async fn compiled_plan(&self, inputs: &[&Tensor]) -> Result<Arc<CompiledPlan>> {
        let residence = self.residence(inputs);
        if let Some(ready) = self.ready(&mut lock(&self.plans), residence)? {
            return Ok(ready);
        }
        // No lock is held over a wait, so another run may compile the same meanwhile. The first to
        // finish is kept.
        let mut shunned = lock(&self.plans).shunned.clone();
        let suits = |plan: &Arc<Plan>| plan.suits.contains(&residence);
        let unloaded = lock(&self.plans).unloaded.iter().find(|plan| suits(plan)).cloned();
        let unloaded = unloaded.filter(|_| shunned.is_none());
        let Program { graph, device, numerics, workspace, sharing, .. } = self;
        let request =
            Request { graph, device, numerics: *numerics, workspace, sharing: sharing.as_ref() };
        let new = Arc::new(compile(request, residence, unloaded, &mut shunned).await?);
        let cache = &mut *lock(&self.plans);
        cache.shunned = cache.shunned.take().or(shunned);
        cache.unloaded.retain(|plan| !suits(plan));
        Ok(self.ready(cache, residence)?.unwrap_or_else(|| {
            cache.latest = new.plan.clone();
            cache.ready.push(new.clone());
            new
        }))
    }

    /// Whether its shaders serve other shapes too.
    pub(crate) fn shares_shaders(&self) -> bool {
        self.sharing.is_some()
    }

    /// The bytes of the tensors that it keeps for its shape alone, if it shares its shaders.
    pub(crate) fn own_bytes(&self) -> Option<usize> {
        Some(self.sharing.as_ref()?.own_bytes(&self.plan()))
    }

    /// Frees its compiled shaders, which take far more of the host's memory than all else that it
    /// holds. The next run compiles the same ones again.
    pub(crate) fn unload(&self) {
        let Ok(gpu) = self.device.gpu() else { return };
        let cache = &mut *lock(&self.plans);
        let on_gpu = cache.ready.extract_if(.., |compiled| compiled.executable.is_some());
        cache.unloaded.extend(on_gpu.map(|compiled| compiled.plan.clone()));
        let kernels = cache.unloaded.iter().flat_map(|plan| plan.all_kernels());
        gpu.forget(kernels.flat_map(Kernel::shaders));
    }

    fn ready(
        &self,
        cache: &mut PlanCache,
        residence: Residence,
    ) -> Result<Option<Arc<CompiledPlan>>> {
        if let Err(cause) = self.device.gpu() {
            self.leave_gpu(cache, cause)?;
        }
        let ready =
            cache.ready.iter().find(|compiled| compiled.plan.suits.contains(&residence)).cloned();
        Ok(ready.inspect(|compiled| cache.latest = compiled.plan.clone()))
    }

    /// Drops the plans that use the GPU, so that later runs go down the chain. On a strict
    /// device it is an error.
    pub(super) fn leave_gpu(&self, cache: &mut PlanCache, cause: &str) -> Result<()> {
        let has_shaders = cache.ready.iter().any(|compiled| compiled.executable.is_some());
        if has_shaders || !cache.unloaded.is_empty() {
            cache.shunned = Some(retreat(&self.graph, &self.device, &self.workspace, cause)?);
            cache.ready.retain(|compiled| compiled.executable.is_none());
            cache.unloaded.clear();
        }
        Ok(())
    }

    /// Where most of the inputs' bytes are.
    fn residence(&self, inputs: &[&Tensor]) -> Residence {
        let Ok(gpu) = self.device.gpu() else { return Residence::Host };
        let of = |input: &Tensor| match (input.memory(gpu), input.on_host()) {
            (None, _) => Residence::Host,
            (Some(_), Some(_)) => Residence::Both,
            (Some(_), None) => Residence::Gpu,
        };
        let bytes = |residence| -> u64 {
            inputs
                .iter()
                .filter(|input| of(input) == residence)
                .map(|input| input.ty().bytes() as u64)
                .sum()
        };
        // The last of equals wins.
        Residence::ALL
            .into_iter()
            .rev()
            .max_by_key(|&residence| bytes(residence))
            .unwrap_or(Residence::Host)
    }
}

/// Plans and compiles until that succeeds. Each failure takes a link, the size of subgroups or the
/// whole GPU out of the next plan. The first try is with the `unloaded` plan, if there is one.
async fn compile(
    Request { graph, device, numerics, workspace, sharing }: Request<'_>,
    inputs: Residence,
    mut unloaded: Option<Arc<Plan>>,
    shunned: &mut Option<String>,
) -> Result<CompiledPlan> {
    // The device does not keep this, so that no plan depends on what was compiled before it.
    let mut subgroup_size: Option<String> = None;
    loop {
        let mut tuner = None;
        let plan = match unloaded.take() {
            Some(plan) => plan,
            None => {
                let began = Instant::now();
                let mut plan = device.plan_for(
                    graph,
                    numerics,
                    inputs,
                    Setbacks { gpu: shunned.as_deref(), subgroup_size: subgroup_size.as_deref() },
                    sharing,
                    Purpose::Compilation,
                )?;
                tracing::debug!(
                    "planned {} kernels in {:.0?}",
                    plan.kernels.len(),
                    began.elapsed()
                );
                workspace.share_constants(&mut plan.graph);
                if let Some(preparation) = &mut plan.preparation {
                    workspace.share_constants(&mut Arc::make_mut(preparation).graph);
                }
                // A tuned layout suits one shape.
                let may_tune = plan.uses_gpu() && sharing.is_none();
                if let Some(gpu) = device.gpu().ok().filter(|_| may_tune) {
                    tuner = device.threads().run(|| Ok(device.tune(&mut plan, gpu)))?;
                }
                Arc::new(plan)
            }
        };
        let uses_gpu = plan.uses_gpu();
        match load(graph, device, plan, workspace).await {
            Ok(mut compiled) => {
                compiled.tuner = tuner;
                return Ok(compiled);
            }
            Err(Failure::Other(Error::Device(cause))) if uses_gpu => {
                *shunned = Some(retreat(graph, device, workspace, &cause)?)
            }
            Err(Failure::SelfTest(_, error)) if subgroup_size.is_none() => {
                tracing::debug!("planning again, for subgroups of any size: {error}");
                subgroup_size = Some(error.to_string());
            }
            Err(Failure::Shader(link, error) | Failure::SelfTest(link, error))
                if !device.is_strict() =>
            {
                tracing::warn!("{} failed, and its work goes down the chain: {error}", link.name);
                device.mark(link, &error.to_string());
            }
            Err(
                Failure::Shader(_, error) | Failure::SelfTest(_, error) | Failure::Other(error),
            ) => return Err(error),
        }
    }
}

/// Gives the GPU back the workspace and the parameters that the host has too, and returns the
/// reason for the plan.
fn retreat(graph: &Graph, device: &Device, workspace: &Workspace, cause: &str) -> Result<String> {
    if device.is_strict() {
        return Err(Error::Device(cause.into()));
    }
    tracing::warn!("the GPU's work goes down the chain: {cause}");
    workspace.leave_gpu();
    for parameter in graph.parameters() {
        if let Ok(value) = parameter.lock().copies()
            && let Some(on_host) = value.off_device()
        {
            *value = on_host;
        }
    }
    Ok(cause.into())
}
