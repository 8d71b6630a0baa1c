//! A traced function that compiles itself for each shape of its inputs.

mod slot;
mod turns;

use crate::backend::waiting::block;
use crate::plan::Shapes;
use crate::program::Workspace;
use crate::sync::lock;
use crate::{
    Device, Error, Graph, Named, Numerics, Outputs, Program, Result, Tensor, Tracer, trace,
};
use gradloom_ir::Type;
use slot::Slot;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex};
use turns::Turns;

type Signature = BTreeMap<String, Type>;
type Body<'f> = dyn for<'t> Fn(&'t Tracer, &Named<'t>) + Send + Sync + 'f;

/// A [`Program`] for each shape of the inputs, compiled on its first use. All of them share their
/// parameters.
///
/// They also share their constants and their scratch memory, so their buffers are about what the
/// largest needs. The first shape gets shaders of its own, as does any that [`Function::program`]
/// compiles ahead. All others share shaders that take their lengths as data, so a new length seldom
/// compiles any. A shape keeps the plan that it first ran with, and so its bits.
pub struct Function<'f> {
    device: Device,
    numerics: Numerics,
    body: Box<Body<'f>>,
    programs: Mutex<HashMap<Signature, Arc<Slot>>>,
    shapes: Shapes,
    turns: Mutex<Turns>,
    workspace: Arc<Workspace>,
}

impl<'f> Function<'f> {
    /// The function that `body` traces, as it would for [`trace`](crate::trace()).
    pub fn new(
        device: &Device,
        numerics: Numerics,
        body: impl for<'t> Fn(&'t Tracer, &Named<'t>) + Send + Sync + 'f,
    ) -> Function<'f> {
        Function {
            device: device.clone(),
            numerics,
            body: Box::new(body),
            programs: Mutex::default(),
            shapes: Shapes::default(),
            turns: Mutex::default(),
            workspace: Arc::default(),
        }
    }

    /// [`Program::run`], with the program for these inputs.
    pub fn run<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Outputs> {
        let inputs = Vec::from_iter(inputs);
        self.take_turn(inputs.iter().copied(), false)?.run(inputs)
    }

    /// The program for inputs like these, to inspect or to compile ahead. It keeps its shaders for
    /// as long as the caller holds it.
    ///
    /// A shape that has not run before gets shaders of its own, as from [`Graph::compile`].
    pub fn program<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Arc<Program>> {
        self.take_turn(inputs, true)
    }

    /// The program for these inputs, which becomes the most recently used.
    fn take_turn<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
        is_ahead: bool,
    ) -> Result<Arc<Program>> {
        let mut signature = Signature::new();
        for (name, tensor) in inputs {
            if signature.insert(name.into(), tensor.ty().clone()).is_some() {
                return Err(Error::Input(format!("input {name:?} is given twice")));
            }
        }
        let slot = lock(&self.programs).entry(signature.clone()).or_default().clone();
        let program = slot.program(|earlier| {
            let graph =
                earlier.map_or_else(|| self.trace(&signature), |graph| Ok(graph.clone()))?;
            // Only a shape that shares shaders is ever compiled again.
            let sharing = self.shapes.sharing(&graph.ir).filter(|_| earlier.is_some() || !is_ahead);
            block(Program::new(graph, &self.device, self.numerics, self.workspace.clone(), sharing))
        });
        let program = program.inspect_err(|_| self.forget(&signature, &slot))?;
        if lock(&self.turns).take(&slot, &program, is_ahead) {
            self.workspace.free_idle_constants();
        }
        Ok(program)
    }

    /// Drops the slot of a shape that has never compiled, unless another thread is trying it.
    fn forget(&self, signature: &Signature, slot: &Arc<Slot>) {
        /// The function and the caller.
        const OWN_HOLDERS: usize = 2;
        let programs = &mut *lock(&self.programs);
        if Arc::strong_count(slot) == OWN_HOLDERS && slot.is_empty() {
            programs.remove(signature);
        }
    }

    fn trace(&self, signature: &Signature) -> Result<Graph> {
        let mut unasked = None;
        let mut graph = trace(|tracer| {
            let values = signature
                .iter()
                .map(|(name, ty)| (&**name, tracer.input(name, ty.dtype, &ty.shape)));
            let inputs = Named::new(tracer, values);
            (self.body)(tracer, &inputs);
            unasked = inputs.unasked().map(String::from);
        })?;
        if let Some(name) = unasked {
            return Err(Error::Input(format!(
                "input {name:?} was given, but the function does not ask for it"
            )));
        }
        self.workspace.share_constants(&mut graph.ir);
        Ok(graph)
    }
}

impl fmt::Debug for Function<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Function").field("numerics", &self.numerics).finish_non_exhaustive()
    }
}
