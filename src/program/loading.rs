//! Making a plan ready to run: compiling its shaders, and uploading what they read.

use super::Workspace;
use super::compiled_plan::CompiledPlan;
use super::gates::{Gate, gates};
use super::leaves::Leaves;
use crate::backend::gpu::{Argument, Call, Executable, Gpu, Pipelines, Step};
use crate::plan::{Link, rebase};
use crate::{Device, Error, Graph, Kernel, Plan, Result};
use gradloom_codegen::{Binding, SelfTest, Slot};
use std::sync::Arc;
use web_time::Instant;

/// Why a plan cannot run.
pub(super) enum Failure {
    /// A shader of this link does not compile.
    Shader(&'static Link, Error),
    /// The same for one that relies on a size of subgroups, or it has not got that size.
    SelfTest(&'static Link, Error),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Other(error)
    }
}

pub(super) async fn load(
    graph: &Graph,
    device: &Device,
    plan: Arc<Plan>,
    workspace: &Arc<Workspace>,
) -> Result<CompiledPlan, Failure> {
    let gpu = plan.uses_gpu().then(|| device.gpu()).transpose();
    let gpu = gpu.map_err(|cause| Error::Device(cause.into()))?;
    let upload = || {
        let began = Instant::now();
        let leaves =
            |plan: &Plan| Leaves::new(graph, plan, gpu.filter(|_| plan.uses_gpu()), workspace);
        let all = (leaves(&plan)?, plan.preparation.as_deref().map(leaves).transpose()?);
        tracing::debug!("placed the parameters in {:.2?}", began.elapsed());
        Ok(all)
    };
    let gates = gates(&plan);
    let ((leaves, prepared_leaves), pipelines) = match gpu {
        Some(gpu) => compile_during(device, gpu, &plan, &gates, upload).await?,
        None => (upload()?, Pipelines::default()),
    };

    let assemble = |plan: Arc<Plan>, leaves, workspace: &Arc<Workspace>| {
        let executable = gpu.filter(|_| plan.uses_gpu()).map(|gpu| {
            let needs = plan.memory.gpu.needs(&plan.graph);
            let idle = workspace.gpu.clone();
            Executable::new(gpu, &steps(&plan), plan.memory.overlaps, needs, idle, &pipelines)
        });
        Result::<_>::Ok(CompiledPlan::new(device, plan, executable.transpose()?, leaves, workspace))
    };
    let mut compiled = assemble(plan.clone(), leaves, workspace)?;
    if let Some(executable) = &mut compiled.executable {
        for Gate { block, condition, steps, shader } in &gates {
            let condition = plan.memory.gpu.values[condition];
            executable.add_gate(*block, (shader, condition), steps.clone(), &pipelines)?;
        }
    }
    if let Some((preparation, leaves)) = plan.preparation.clone().zip(prepared_leaves) {
        compiled = compiled.prepared_by(assemble(preparation, leaves, &Arc::default())?, device);
    }
    if let Some(gpu) = gpu {
        // A browser tells only now whether the parameters fit.
        gpu.settle().await?;
    }
    Ok(compiled)
}

/// Compiles the plan's shaders on the device's threads, while this one does `upload`.
async fn compile_during<'p, T>(
    device: &Device,
    gpu: &Gpu,
    plan: &'p Plan,
    gates: &'p [Gate],
    upload: impl FnOnce() -> Result<T>,
) -> Result<(T, Pipelines<'p>), Failure> {
    let of_gates = gates.iter().map(|gate| &gate.shader);
    let shaders = Vec::from_iter(plan.all_kernels().flat_map(Kernel::shaders).chain(of_gates));
    let (started, uploaded) = device.threads().run_during(|| Ok(gpu.start_all(&shaders)), upload);
    // They are proven even if the upload has failed, so that the next plan finds them in the cache.
    let pipelines = gpu.prove_all(started?).await;
    let uploaded = uploaded?;
    // The loss of the GPU is no fault of a shader's link.
    device.gpu().map_err(|cause| Error::Device(cause.into()))?;
    for kernel in plan.all_kernels() {
        for shader in kernel.shaders() {
            if let Some(error) = pipelines.failure(shader) {
                let kind =
                    if SelfTest::is_in(shader) { Failure::SelfTest } else { Failure::Shader };
                return Err(kind(kernel.link, error.clone()));
            }
        }
    }
    match gates.iter().find_map(|gate| pipelines.failure(&gate.shader)) {
        Some(error) => Err(error.clone().into()),
        None => Ok((uploaded, pipelines)),
    }
}

/// The plan as the GPU sees it.
fn steps(plan: &Plan) -> Vec<Step<'_>> {
    let calls = |step: usize| {
        let kernel = &plan.kernels[step];
        let offsets = rebase(&kernel.region.graph).offsets;
        kernel.shaders().iter().map(move |shader| {
            let argument = |&Binding { slot, writes }: &Binding| Argument {
                buffer: plan.memory.gpu.buffer(step, kernel, slot),
                offset: if let Slot::Input(position) = slot { offsets[position] } else { 0 },
                writes,
            };
            Call { shader, arguments: shader.bindings.iter().map(argument).collect() }
        })
    };
    let weights = plan.kernels.iter().map(Kernel::weight);
    weights
        .enumerate()
        .map(|(step, weight)| Step { calls: calls(step).collect(), weight })
        .collect()
}
