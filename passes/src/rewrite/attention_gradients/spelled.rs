//! Finding attention and its gradients around a softmax.
//!
//! The search goes up from the softmax to the dot of queries and keys. It then goes down through
//! the backward pass, which must undo the same steps in reverse.

use super::products::{Matrices, Side, WeightedSum, pairwise, weighted_sum};
use crate::rewrite::rules::{MODEST_SCALES, causal_offset};
use gradloom_ir::{
    Array, Attention, AttentionPart, Axes, Binary, Compare, Composite, DType, Elementwise, Graph,
    Id, Numerics, Op, Reduction, Scalar, Type, Unary, interpreter,
};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// The most nodes that a mask may be made by, to be evaluated and tested for causality.
const MOST_MASK_NODES: usize = 32;

/// Attention as a graph spells it.
pub struct Spelled {
    pub attention: Attention,
    pub query: Matrices,
    pub key: Matrices,
    pub value: Matrices,
    pub cotangent: Matrices,
    pub bias: Option<Id>,
    /// The mask, unless it has become causality.
    pub mask: Option<Mask>,
    pub hidden_rows: HiddenRows,
    pub results: Vec<Replaced>,
}

/// A node that a part of attention replaces.
pub struct Replaced {
    pub id: Id,
    /// Its axes in the part's order.
    pub order: Axes,
    pub part: AttentionPart,
}

/// A bool that selects between a value and a number.
#[derive(Clone, Copy, PartialEq)]
pub struct Mask {
    pub condition: Id,
    /// Whether the value stays where the condition holds, or where it does not.
    pub shows: bool,
}

/// What becomes of the weights in a row whose softmax is NaN, as a wholly hidden row's is.
#[derive(Clone, Copy, PartialEq)]
pub enum HiddenRows {
    /// They stay NaN.
    Unmasked,
    /// A mask has hidden some scores, and all the weights stay NaN.
    Masked,
    /// They all become zero, and the softmax's gradient is still NaN there.
    Guarded,
    /// They all become zero, in the softmax's gradient too. The ONNX importer reads PyTorch's
    /// exports so.
    GuardedThroughout,
}

/// The steps from the dot of queries and keys to the softmax.
struct Scores {
    mask: Option<Mask>,
    bias: Option<Id>,
    /// The factors, from the last to the first.
    scales: Vec<f64>,
    dot: Id,
}

pub struct Matcher<'g> {
    graph: &'g Graph,
    numerics: Numerics,
    /// For each node, the distinct nodes that read it.
    readers: Vec<Vec<Id>>,
    is_output: Vec<bool>,
    /// The causal offset of each mask that has been tested. Layers usually share one.
    offsets: HashMap<(Id, bool), Option<i32>>,
}

impl<'g> Matcher<'g> {
    pub fn new(graph: &'g Graph, numerics: Numerics) -> Matcher<'g> {
        let mut readers = vec![Vec::new(); graph.nodes.len()];
        for (id, node) in graph.iter() {
            node.args.iter().for_each(|arg| readers[arg.index()].push(id));
        }
        readers.iter_mut().for_each(Vec::dedup);
        let mut is_output = vec![false; graph.nodes.len()];
        graph.outputs.iter().for_each(|output| is_output[output.value.index()] = true);
        Matcher { graph, numerics, readers, is_output, offsets: HashMap::new() }
    }

    /// The attention whose weights are `softmax`, if its gradients are there and fusing it `pays`.
    pub fn find(
        &mut self,
        softmax: Id,
        pays: impl Fn([&Type; 3], Numerics) -> bool,
    ) -> Option<Spelled> {
        let graph = self.graph;
        let ty = &graph[softmax].ty;
        let last = ty.rank().checked_sub(1)?;
        if graph[softmax].op != Op::Composite(Composite::Softmax(last)) || ty.dtype != DType::F32 {
            return None;
        }
        // The values as large as the scores, which must all go.
        let mut inner = vec![softmax];
        let scores = self.scores(graph[softmax].args[0], &mut inner)?;
        let [mut query, mut key] = pairwise(graph, scores.dot)?;
        let guard = self.guard(softmax, &mut inner);
        let weights = guard.map_or(softmax, |(_, guarded)| guarded);
        let throughout = guard.and_then(|_| self.softmax_gradient(weights, &mut inner));
        let hidden_rows = match (scores.mask, guard, throughout) {
            (None, None, _) => HiddenRows::Unmasked,
            (Some(_), None, _) => HiddenRows::Masked,
            (None, Some(_), None) => HiddenRows::Guarded,
            (None, Some(_), Some(_)) => HiddenRows::GuardedThroughout,
            (Some(_), Some(_), _) => return None,
        };

        let (mut slopes, mut weights_cotangent) =
            throughout.or_else(|| self.softmax_gradient(softmax, &mut inner))?;
        if let (Some((guard, _)), None) = (guard, throughout) {
            weights_cotangent = self.unmasked(weights_cotangent, guard)?;
            inner.push(weights_cotangent);
        }
        let [cotangent, value] = pairwise(graph, weights_cotangent)?;
        if let Some(mask) = scores.mask {
            slopes = self.reader(slopes, |id| self.unmasked(id, mask) == Some(slopes))?;
            inner.push(slopes);
        }
        for &scale in &scores.scales {
            slopes = self.reader(slopes, |id| self.unscaled(id) == Some((slopes, scale)))?;
            inner.push(slopes);
        }

        let mut results = Vec::new();
        let sums = [
            (weights, Side::Keys, &value, AttentionPart::Output),
            (weights, Side::Queries, &cotangent, AttentionPart::Value),
            (slopes, Side::Keys, &key, AttentionPart::Query),
            (slopes, Side::Queries, &query, AttentionPart::Key),
        ];
        for (by, side, operand, part) in sums {
            let found =
                self.readers[by.index()].iter().filter_map(|&id| weighted_sum(graph, id, by));
            let found = found.filter(|sum| sum.over == side && sum.summed == *operand);
            results.extend(found.map(|WeightedSum { result: Matrices { id, order }, .. }| {
                Replaced { id, order, part }
            }));
        }
        let posture = self.posture_if_closed(&inner, &results)?;

        let mut scale: f64 = scores.scales.iter().product();
        scale *= self.take_scale(&mut query, AttentionPart::Query, &mut results);
        scale *= self.take_scale(&mut key, AttentionPart::Key, &mut results);
        let types = [&query, &key, &value].map(|own| self.transposed_type(own));
        // The gradients are built together, where the first of them was.
        let is_ready = |result: &Replaced| {
            result.part == AttentionPart::Output || value.id.max(cotangent.id) < result.id
        };
        if !(scale.is_finite() && results.iter().all(is_ready) && pays(types.each_ref(), posture)) {
            return None;
        }
        let causal = scores.mask.and_then(|mask| self.causal_offset(mask, ty));
        let mask = scores.mask.filter(|_| causal.is_none());
        let bias = scores.bias;
        let scale = Scalar::real(scale);
        let attention =
            Attention { scale, causal, bias: bias.is_some(), mask: mask.is_some(), finite: false };
        Some(Spelled { attention, query, key, value, cotangent, bias, mask, hidden_rows, results })
    }

    /// How `id` follows from a dot.
    fn scores(&self, mut id: Id, inner: &mut Vec<Id>) -> Option<Scores> {
        let masked = self.selection(id, f64::NEG_INFINITY);
        if let Some((_, shown)) = masked {
            inner.push(std::mem::replace(&mut id, shown));
        }
        let mut bias = None;
        if let Some([a, b]) = self.binary(id, Binary::Add) {
            let is_product =
                |id: Id| matches!(self.graph[self.without_scales(id).0[0]].op, Op::Dot(_));
            let (product, other) = if is_product(a) { (a, b) } else { (b, a) };
            inner.push(std::mem::replace(&mut id, product));
            bias = Some(other);
        }
        let (nodes, scales) = self.without_scales(id);
        inner.extend(&nodes);
        Some(Scores { mask: masked.map(|(mask, _)| mask), bias, scales, dot: nodes[0] })
    }

    /// The nodes from the first that is no multiple of another up to `id`, and the factors from the
    /// last to the first. It takes two at most, which is all that models write.
    fn without_scales(&self, id: Id) -> (Vec<Id>, Vec<f64>) {
        let mut nodes = vec![id];
        let mut scales = Vec::new();
        while let Some((before, scale)) = self.unscaled(nodes[0]).filter(|_| scales.len() < 2) {
            nodes.insert(0, before);
            scales.push(scale);
        }
        (nodes, scales)
    }

    /// The test of the softmax for NaN, and the weights with zeros where it holds.
    fn guard(&self, softmax: Id, inner: &mut Vec<Id>) -> Option<(Mask, Id)> {
        let is_nan = |id: Id| {
            let node = &self.graph[id];
            node.op == Op::Map(Elementwise::Compare(Compare::Ne)) && node.args[..] == [softmax; 2]
        };
        let guard = Mask { condition: self.reader(softmax, is_nan)?, shows: false };
        let guarded = self.reader(softmax, |id| self.unmasked(id, guard) == Some(softmax))?;
        inner.extend([guard.condition, guarded]);
        Some((guard, guarded))
    }

    /// `P * (dP + sum(P * -dP))` and `dP`, where `P` is the softmax.
    fn softmax_gradient(&self, softmax: Id, inner: &mut Vec<Id>) -> Option<(Id, Id)> {
        let graph = self.graph;
        let last = graph[softmax].ty.rank() - 1;
        let weighted = |id: Id| match self.binary(id, Binary::Mul)? {
            [a, other] | [other, a] if a == softmax => Some(other),
            _ => None,
        };
        let under = |id: Id, op: Op| (graph[id].op == op).then(|| graph[id].args[0]);
        let nodes_of = |gradient: Id| {
            let centred = weighted(gradient)?;
            let [a, b] = self.binary(centred, Binary::Add)?;
            [[a, b], [b, a]].into_iter().find_map(|[cotangent, spread]| {
                let sum = under(spread, Op::Broadcast(graph[softmax].ty.shape.clone()))?;
                let terms = under(sum, Op::Reduce(Reduction::Sum, [last][..].into()))?;
                let negated = weighted(terms)?;
                let is_same = under(negated, Op::Map(Elementwise::Unary(Unary::Neg)))? == cotangent;
                is_same.then_some([gradient, cotangent, centred, spread, sum, terms, negated])
            })
        };
        let nodes = self.readers[softmax.index()].iter().find_map(|&id| nodes_of(id))?;
        inner.extend(nodes);
        Some((nodes[0], nodes[1]))
    }

    /// The posture that all the nodes share, if only `results` read the `inner` ones from outside.
    fn posture_if_closed(&self, inner: &[Id], results: &[Replaced]) -> Option<Numerics> {
        let all = Vec::from_iter(inner.iter().copied().chain(results.iter().map(|own| own.id)));
        let is_hidden = |id: &Id| {
            !self.is_output[id.index()]
                && self.readers[id.index()].iter().all(|own| all.contains(own))
        };
        // An operand from among them would keep them all.
        let takes_one =
            |&id: &Id| self.graph[id].args.iter().filter(|own| inner.contains(own)).count() == 1;
        let is_closed = inner.iter().all(is_hidden) && all[inner.len()..].iter().all(takes_one);
        let posture = self.posture(inner[0]);
        (is_closed && all.iter().all(|&id| self.posture(id) == posture)).then_some(posture)
    }

    /// Takes a factor off an operand, if its gradient goes on to be scaled alike, and gives that
    /// factor. The gradient's part then stands for the scaled one. Otherwise it gives one.
    fn take_scale(
        &self,
        operand: &mut Matrices,
        part: AttentionPart,
        results: &mut [Replaced],
    ) -> f64 {
        let posture = self.posture(operand.id);
        let is_modest = |&(_, scale): &(Id, f64)| MODEST_SCALES.contains(&scale.abs());
        let Some((unscaled, scale)) = self.unscaled(operand.id).filter(is_modest) else {
            return 1.0;
        };
        let scaled = |result: &Replaced| match self.readers[result.id.index()][..] {
            [only]
                if self.unscaled(only) == Some((result.id, scale))
                    && self.posture(only) == posture =>
            {
                (!self.is_output[result.id.index()]).then_some(only)
            }
            _ => None,
        };
        let is_own = |result: &Replaced| result.part == part;
        let can_move = |result: &Replaced| {
            self.posture(result.id) == posture && (!is_own(result) || scaled(result).is_some())
        };
        if !results.iter().all(can_move) {
            return 1.0;
        }
        for result in results.iter_mut().filter(|result| is_own(result)) {
            result.id = scaled(result).unwrap_or(result.id);
        }
        operand.id = unscaled;
        scale
    }

    fn causal_offset(&mut self, mask: Mask, scores: &Type) -> Option<i32> {
        let graph = self.graph;
        let spread = &graph[mask.condition];
        let narrow =
            if matches!(spread.op, Op::Broadcast(_)) { spread.args[0] } else { mask.condition };
        let test = || causal_offset(&constant(graph, narrow)?, mask.shows, &scores.shape);
        let is_whole = graph[narrow].ty.shape.last_chunk::<2>() == scores.shape.last_chunk();
        is_whole.then(|| *self.offsets.entry((narrow, mask.shows)).or_insert_with(test))?
    }

    fn transposed_type(&self, matrices: &Matrices) -> Type {
        let ty = &self.graph[matrices.id].ty;
        Type { dtype: ty.dtype, shape: matrices.order.iter().map(|&axis| ty.shape[axis]).collect() }
    }

    fn posture(&self, id: Id) -> Numerics {
        self.graph[id].numerics.unwrap_or(self.numerics)
    }

    fn reader(&self, id: Id, suits: impl Fn(Id) -> bool) -> Option<Id> {
        self.readers[id.index()].iter().copied().find(|&reader| suits(reader))
    }

    fn binary(&self, id: Id, op: Binary) -> Option<[Id; 2]> {
        let node = &self.graph[id];
        (node.op == Op::Map(Elementwise::Binary(op))).then(|| [node.args[0], node.args[1]])
    }

    fn number(&self, id: Id) -> Option<f64> {
        if let Op::Fill(value, _) = self.graph[id].op { Some(value.to_f64()) } else { None }
    }

    /// What a node is a constant multiple of, and the factor.
    fn unscaled(&self, id: Id) -> Option<(Id, f64)> {
        if let Some([x, divisor]) = self.binary(id, Binary::Div) {
            return Some((x, self.number(divisor)?.recip()));
        }
        let [a, b] = self.binary(id, Binary::Mul)?;
        [[a, b], [b, a]].into_iter().find_map(|[x, factor]| Some((x, self.number(factor)?)))
    }

    /// The mask and the value of a node that selects between that value and `fill`.
    fn selection(&self, id: Id, fill: f64) -> Option<(Mask, Id)> {
        let node = &self.graph[id];
        let (Op::Map(Elementwise::Select), &[condition, yes, no]) = (&node.op, &node.args[..])
        else {
            return None;
        };
        let shown = [(true, yes, no), (false, no, yes)];
        let (shows, value, _) =
            shown.into_iter().find(|&(.., other)| self.number(other) == Some(fill))?;
        Some((Mask { condition, shows }, value))
    }

    /// The value that a node is, but for zeros where `mask` hides it.
    fn unmasked(&self, id: Id, mask: Mask) -> Option<Id> {
        self.selection(id, 0.0).filter(|&(own, _)| own == mask).map(|(_, value)| value)
    }
}

/// The value of a node that a few ops make from constants.
fn constant(graph: &Graph, id: Id) -> Option<Array> {
    let mut needed = BTreeSet::new();
    let mut pending = vec![id];
    while let Some(id) = pending.pop() {
        let node = &graph[id];
        let is_simple = node.op.is_view()
            || matches!(node.op, Op::Map(_) | Op::Constant(_) | Op::Fill(..) | Op::Iota(_));
        if !is_simple || needed.len() == MOST_MASK_NODES {
            return None;
        }
        if needed.insert(id) {
            pending.extend(&node.args);
        }
    }
    let mut values: BTreeMap<Id, Array> = BTreeMap::new();
    for id in needed {
        let args = Vec::from_iter(graph[id].args.iter().map(|arg| values[arg].clone()));
        values.insert(id, interpreter::apply(&graph[id].op, &args).ok()?);
    }
    values.remove(&id)
}
