//! A traced function that compiles itself for each shape of its inputs.

use crate::backend::waiting::block;
use crate::program::Workspace;
use crate::sync::lock;
use crate::{Device, Error, Named, Numerics, Outputs, Program, Result, Tensor, Tracer, trace};
use gradloom_ir::Type;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex};

/// How many programs keep their compiled shaders among those that have had one turn, and among
/// those that have had more. A shader takes over half a megabyte of the host's memory, so a shape
/// that passes by must cost little. But the few dozen lengths that batches are padded to must all
/// stay.
const MOST_PASSING: usize = 8;
const MOST_RECURRING: usize = 64;

type Signature = BTreeMap<String, Type>;
/// Locked while its program compiles, which then holds up no run of another shape.
type Slot = Arc<Mutex<Option<Arc<Program>>>>;
type Body<'f> = dyn for<'t> Fn(&'t Tracer, &Named<'t>) + Send + Sync + 'f;

/// A [`Program`] for each shape of the inputs, compiled on its first use. All of them share their
/// parameters.
///
/// They also share their constants and their scratch memory, so their buffers are about what the
/// largest needs. Only those that were used lately keep their compiled shaders. The others compile
/// the same ones again when they next run.
pub struct Function<'f> {
    device: Device,
    numerics: Numerics,
    body: Box<Body<'f>>,
    programs: Mutex<HashMap<Signature, Slot>>,
    /// The programs that keep their shaders, the least recently used first.
    loaded: Mutex<Vec<Loaded>>,
    workspace: Arc<Workspace>,
}

struct Loaded {
    program: Arc<Program>,
    /// Whether its shape has come back after another, or it was compiled ahead.
    recurs: bool,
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
            loaded: Mutex::default(),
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
        let mut slot = lock(&slot);
        let is_known = slot.is_some();
        let program = match &*slot {
            Some(program) => program.clone(),
            None => slot.insert(Arc::new(self.compile(&signature)?)).clone(),
        };
        drop(slot);

        let loaded = &mut *lock(&self.loaded);
        let is_same = |entry: &Loaded| Arc::ptr_eq(&entry.program, &program);
        let recurs = match loaded.last() {
            Some(last) if is_same(last) => last.recurs,
            _ => is_known,
        };
        loaded.retain(|entry| !is_same(entry));
        loaded.push(Loaded { program: program.clone(), recurs: recurs || is_ahead });
        unload_oldest(loaded, false, MOST_PASSING);
        unload_oldest(loaded, true, MOST_RECURRING);
        Ok(program)
    }

    fn compile(&self, signature: &Signature) -> Result<Program> {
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
        block(Program::new(graph, &self.device, self.numerics, self.workspace.clone()))
    }
}

/// Unloads all but the `most` recent of the programs that recur, or of those that do not.
fn unload_oldest(loaded: &mut Vec<Loaded>, recurs: bool, most: usize) {
    /// A program's slot and its entry hold it. Any other holder is a caller, who may be running it.
    const OWN_HOLDERS: usize = 2;
    let mut left = loaded.iter().filter(|entry| entry.recurs == recurs).count();
    let is_stale = |entry: &mut Loaded| {
        let is_old = entry.recurs == recurs && left > most;
        left -= usize::from(is_old);
        is_old && Arc::strong_count(&entry.program) == OWN_HOLDERS
    };
    loaded.extract_if(.., is_stale).for_each(|entry| entry.program.unload());
}

impl fmt::Debug for Function<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Function").field("numerics", &self.numerics).finish_non_exhaustive()
    }
}
