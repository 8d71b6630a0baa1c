//! Building graphs, from nothing or from other graphs.

use crate::graph::{MAX_NODES, check_count};
use crate::{
    DType, Error, Expr, Graph, Id, Node, Numerics, Op, Origin, Output, Port, Scalar, Type,
};
use smallvec::SmallVec;
use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;

/// What new nodes inherit.
#[derive(Clone, Debug, Default)]
pub struct Context {
    /// Their posture, or `None` for the program's.
    pub numerics: Option<Numerics>,
    /// Where they come from.
    pub origin: Origin,
}

impl Node {
    /// The context for nodes that derive from this one.
    pub fn context(&self) -> Context {
        Context { numerics: self.numerics, origin: self.origin.clone() }
    }
}

/// A graph under construction.
///
/// Adding a node never fails. The builder keeps the first mistake for [`Builder::finish`], and
/// gives an f32 scalar in place of the node that it refused.
#[derive(Default)]
pub struct Builder {
    graph: RefCell<Graph>,
    context: RefCell<Context>,
    error: RefCell<Option<Error>>,
    /// How many nodes it may hold beyond the limit.
    spare: Cell<usize>,
}

impl Builder {
    /// The graph so far. Release it before adding a node.
    pub fn graph(&self) -> Ref<'_, Graph> {
        self.graph.borrow()
    }

    /// The id that the next node will get.
    pub fn next_id(&self) -> Id {
        Id::new(self.graph().nodes.len())
    }

    /// Whether it may go on growing. Call it wherever a short input can ask for many nodes.
    pub fn check_size(&self) -> Result<(), String> {
        check_count(self.graph().nodes.len().saturating_sub(self.spare.get()))
    }

    /// Whether it holds more nodes than a graph may.
    pub fn is_full(&self) -> bool {
        self.graph().check_size().is_err()
    }

    /// Lets it hold a whole graph's worth of dead nodes besides. The caller then checks the size of
    /// the pruned graph.
    pub fn allow_dead_nodes(&self) {
        self.spare.set(MAX_NODES);
    }

    /// Drops the nodes from `start` on, which nothing may read.
    pub fn truncate(&self, start: Id) {
        self.graph.borrow_mut().nodes.truncate(start.index());
    }

    /// Makes all nodes and outputs that read a key of `replacements` read its value, which is an
    /// earlier node of the same type.
    pub fn replace_uses(&self, replacements: &BTreeMap<Id, Id>) {
        let Some(first) = replacements.keys().next() else { return };
        let Graph { nodes, outputs } = &mut *self.graph.borrow_mut();
        let operands = nodes[first.index()..].iter_mut().flat_map(|node| &mut node.args);
        for id in operands.chain(outputs.iter_mut().map(|output| &mut output.value)) {
            *id = replacements.get(id).copied().unwrap_or(*id);
        }
    }

    /// A handle to an existing node.
    pub fn expr(&self, id: Id) -> Expr<'_> {
        Expr { builder: self, id }
    }

    /// Appends a node, even if an equal one exists.
    pub fn add<'b>(&'b self, op: Op, args: &[Expr<'b>]) -> Expr<'b> {
        let args: SmallVec<[Id; 3]> = args.iter().map(|arg| arg.id).collect();
        let Context { numerics, origin } = self.context();
        let inferred = {
            let graph = self.graph();
            let operands: SmallVec<[&Type; 4]> = args.iter().map(|&arg| &graph[arg].ty).collect();
            op.infer(&operands)
                .map_err(|cause| Error::refusal(op.name(), &operands, &cause, origin.clone()))
        };
        match inferred {
            Ok(ty) => {
                let id = self.next_id();
                self.graph.borrow_mut().nodes.push(Node { op, args, ty, numerics, origin });
                self.expr(id)
            }
            Err(error) => self.fail(error.message),
        }
    }

    /// `value`, cast to the dtype, everywhere in a tensor of `ty`.
    pub fn fill(&self, value: f64, ty: &Type) -> Expr<'_> {
        self.add(Op::Fill(Scalar::float(ty.dtype, value), ty.shape.clone()), &[])
    }

    /// Each element's i32 position along `axis` in a tensor of `shape`.
    pub fn iota(&self, shape: &[usize], axis: usize) -> Expr<'_> {
        let line: Vec<usize> =
            (0..shape.len()).map(|other| if other == axis { shape[axis] } else { 1 }).collect();
        self.add(Op::Iota(shape[axis]), &[]).reshape(&line).broadcast(shape)
    }

    /// Sends `value` to `port`.
    pub fn output(&self, port: Port, value: Expr<'_>) {
        self.graph.borrow_mut().outputs.push(Output { port, value: value.id });
    }

    /// The nodes with an effect, from `start` on.
    pub fn effects_from(&self, start: Id) -> Vec<Expr<'_>> {
        let graph = self.graph();
        let ids = (start.index()..graph.nodes.len()).map(Id::new);
        ids.filter(|&id| graph[id].op.has_effect()).map(|id| self.expr(id)).collect()
    }

    /// Takes a node's effect away and leaves its value, as when a transform has replaced it.
    pub fn cancel_effect(&self, id: Id) {
        let node = &mut self.graph.borrow_mut().nodes[id.index()];
        if let Op::Control(control) = &mut node.op {
            *control = control.without_assertions();
            return;
        }
        node.op = Op::Reshape(node.ty.shape.clone());
        node.args.truncate(1);
    }

    /// Gives a node another op on `args`. The caller sees to it that the node's type stays.
    pub fn overwrite(&self, id: Id, op: Op, args: &[Id]) {
        let node = &mut self.graph.borrow_mut().nodes[id.index()];
        node.op = op;
        node.args = args.into();
    }

    /// Records a mistake, unless there was an earlier one, and gives a stand-in for the result.
    pub fn fail(&self, message: String) -> Expr<'_> {
        self.error
            .borrow_mut()
            .get_or_insert_with(|| Error { message, origin: self.context().origin });
        self.fill(0.0, &Type::new(DType::F32, &[]))
    }

    /// The first mistake.
    pub fn error(&self) -> Option<Error> {
        self.error.borrow().clone()
    }

    /// What new nodes inherit now.
    pub fn context(&self) -> Context {
        self.context.borrow().clone()
    }

    /// Runs `build` with new nodes inheriting `context`.
    pub fn within<T>(&self, context: Context, build: impl FnOnce() -> T) -> T {
        let outer = self.context.replace(context);
        let built = build();
        self.context.replace(outer);
        built
    }

    /// Copies `graph` here, with `inputs` for its inputs in order, and gives its outputs.
    pub fn inline<'b>(&'b self, graph: &Graph, inputs: &[Expr<'b>]) -> Vec<Expr<'b>> {
        let mut inputs = inputs.iter().copied();
        let values = self.replay(graph, |node, args| match &node.op {
            Op::Input(name, _) => {
                inputs.next().unwrap_or_else(|| self.fail(format!("no value for input {name:?}")))
            }
            op => self.add(op.clone(), args),
        });
        graph.outputs.iter().map(|output| values[output.value.index()]).collect()
    }

    /// Builds what `replace` makes of each node of `graph`, given its operands' replacements and in
    /// its context.
    pub fn replay<'b>(
        &'b self,
        graph: &Graph,
        mut replace: impl FnMut(&Node, &[Expr<'b>]) -> Expr<'b>,
    ) -> Vec<Expr<'b>> {
        let outer = self.context().numerics;
        let mut values: Vec<Expr<'b>> = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            let args: SmallVec<[Expr<'b>; 4]> =
                node.args.iter().map(|arg| values[arg.index()]).collect();
            let context =
                Context { numerics: node.numerics.or(outer), origin: node.origin.clone() };
            values.push(self.within(context, || replace(node, &args)));
        }
        values
    }

    /// The graph, or the first mistake.
    pub fn finish(self) -> Result<Graph, Error> {
        self.error.into_inner().map_or(Ok(self.graph.into_inner()), Err)
    }
}

impl Graph {
    /// The graph with each node replaced by what `replace` builds for it, and without dead nodes.
    pub fn rebuild(
        &self,
        mut replace: impl for<'b> FnMut(&'b Builder, &Node, &[Expr<'b>]) -> Expr<'b>,
    ) -> Result<Graph, Error> {
        let builder = Builder::default();
        let values = builder.replay(self, |node, args| replace(&builder, node, args));
        for output in &self.outputs {
            builder.output(output.port.clone(), values[output.value.index()]);
        }
        Ok(builder.finish()?.prune(|_| false))
    }

    /// A graph whose inputs, of `types`, and outputs go by position.
    pub fn function(
        types: &[Type],
        body: impl for<'b> FnOnce(&'b Builder, &[Expr<'b>]) -> Vec<Expr<'b>>,
    ) -> Result<Graph, Error> {
        let builder = Builder::default();
        let input = |(position, ty): (usize, &Type)| {
            builder.add(Op::Input(position.to_string().into(), ty.clone()), &[])
        };
        let inputs: Vec<Expr<'_>> = types.iter().enumerate().map(input).collect();
        for (position, value) in body(&builder, &inputs).into_iter().enumerate() {
            builder.output(Port::Result(position.to_string().into()), value);
        }
        Ok(builder.finish()?.prune(|id| id.index() < types.len()))
    }
}
