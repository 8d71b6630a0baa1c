//! Running a model whose shapes may depend on its data.
//!
//! Shapes are static in a graph. So a run goes up to the first node that needs data, reads that, and
//! plans the rest. Each such segment is a program, which is kept for the next run that reaches it
//! with the same shapes. What a segment computes stays on its device until a later one has used it.

use super::convert::{self, Source};
use super::need::{Findings, Need};
use super::network::Network;
use super::segment::{Content, LastUses, Segment, Signature, Slot, State};
use crate::backend::waiting::block;
use crate::plan::{Shapes, Sharing};
use crate::program::Workspace;
use crate::sync::lock;
use crate::{Device, Error, Graph, Numerics, Outputs, Program, Result, Tensor};
use gradloom_ir::Array;
use indexmap::IndexMap;
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

/// How many segments that start at one step are kept. Data can ask for any number of shapes, and
/// each holds its graph and its plan.
const MOST_SEGMENTS: usize = 64;

/// An ONNX model that is ready to run on one device, whatever its shapes depend on. Threads can
/// share it.
///
/// It comes from [`Onnx::function`](super::Onnx::function), and shares that model's weights.
pub struct OnnxFunction {
    network: Network,
    last_uses: LastUses,
    device: Device,
    numerics: Numerics,
    /// By the position of their first step.
    variants: Mutex<HashMap<usize, Variants>>,
}

/// The segments that start at one step. They share their shaders, their scratch memory and their
/// constants.
#[derive(Default)]
struct Variants {
    segments: HashMap<Signature, Arc<Variant>>,
    shapes: Shapes,
    workspace: Arc<Workspace>,
}

struct Variant {
    segment: Segment,
    sharing: Option<Sharing>,
    workspace: Arc<Workspace>,
    /// Compiled on its first run.
    program: Mutex<Option<Arc<Program>>>,
}

impl OnnxFunction {
    pub(super) fn new(network: &Network, device: &Device, numerics: Numerics) -> OnnxFunction {
        OnnxFunction {
            network: network.clone(),
            last_uses: LastUses::of(network),
            device: device.clone(),
            numerics,
            variants: Mutex::default(),
        }
    }

    /// Runs the model on named inputs. Each output has the shape that these inputs give it.
    ///
    /// It compiles what it has not met before, and waits for the device wherever a shape or a branch
    /// depends on computed data. Otherwise it is like [`Program::run`].
    pub fn run<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Outputs> {
        let inputs = self.network.checked(inputs).map_err(Error::Input)?;
        let (last, state, _) = self.run_up_to_last(&inputs)?;
        Ok(self.run_segment(&last, &state)?.expect("the last segment has a graph"))
    }

    /// For Gradloom's own commands: the whole model as one graph, which holds the shapes, the
    /// branches and the positions of a run on these inputs. It is wrong for any other inputs.
    #[doc(hidden)]
    pub fn graph_of_one_run<'a>(
        &self,
        inputs: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<Graph> {
        let inputs = self.network.checked(inputs).map_err(Error::Input)?;
        let (.., findings) = self.run_up_to_last(&inputs)?;
        convert::graph(&self.network, &inputs, Source::Run(&findings))?.map_err(|why| why.error)
    }

    /// Runs each segment but the last. Gives that, its state, and what was read on the way.
    fn run_up_to_last(
        &self,
        inputs: &IndexMap<&str, Tensor>,
    ) -> Result<(Arc<Variant>, State, Findings)> {
        let slot = |(&name, tensor): (&&str, &Tensor)| {
            (Slot::Value(name.into()), Content::Data(tensor.clone()))
        };
        let mut state = State { position: 0, slots: inputs.iter().map(slot).collect() };
        let mut findings = Findings::default();
        loop {
            let variant = self.variant(&state)?;
            let Segment { results, end, need: Some(need), .. } = &variant.segment else {
                return Ok((variant, state, findings));
            };
            let outputs = self.run_segment(&variant, &state)?;
            let mut computed = outputs.iter().flat_map(Outputs::iter).map(|(_, tensor)| tensor);
            for (slot, content) in results {
                let content = match content {
                    Content::Data(()) => {
                        Content::Data(computed.next().expect("each is an output").clone())
                    }
                    Content::Known(array) => Content::Known(array.clone()),
                };
                state.slots.insert(slot.clone(), content);
            }
            state.position = *end;
            state.slots.retain(|slot, _| self.last_uses.is_live(slot, *end));
            self.meet(need, &mut state, &mut findings)?;
        }
    }

    /// Adds to `state` what the next segment needs.
    fn meet(&self, need: &Need, state: &mut State, findings: &mut Findings) -> Result<()> {
        match need {
            Need::Elements(name) => {
                let array = self.read(std::slice::from_ref(name), state, findings)?.remove(0);
                state.slots.insert(Slot::Value(name.as_str().into()), Content::Known(array));
            }
            Need::Search(names, search) => {
                let position = state.position;
                let label = &self.network.steps[position].label;
                let found = search(&self.read(names, state, findings)?)
                    .map_err(|cause| Error::Assertion(format!("{cause} (at {label})")))?;
                for (result, array) in found.iter().enumerate() {
                    let data = Content::Data(Tensor::host(array.clone()));
                    state.slots.insert(Slot::Found { position, result }, data);
                }
                findings.searches.insert(position, found);
            }
        }
        Ok(())
    }

    /// The elements of the values with these names, in one wait.
    fn read(&self, names: &[String], state: &State, findings: &mut Findings) -> Result<Vec<Array>> {
        let tensor = |name: &String| match state.slots.get(&Slot::Value(name.as_str().into())) {
            Some(Content::Data(tensor)) => Ok(tensor.clone()),
            Some(Content::Known(array)) => Ok(Tensor::host(array.clone())),
            None => self.network.initializers[name].get(),
        };
        let tensors = names.iter().map(tensor).collect::<Result<Vec<_>>>()?;
        block(Tensor::download_all(&Vec::from_iter(&tensors)))?;
        let arrays = tensors.iter().map(Tensor::array).collect::<Result<Vec<_>>>()?;
        findings.values.extend(names.iter().cloned().zip(arrays.iter().cloned()));
        Ok(arrays)
    }

    /// The segment that goes on from `state`, which is traced on its first use.
    fn variant(&self, state: &State) -> Result<Arc<Variant>> {
        let signature = state.signature();
        if let Some(variants) = lock(&self.variants).get(&state.position)
            && let Some(variant) = variants.segments.get(&signature)
        {
            return Ok(variant.clone());
        }
        let mut segment = Segment::trace(&self.network, &self.last_uses, state)?;

        let mut all = lock(&self.variants);
        let variants = all.entry(state.position).or_default();
        // A segment that only reads a value and starts again does not count, as one run may take
        // any number of those.
        let counts = |segment: &Segment| {
            segment.graph.is_some() || matches!(segment.need, Some(Need::Search(..)))
        };
        if variants.segments.values().filter(|one| counts(&one.segment)).count() >= MOST_SEGMENTS {
            // The workspace goes too, since it keeps every constant that it has seen.
            variants.segments.clear();
            variants.workspace = Arc::default();
        }
        let workspace = variants.workspace.clone();
        if let Some(graph) = &mut segment.graph {
            workspace.share_constants(&mut graph.ir);
        }
        let sharing = segment.graph.as_ref().and_then(|graph| variants.shapes.sharing(&graph.ir));
        let variant = Arc::new(Variant { segment, sharing, workspace, program: Mutex::default() });
        Ok(variants.segments.entry(signature).or_insert(variant).clone())
    }

    /// The outputs of the segment's graph, if it has one.
    fn run_segment(&self, variant: &Variant, state: &State) -> Result<Option<Outputs>> {
        let Some(graph) = &variant.segment.graph else { return Ok(None) };
        let mut compiled = lock(&variant.program);
        let program = match &*compiled {
            Some(program) => program.clone(),
            None => {
                let workspace = variant.workspace.clone();
                let sharing = variant.sharing.clone();
                let new =
                    Program::new(graph.clone(), &self.device, self.numerics, workspace, sharing);
                compiled.insert(Arc::new(block(new)?)).clone()
            }
        };
        drop(compiled);
        program.run(graph.inputs().map(|(name, ..)| name).zip(state.data())).map(Some)
    }
}

impl fmt::Debug for OnnxFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnnxFunction")
            .field("path", &self.network.path)
            .field("numerics", &self.numerics)
            .finish_non_exhaustive()
    }
}
