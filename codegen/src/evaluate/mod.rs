//! The value of any node of a region at any position, as a shader expression.
//!
//! Views become arithmetic on positions, so they copy nothing. Every position that reaches memory
//! is in range: where it might not be, it is clamped and the value is discarded.

mod bands;
mod casts;
mod elementwise;
mod exact;
mod fold;
mod memory;
mod views;

pub use casts::{cast, constant, move_floats_as_words, register_dtype};
pub use elementwise::{binary, compare, multiply_add, unary};
pub use views::{join, split};

use crate::shader::{F32, Function, Index, Kind, Place, Shader, Val};
use crate::{Job, Slot};
use gradloom_ir::{Formula, Graph, Id, Node, Op, Scalar, Type};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::cell::{Cell, RefCell};
use std::rc::Rc;

/// Gives the element of a node of some type at a position, or leaves it to the evaluator.
type Override<'s> = Rc<dyn Fn(Id, &Type, Index<'s>) -> Option<Val<'s>> + 's>;

pub struct Evaluator<'s> {
    pub shader: &'s Shader,
    /// The region, in the ops that the family and the evaluator compute.
    graph: &'s Graph,
    job: Job<'s>,
    /// The nodes that the family has computed for the position at hand.
    bound: FxHashMap<Id, Val<'s>>,
    overrides: Option<Override<'s>>,
    known: RefCell<FxHashMap<(Id, usize), Val<'s>>>,
    /// The nodes that need a loop, as functions of the position.
    functions: Rc<RefCell<FxHashMap<Id, Function<'s>>>>,
    largest_read: Cell<Option<Read<'s>>>,
}

/// A load from an input.
#[derive(Clone, Copy)]
struct Read<'s> {
    input_bytes: usize,
    at: Index<'s>,
}

impl<'s> Evaluator<'s> {
    pub fn new(shader: &'s Shader, graph: &'s Graph, job: Job<'s>) -> Evaluator<'s> {
        Evaluator {
            shader,
            graph,
            job,
            bound: FxHashMap::default(),
            overrides: None,
            known: RefCell::default(),
            functions: Rc::default(),
            largest_read: Cell::new(None),
        }
    }

    /// Where the largest input that this evaluator has read was first read.
    pub fn largest_read(&self) -> Option<Index<'s>> {
        self.largest_read.get().map(|read| read.at)
    }

    /// An evaluator to which `id` is `value`, wherever it is read.
    pub fn with(&self, id: Id, value: Val<'s>) -> Evaluator<'s> {
        let mut values = self.fork();
        values.bound.insert(id, value);
        values
    }

    /// An evaluator that asks `value` for each element before it computes that.
    pub fn overridden(
        &self,
        value: impl Fn(Id, &Type, Index<'s>) -> Option<Val<'s>> + 's,
    ) -> Evaluator<'s> {
        Evaluator { overrides: Some(Rc::new(value)), ..self.fork() }
    }

    /// An evaluator that gives the same values.
    pub fn fork(&self) -> Evaluator<'s> {
        Evaluator {
            bound: self.bound.clone(),
            overrides: self.overrides.clone(),
            functions: self.functions.clone(),
            ..Evaluator::new(self.shader, self.graph, self.job)
        }
    }

    /// The element of a node at a row-major position.
    pub fn value(&self, id: Id, at: Index<'s>) -> Val<'s> {
        if let Some(value) = self
            .bound
            .get(&id)
            .copied()
            .or_else(|| self.known.borrow().get(&(id, at.key())).copied())
        {
            return value;
        }
        let node = &self.graph[id];
        let overrides = self.overrides.as_ref().filter(|_| node.ty.elements() > 0);
        if let Some(value) = overrides.and_then(|own| own(id, &node.ty, at)) {
            self.known.borrow_mut().insert((id, at.key()), value);
            return value;
        }
        let value = match &node.op {
            // It has no elements, so the value is discarded.
            _ if node.ty.elements() == 0 => {
                constant(self.shader, Scalar::integer(node.ty.dtype, 0))
            }
            Op::Input(..) => {
                let input_bytes = node.ty.bytes();
                if self.largest_read.get().is_none_or(|read| read.input_bytes < input_bytes) {
                    self.largest_read.set(Some(Read { input_bytes, at }));
                }
                self.load(self.slot(id.index()), node.ty.dtype, at).hint("x")
            }
            &Op::Fill(value, _) => constant(self.shader, value),
            Op::Iota(_) => at.val().convert(Kind::I32),
            &Op::Map(op) => {
                let args: SmallVec<[Val<'s>; 4]> =
                    node.args.iter().map(|&arg| self.value(arg, at)).collect();
                elementwise::apply(op, self.graph[node.args[0]].ty.dtype, &args).hint(op.name())
            }
            Op::Reshape(_) | Op::StopGradient | Op::Barrier | Op::Custom(..) => {
                self.value(node.args[0], at)
            }
            _ => self.moved(id, at),
        };
        self.known.borrow_mut().insert((id, at.key()), value);
        value
    }

    /// An evaluator to which each reduction and product is a dummy number. Its values are wrong,
    /// and serve only to find their loads, for [`Shader::keep_loads`].
    pub fn for_prefetch(&self) -> Evaluator<'s> {
        let graph = self.graph;
        let sums = graph.iter().filter(|(_, node)| Formula::of(graph, node) != Formula::Map);
        let one = |node: &Node| constant(self.shader, Scalar::integer(node.ty.dtype, 1));
        sums.fold(self.fork(), |values, (id, node)| values.with(id, one(node)))
    }

    /// A node's element in the dtype that it is summed in.
    pub fn widened(&self, id: Id, at: Index<'s>) -> Val<'s> {
        let dtype = self.graph[id].ty.dtype;
        let value = cast(self.value(id, at), dtype, register_dtype(dtype));
        // Drivers fold a product with a constant zero, which loses infinities and NaNs.
        if value.ty() == F32 && value.bits().is_some_and(|bits| f32::from_bits(bits) == 0.0) {
            value.opaque()
        } else {
            value
        }
    }

    /// Computes and stores every output at `places`, where the anchor's accumulators are `sums`.
    pub fn finish(&self, anchor: Id, places: &[Place<'s>], sums: &[Val<'s>]) {
        self.finish_some(places, &[(anchor, sums)], |_| true);
    }

    /// The same for several anchors, and for the outputs that `is_wanted`.
    pub fn finish_some(
        &self,
        places: &[Place<'s>],
        anchors: &[(Id, &[Val<'s>])],
        is_wanted: impl Fn(Id) -> bool,
    ) {
        let real = |&(anchor, sums): &(Id, _)| (anchor, self.within_bands(anchor, places, sums));
        let anchors = Vec::from_iter(anchors.iter().map(real));
        let knowing = |lane: usize| {
            anchors.iter().fold(self.fork(), |values, &(anchor, ref sums)| {
                values.with(anchor, self.narrowed(anchor, sums[lane]))
            })
        };
        let lanes = Vec::from_iter((0..places.len()).map(knowing));
        self.store_outputs(places, is_wanted, |lane, id| lanes[lane].value(id, places[lane].at));
    }

    /// An anchor's accumulator in the anchor's own dtype.
    fn narrowed(&self, anchor: Id, sum: Val<'s>) -> Val<'s> {
        let Node { op, ty, .. } = &self.graph[anchor];
        // A float that has only been moved needs no rounding, which would change a NaN's bits.
        let is_moved = matches!(op, Op::Scatter(_, None)) && ty.dtype.is_float();
        if is_moved { sum } else { cast(sum, register_dtype(ty.dtype), ty.dtype) }
    }

    /// Stores the outputs that `is_wanted`, at `places`.
    pub fn write(&self, places: &[Place<'s>], is_wanted: impl Fn(Id) -> bool) {
        self.store_outputs(places, is_wanted, |lane, id| self.value(id, places[lane].at));
    }

    fn store_outputs(
        &self,
        places: &[Place<'s>],
        is_wanted: impl Fn(Id) -> bool,
        value: impl Fn(usize, Id) -> Val<'s>,
    ) {
        let graph = self.graph;
        let outputs =
            graph.outputs.iter().enumerate().filter(|(_, output)| is_wanted(output.value));
        let lanes = |output: Id| Vec::from_iter((0..places.len()).map(|lane| value(lane, output)));
        // Exact operations branch, and a driver moves no load ahead of a branch.
        let is_exact = self.shader.is_exact;
        if is_exact {
            self.shader.keep_loads(outputs.clone().flat_map(|(_, output)| lanes(output.value)));
        }
        let computed = outputs.map(|(position, output)| {
            let mut values = lanes(output.value);
            // An output may overwrite what another is computed from, and a driver moves no load
            // ahead of a store.
            if !self.job.in_place.is_empty() || places.len() > 4 || is_exact {
                values = values
                    .chunks(4)
                    .flat_map(|quad| self.shader.keep_lanes("result", quad))
                    .collect();
            }
            (Slot::Output(position), graph[output.value].ty.dtype, values)
        });
        for (slot, dtype, values) in computed.collect::<Vec<_>>() {
            self.store(slot, dtype, places, &values);
        }
    }

    /// The buffer that holds an input.
    fn slot(&self, input: usize) -> Slot {
        let overwritten = self.job.in_place.iter().find(|&&(old, _)| old == input);
        overwritten.map_or(Slot::Input(input), |&(_, output)| Slot::Output(output))
    }
}
