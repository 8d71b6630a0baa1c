//! Finding where NaNs and infinities come from.

use gradloom_ir::{
    Array, DType, Elementwise, Error, Graph, Id, Node, Op, Output, Port, interpreter,
};

/// The row-major position of an array's first NaN.
pub(super) fn first_nan(array: &Array) -> Option<usize> {
    array
        .ty()
        .dtype
        .is_float()
        .then(|| array.scalars().position(|element| element.to_f64().is_nan()))?
}

pub(super) fn is_finite(array: &Array) -> bool {
    !array.ty().dtype.is_float() || array.scalars().all(|element| element.to_f64().is_finite())
}

/// The reference's value of every node in a kernel's region.
pub(super) struct Replay<'g> {
    graph: &'g Graph,
    values: Vec<Array>,
}

/// An element that is infinite only because its dtype cannot hold it.
pub(super) struct Overflow {
    pub node: Id,
    /// Its row-major position in the node's result.
    pub position: usize,
    /// What f64 gives.
    pub value: f64,
}

impl<'g> Replay<'g> {
    pub fn new(graph: &'g Graph, inputs: &[Array]) -> Result<Replay<'g>, Error> {
        let outputs = graph
            .iter()
            .map(|(value, _)| Output { port: Port::Result("".into()), value })
            .collect();
        let values = interpreter::run(&Graph { nodes: graph.nodes.clone(), outputs }, inputs)?;
        Ok(Replay { graph, values })
    }

    /// The op behind a NaN in `result` that had none among its operands, unless the reference has
    /// no NaN there.
    pub fn maker_of_nan(&self, result: Id) -> Option<Id> {
        let has_nan = |id: &Id| first_nan(&self.values[id.index()]).is_some();
        let earlier =
            |&id: &Id| self.graph.owner(&self.graph[id]).args.iter().copied().find(has_nan);
        std::iter::successors(Some(result).filter(has_nan), earlier).last()
    }

    /// The first op that gives an infinity where the same op in f64, on the same operands, does
    /// not.
    pub fn first_overflow(&self) -> Option<Overflow> {
        let rounds = |node: &Node| {
            !node.args.is_empty() && !node.op.is_view() && node.ty.dtype != DType::F64
        };
        let mut suspects = self
            .graph
            .iter()
            .filter(|(id, node)| rounds(node) && !is_finite(&self.values[id.index()]));
        suspects.find_map(|(id, node)| {
            let wide = self.in_f64(node)?;
            let own = &self.values[id.index()];
            let overflows = |&at: &usize| {
                own.get(at).to_f64().is_infinite() && wide.get(at).to_f64().is_finite()
            };
            let position = (0..node.ty.elements()).find(overflows)?;
            Some(Overflow { node: id, position, value: wide.get(position).to_f64() })
        })
    }

    fn in_f64(&self, node: &Node) -> Option<Array> {
        let widened = |arg: &Id| match &self.values[arg.index()] {
            operand if operand.ty().dtype.is_float() => operand.cast(DType::F64),
            operand => operand.clone(),
        };
        let operands = Vec::from_iter(self.graph.owner(node).args.iter().map(widened));
        match node.op {
            Op::Map(Elementwise::Cast(_)) => Some(operands[0].cast(DType::F64)),
            _ => interpreter::evaluate(self.graph, node, &operands).ok(),
        }
    }
}
