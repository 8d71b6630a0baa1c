//! Making a plan ready to run: compiling its shaders, and uploading what they read.

use super::Workspace;
use super::compiled_plan::CompiledPlan;
use crate::backend::gpu::{Argument, Call, Executable, Step};
use crate::plan::{Link, rebase};
use crate::{Device, Error, Graph, Kernel, Plan};
use gradloom_codegen::{Binding, Slot};
use std::sync::Arc;

/// Why a plan cannot run.
pub(super) enum Failure {
    /// A shader of this link does not compile.
    Shader(&'static Link, Error),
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
    let preparation = plan.preparation.clone();
    let shaders = executable(device, &plan, workspace).await?;
    let mut compiled = CompiledPlan::new(graph, device, plan, shaders, workspace, workspace)?;
    if let Some(plan) = preparation {
        let own = Arc::default();
        let shaders = executable(device, &plan, &own).await?;
        let preparation = CompiledPlan::new(graph, device, plan, shaders, workspace, &own)?;
        compiled = compiled.prepared_by(preparation, device);
    }
    if let Some(executable) = &compiled.executable {
        // A browser tells only now whether the parameters fit.
        executable.gpu.settle().await?;
    }
    Ok(compiled)
}

/// The plan's compiled shaders, if it has any.
async fn executable(
    device: &Device,
    plan: &Plan,
    workspace: &Arc<Workspace>,
) -> Result<Option<Executable>, Failure> {
    if !plan.uses_gpu() {
        return Ok(None);
    }
    let gpu = device.gpu().map_err(|cause| Error::Device(cause.into()))?;
    let needs = plan.memory.gpu.needs(&plan.graph);
    let idle = workspace.gpu.clone();
    let outcome = Executable::new(gpu, &steps(plan), needs, idle, device.threads()).await?;
    outcome.map(Some).map_err(|(step, error)| Failure::Shader(plan.kernels[step].link, error))
}

/// The plan as the GPU sees it.
fn steps(plan: &Plan) -> Vec<Step<'_>> {
    let calls = |step: usize| {
        let kernel = &plan.kernels[step];
        let offsets = rebase(&kernel.region.graph).offsets;
        kernel.shaders().iter().map(move |shader| {
            let argument = |&Binding { slot, .. }: &Binding| Argument {
                buffer: plan.memory.gpu.buffer(step, kernel, slot),
                offset: if let Slot::Input(position) = slot { offsets[position] } else { 0 },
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
