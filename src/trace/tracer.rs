//! A trace's leaves and outputs.

use super::low_rank::Adaptations;
use super::mistakes::Mistake;
use super::scan::Scans;
use super::substitution::Substitute;
use super::training::{RANDOM_STATE, Training};
use super::vmap::Batch;
use super::{Named, Operand, Value};
use crate::{DType, Error, Graph, Numerics, Parameter, Result, Tensor};
use gradloom_ir::{self as ir, Array, Builder, Context, Id, Op, Port, Type};
use gradloom_passes::control::without_dead_results;
use indexmap::{IndexMap, IndexSet};
use std::cell::RefCell;
use std::sync::Arc;

/// Records the tensor program that `body` describes.
///
/// Ops neither panic nor return a `Result`. The first mistake is returned from here, with the op,
/// its operands' shapes and the line that called it.
///
/// ```
/// use gradloom::{DType::F32, Device, Numerics, Tensor, trace};
///
/// let graph = trace(|t| {
///     let x = t.input("x", F32, [2, 2]);
///     t.output("y", (x * x + 1.0).sum(-1));
/// })?;
/// let x = Tensor::new(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?;
/// let outputs = graph.compile(&Device::reference(), Numerics::Exact)?.run([("x", &x)])?;
/// assert_eq!(outputs.get("y")?.to_vec::<f32>()?, [7.0, 27.0]);
/// # Ok::<(), gradloom::Error>(())
/// ```
pub fn trace(body: impl FnOnce(&Tracer)) -> Result<Graph> {
    let tracer = Tracer::new();
    body(&tracer);
    tracer.store_revisions();
    tracer.finish().map_err(Error::graph)
}

/// The graph that [`trace`] is recording.
pub struct Tracer {
    pub(crate) builder: Builder,
    pub(super) mistake: RefCell<Option<Mistake>>,
    inputs: RefCell<IndexSet<Arc<str>>>,
    /// Each parameter has one node, so that its gradient gathers every use.
    parameters: RefCell<IndexMap<Arc<str>, (Parameter, Id)>>,
    ports: RefCell<IndexSet<Port>>,
    pub(super) training: Training,
    /// The calls of `vmap` and the loops that are still open, the outermost first.
    pub(super) batches: RefCell<Vec<Batch>>,
    pub(super) scans: Scans,
    /// What stands for some parameters in each scope that is still open, the outermost first.
    pub(super) substitutes: RefCell<Vec<Arc<Substitute>>>,
    pub(super) adaptations: Adaptations,
}

impl Tracer {
    /// A tensor that each run supplies under `name`.
    #[track_caller]
    pub fn input(&self, name: &str, dtype: DType, shape: impl AsRef<[usize]>) -> Value<'_> {
        self.op("input", &[], || {
            require!(!name.is_empty(), "the name is empty");
            require!(
                self.inputs.borrow_mut().insert(name.into()),
                "there is already an input called {name:?}"
            );
            Ok(self.leaf(Op::Input(name.into(), Type::new(dtype, shape.as_ref()))))
        })
    }

    /// The value of `parameter` when a run begins, or what [stands for it](Tracer::substituting). A
    /// `&Parameter` also serves as an [`Operand`] directly.
    #[track_caller]
    pub fn parameter(&self, parameter: &Parameter) -> Value<'_> {
        match self.substitute(parameter) {
            Some(value) => value,
            None => self.stored(parameter),
        }
    }

    /// The value that `parameter` holds, whatever [stands for it](Tracer::substituting).
    #[track_caller]
    pub(crate) fn stored(&self, parameter: &Parameter) -> Value<'_> {
        self.op("parameter", &[], || {
            let mut parameters = self.parameters.borrow_mut();
            let (known, id) = parameters.entry(parameter.name.clone()).or_insert_with(|| {
                (
                    parameter.clone(),
                    self.leaf(Op::Parameter(parameter.name.clone(), parameter.ty.clone())).id,
                )
            });
            require!(
                known.is(parameter),
                "two different parameters are called {:?}",
                parameter.name
            );
            Ok(self.builder.expr(*id))
        })
    }

    /// A tensor that is fixed in the graph. A `&Tensor` also serves as an [`Operand`] directly.
    #[track_caller]
    pub fn constant(&self, tensor: &Tensor) -> Value<'_> {
        self.op("constant", &[], || {
            Ok(self.array(tensor.array().map_err(|error| error.to_string())?))
        })
    }

    /// A tensor with `value`, a number or anything else of `dtype` that broadcasts, everywhere.
    #[track_caller]
    pub fn full<'t>(
        &'t self,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        value: impl Operand<'t>,
    ) -> Value<'t> {
        let value = value.traced(self, Some(dtype));
        self.op("full", &[value], || {
            require!(value.dtype() == dtype, "the value is not {dtype}");
            Ok(value.broadcast(shape))
        })
    }

    /// The i32 vector `0, 1, ..` of `length`.
    #[track_caller]
    pub fn arange(&self, length: usize) -> Value<'_> {
        self.op("arange", &[], || Ok(self.builder.add(Op::Iota(length), &[])))
    }

    /// Returns `value` from each run under `name`.
    #[track_caller]
    pub fn output<'t>(&'t self, name: &str, value: impl Operand<'t>) {
        let value = value.traced(self, None);
        self.attempt("output", &[value], || self.send(Port::Result(name.into()), value));
    }

    /// Stores `value` in `parameter` at the end of each run. Every read in the trace sees the old
    /// value.
    #[track_caller]
    pub fn update<'t>(&'t self, parameter: &Parameter, value: impl Operand<'t>) {
        let old = self.stored(parameter);
        let value = value.traced(self, Some(parameter.dtype()));
        self.attempt("update", &[value], || {
            require!(value.ty() == old.ty(), "parameter {:?} is {}", parameter.name, parameter.ty);
            self.send(Port::Update(parameter.name.clone()), value)
        });
    }

    /// Gives the ops that `body` records, and their gradients, a posture of their own. The
    /// innermost scope wins.
    pub fn with_numerics<T>(&self, numerics: Numerics, body: impl FnOnce() -> T) -> T {
        self.builder.within(Context { numerics: Some(numerics), ..self.builder.context() }, body)
    }

    /// Copies `graph` into this trace, and gives its outputs. Its parameters are shared, and its
    /// updates happen.
    #[track_caller]
    pub fn call<'t, 'n>(
        &'t self,
        graph: &Graph,
        inputs: impl IntoIterator<Item = (&'n str, Value<'t>)>,
    ) -> Named<'t> {
        let (names, values): (Vec<&str>, Vec<Value<'t>>) = inputs.into_iter().unzip();
        let results = self.attempt("call", &values, || {
            let mut given = IndexMap::new();
            for (&name, &value) in names.iter().zip(&values) {
                require!(
                    graph.inputs().any(|(own, ..)| own == name),
                    "the graph has no input {name:?}"
                );
                require!(given.insert(name, value).is_none(), "input {name:?} is given twice");
            }
            for (_, name, ty) in graph.ir.inputs() {
                let value =
                    given.get(&**name).ok_or_else(|| format!("input {name:?} is missing"))?;
                require!(value.ty() == *ty, "input {name:?} must be {ty}");
            }
            require!(
                self.batches.borrow().is_empty() || !graph.parameters.contains_key(RANDOM_STATE),
                "the graph draws random numbers, which would be the same for every example of vmap \
                 and every step of a loop"
            );
            let copies = self.builder.replay(&graph.ir, |node, args| match &node.op {
                Op::Input(name, _) => given[&**name].expr(),
                // An adapter gives f32 in the place of halves.
                Op::Parameter(name, ty) => {
                    self.parameter(&graph.parameters[name]).expr().cast(ty.dtype)
                }
                op => self.factored(op.clone(), args),
            });
            let mut results = Vec::new();
            for output in &graph.ir.outputs {
                let value = self.value(copies[output.value.index()]);
                match &output.port {
                    Port::Result(name) => results.push((&**name, value)),
                    Port::Update(name) => self.update(&graph.parameters[name], value),
                    port => unreachable!("only planning makes the port {port}"),
                }
            }
            Ok(results)
        });
        Named::new(self, results.unwrap_or_default())
    }

    pub(crate) fn new() -> Tracer {
        Tracer {
            builder: Default::default(),
            mistake: Default::default(),
            inputs: Default::default(),
            parameters: Default::default(),
            ports: Default::default(),
            training: Default::default(),
            batches: Default::default(),
            scans: Default::default(),
            substitutes: Default::default(),
            adaptations: Default::default(),
        }
    }

    /// A constant. A single number becomes a fill, which kernels hold in their code.
    pub(crate) fn array(&self, array: Array) -> Value<'_> {
        let ty = array.ty();
        self.value(self.leaf(if ty.elements() == 1 {
            Op::Fill(array.get(0), ty.shape.clone())
        } else {
            Op::Constant(array)
        }))
    }

    /// Leaves are shared between scopes, so they have no posture.
    fn leaf(&self, op: Op) -> ir::Expr<'_> {
        self.builder.within(Context { numerics: None, ..self.builder.context() }, || {
            self.builder.add(op, &[])
        })
    }

    /// Whether this trace already updates `parameter`.
    pub(crate) fn updates(&self, parameter: &Parameter) -> bool {
        self.ports.borrow().contains(&Port::Update(parameter.name.clone()))
    }

    /// How many inputs and parameters it has so far, and how many outputs and updates.
    pub(super) fn leaves_and_ports(&self) -> (usize, usize) {
        (self.inputs.borrow().len() + self.parameters.borrow().len(), self.ports.borrow().len())
    }

    fn send(&self, port: Port, value: Value<'_>) -> Result<(), String> {
        require!(self.ports.borrow_mut().insert(port.clone()), "there is already an {port}");
        self.builder.output(port, value.expr());
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<Graph, ir::Error> {
        if let Some(mistake) = self.mistake.into_inner() {
            return Err(mistake.into_error());
        }
        let whole = self.builder.finish()?;
        let inputs = self.inputs.into_inner();
        let ports = self.ports.into_inner();
        let mut ir =
            whole.prune(|id| matches!(&whole[id].op, Op::Input(name, _) if inputs.contains(name)));
        ir.check_size().map_err(ir::Error::new)?;
        if ir.has_control() {
            ir = without_dead_results(&ir)?;
        }
        for node in ir.nested_nodes() {
            let message = match &node.op {
                Op::Input(name, _) if name.is_empty() => {
                    "a value from inside vmap, a loop or a branch is used outside it, or stored, \
                     as by an optimiser or batch norm"
                }
                Op::Pullback(_) => {
                    "forward mode cannot pass through with_vjp; give the rule by with_jvp"
                }
                _ => continue,
            };
            return Err(ir::Error { message: message.into(), origin: node.origin.clone() });
        }
        let read: IndexSet<&Arc<str>> = ir.parameters().map(|(_, name, _)| name).collect();
        let parameters = (self.parameters.into_inner().into_iter())
            .filter(|(name, _)| read.contains(name) || ports.contains(&Port::Update(name.clone())))
            .map(|(name, (parameter, _))| (name, parameter))
            .collect();
        Ok(Graph { ir, parameters })
    }
}
