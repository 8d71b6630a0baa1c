//! [`Program`]: a graph that is compiled for a device, and the outputs of its runs.
//!
//! A run checks its inputs, takes the compiled plan that suits where they lie (`replanning`), and
//! runs that (`compiled_plan`) one kernel after another (`stepper`).

mod compiled_plan;
mod flow;
mod frame;
mod gates;
mod leaves;
mod loading;
mod preparation;
mod replanning;
mod status;
mod stepper;
mod workspace;

use crate::backend::gpu::Runs;
use crate::backend::waiting::block;
use crate::plan::Sharing;
use crate::sync::lock;
use crate::{Device, Element, Error, Graph, Numerics, Plan, Result, Tensor};
use gradloom_ir::Type;
use indexmap::IndexMap;
use replanning::{PlanCache, Request};
use std::fmt;
use std::sync::{Arc, Mutex};
pub(crate) use stepper::{Destination, Stepper};
pub(crate) use workspace::Workspace;

/// A graph that is ready to run on one device. Threads can share it.
pub struct Program {
    pub(crate) graph: Graph,
    pub(crate) device: Device,
    numerics: Numerics,
    inputs: IndexMap<Arc<str>, Type>,
    plans: Mutex<PlanCache>,
    workspace: Arc<Workspace>,
    /// How it shares shaders with the programs for other shapes, if it does.
    sharing: Option<Sharing>,
}

/// The results of a run, by name.
#[derive(Clone, Debug)]
pub struct Outputs {
    pub(crate) results: IndexMap<Arc<str>, Tensor>,
    watches: IndexMap<Arc<str>, Vec<Tensor>>,
}

impl Graph {
    /// Plans the graph for `device`, compiles its shaders, and uploads the parameters that they
    /// use. It tunes them first if the device has a [budget](crate::DeviceBuilder::tuning) for that.
    pub fn compile(&self, device: &Device, numerics: Numerics) -> Result<Program> {
        block(self.compile_async(device, numerics))
    }

    /// [`Graph::compile`] for a browser, where compiling a shader is a wait. Elsewhere it is this
    /// thread's work.
    pub async fn compile_async(&self, device: &Device, numerics: Numerics) -> Result<Program> {
        Program::new(self.clone(), device, numerics, Arc::default(), None).await
    }
}

impl Program {
    /// Compiles `graph`, to run in a workspace that other programs may share.
    pub(crate) async fn new(
        graph: Graph,
        device: &Device,
        numerics: Numerics,
        workspace: Arc<Workspace>,
        sharing: Option<Sharing>,
    ) -> Result<Program> {
        let sharing = sharing.filter(|_| !device.tunes_up_front());
        let request = Request {
            graph: &graph,
            device,
            numerics,
            workspace: &workspace,
            sharing: sharing.as_ref(),
        };
        Ok(Program {
            plans: Mutex::new(PlanCache::new(request).await?),
            inputs: graph.ir.inputs().map(|(_, name, ty)| (name.clone(), ty.clone())).collect(),
            graph,
            device: device.clone(),
            numerics,
            workspace,
            sharing,
        })
    }

    /// Runs the graph on named inputs, and updates its parameters.
    ///
    /// It may return before the GPU is done: reading a tensor waits for it. If the GPU fails, the
    /// run goes down the chain, unless the device is strict or it needs a value that is
    /// [lost](Error::Lost).
    ///
    /// A failed [assertion](crate::Tracer::assert) is an error of this call if the host finds it.
    /// If the GPU does, it is an error of reading any output. Should those be dropped unread, a
    /// later run or read on the device gives it.
    pub fn run<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Outputs> {
        block(self.run_async(inputs))
    }

    /// [`Program::run`] without blocking. If the future is dropped before it is done, no parameter
    /// has changed.
    pub async fn run_async<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Outputs> {
        let inputs = self.ordered(inputs)?;
        self.run_to(&inputs, &[]).await
    }

    /// Runs on ordered inputs. An output that the GPU computes in one piece is written to its
    /// destination, if it has one.
    pub(crate) async fn run_to(
        &self,
        inputs: &[&Tensor],
        destinations: &[Destination],
    ) -> Result<Outputs> {
        if let Ok(gpu) = self.device.gpu() {
            gpu.report_failure(Runs::Abandoned)?;
        }
        loop {
            let compiled = self.compiled_plan(inputs).await?;
            match compiled.run(inputs, destinations).await {
                Err(Error::Device(cause)) if compiled.executable.is_some() => {
                    self.leave_gpu(&mut lock(&self.plans), &cause)?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Its kernels, where each runs, and why: in the last run, or before any, for inputs on the
    /// host.
    pub fn plan(&self) -> Arc<Plan> {
        lock(&self.plans).latest.clone()
    }

    /// The inputs in the graph's order, if they are just those of the graph.
    pub(crate) fn ordered<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Vec<&'a Tensor>> {
        let expected = &self.inputs;
        let mut given = vec![None; self.inputs.len()];
        for (name, tensor) in inputs {
            let mistake = match expected.get_full(name) {
                None => format!(
                    "there is no input {name:?}, only {:?}",
                    Vec::from_iter(expected.keys())
                ),
                Some((.., ty)) if ty != tensor.ty() => {
                    format!("input {name:?} must be {ty}, not {}", tensor.ty())
                }
                Some((at, ..)) if given[at].replace(tensor).is_some() => {
                    format!("input {name:?} is given twice")
                }
                Some(_) => continue,
            };
            return Err(Error::Input(mistake));
        }
        let missing = |(name, ty)| Error::Input(format!("input {name:?} ({ty}) is missing"));
        given
            .into_iter()
            .zip(expected)
            .map(|(tensor, expected)| tensor.ok_or_else(|| missing(expected)))
            .collect()
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program")
            .field("kernels", &self.plan().kernels.len())
            .finish_non_exhaustive()
    }
}

impl Outputs {
    /// The output called `name`.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        let names = || self.results.keys().collect::<Vec<_>>();
        self.results
            .get(name)
            .ok_or_else(|| Error::Input(format!("there is no output {name:?}, only {:?}", names())))
    }

    /// The only element of the output called `name`.
    pub fn scalar<T: Element>(&self, name: &str) -> Result<T> {
        self.get(name)?.to_scalar()
    }

    /// The values of [`watch`](crate::Value::watch) under `name`: one for each time that the trace
    /// called it.
    pub fn watched(&self, name: &str) -> Result<&[Tensor]> {
        let names = || Vec::from_iter(self.watches.keys());
        let missing =
            || Error::Input(format!("nothing is watched as {name:?}, only as {:?}", names()));
        self.watches.get(name).map(Vec::as_slice).ok_or_else(missing)
    }

    /// Brings every output and watched value to the host in one wait, where reading them one by one
    /// would take a wait for each.
    pub fn download(&self) -> Result<&Outputs> {
        block(self.download_async())
    }

    /// [`Outputs::download`] without blocking, after which reading an output does not wait.
    pub async fn download_async(&self) -> Result<&Outputs> {
        let tensors = self.results.values().chain(self.watches.values().flatten());
        Tensor::download_all(&Vec::from_iter(tensors)).await.map(|()| self)
    }

    /// Each output with its name, in the graph's order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.results.iter().map(|(name, tensor)| (&**name, tensor))
    }
}
