//! Strips: graphs that are one short scan and nothing else. One kernel can take all the steps of
//! such a graph, so it is the only kind of region that holds a loop.

use crate::{Body, Control, Error, Graph, Id, Op, Scan, Span};
use std::borrow::Cow;

impl Graph {
    /// Its scan, if that takes the graph's inputs and gives its outputs, both in their order.
    pub fn as_strip(&self) -> Option<(Scan, &Body)> {
        let position = self.inputs().count();
        let node = self.nodes.get(position)?;
        let Op::Control(Control::Scan(scan, body)) = &node.op else { return None };
        let is_result = |(at, value): (usize, Id)| match self[value].op {
            Op::Result(index, _) => index == at,
            _ => false,
        };
        let is_all = node.args.iter().copied().eq((0..position).map(Id::new))
            && self.nodes.len() == position + 1 + self.outputs.len()
            && self.outputs.len() == body.outputs.len()
            && self.outputs.iter().map(|output| output.value).enumerate().all(is_result);
        (is_all && scan.length > 0).then_some((*scan, body))
    }

    /// A strip with its steps written out, or any other graph as it is.
    pub fn unrolled(&self) -> Result<Cow<'_, Graph>, Error> {
        let Some((scan, body)) = self.as_strip() else { return Ok(Cow::Borrowed(self)) };
        let types = Vec::from_iter(self.inputs().map(|(.., ty)| ty.clone()));
        let graph = Graph::function(&types, |builder, operands| {
            let (start, rest) = operands.split_at(scan.carried);
            let (sequences, shared) = rest.split_at(scan.scanned);
            let mut state = start.to_vec();
            let mut stacks = vec![Vec::new(); body.outputs.len() - scan.carried];
            for step in 0..scan.length {
                let span = Span::new(scan.position(step), 1);
                let slices =
                    sequences.iter().map(|x| x.slice(0, span).reshape(&x.ty().row().shape));
                let mut inputs = state.into_iter().chain(slices).chain(shared.iter().copied());
                let values = builder.replay(body, |node, args| match node.op {
                    Op::Input(..) => inputs.next().expect("a body has an input for each operand"),
                    _ => builder.add(node.op.clone(), args),
                });
                state = body.outputs.iter().map(|output| values[output.value.index()]).collect();
                for (stack, row) in stacks.iter_mut().zip(state.split_off(scan.carried)) {
                    stack.push(row.reshape(&row.ty().stacked(1).shape));
                }
            }
            for mut rows in stacks {
                if scan.is_reversed {
                    rows.reverse();
                }
                state.push(builder.add(Op::Concat(0), &rows));
            }
            state
        });
        graph.map(Cow::Owned)
    }
}

impl Scan {
    /// The row of the sequences and the stacks that belongs to a step.
    pub fn position(self, step: usize) -> usize {
        if self.is_reversed { self.length - 1 - step } else { step }
    }
}
