//! A dot with a label for each axis, so that rules can reorder its operands and its result.

use crate::fuse::fusion::Fusion;
use crate::fuse::moves::Edit;
use gradloom_ir::{Axes, Band, Composite, Contraction, Expr, Formula, Id, Op};
use std::collections::HashMap;

/// A dot or a `dense`.
#[derive(Clone, Copy)]
pub struct Product<'f> {
    pub id: Id,
    pub op: &'f Op,
    pub contraction: &'f Contraction,
}

/// An operand, with the label of each axis.
#[derive(Clone)]
pub struct Factor<'e> {
    pub value: Expr<'e>,
    pub labels: Axes,
}

impl<'f> Product<'f> {
    pub fn at(fusion: &'f Fusion, id: Id) -> Option<Product<'f>> {
        let op = &fusion.graph[id].op;
        let (Op::Dot(contraction) | Op::Composite(Composite::Dense(contraction, _))) = op else {
            return None;
        };
        Some(Product { id, op, contraction })
    }

    /// The products of matrices that are part of each run, each with its region.
    pub fn all(fusion: &'f Fusion) -> impl Iterator<Item = (usize, Product<'f>)> {
        let graph = &fusion.graph;
        let is_of_matrices = |&id: &Id| Formula::of(graph, &graph[id]) == Formula::Matmul;
        fusion.running().filter_map(move |(at, region)| {
            Some((at, Product::at(fusion, region.members.iter().copied().find(is_of_matrices)?)?))
        })
    }

    /// The labels of an operand's axes.
    pub fn labels(&self, side: usize) -> &'f Axes {
        [&self.contraction.lhs, &self.contraction.rhs][side]
    }

    /// The labels that only one operand has: its rows or its columns.
    pub fn lines(&self, side: usize) -> Axes {
        let labels = self.contraction.labels();
        if side == 0 { labels.rows } else { labels.columns }
    }

    pub fn factors<'e>(&self, edit: &'e Edit<'_>) -> [Factor<'e>; 2] {
        let args = &edit.fusion.graph[self.id].args;
        [0, 1]
            .map(|side| Factor { value: edit.value(args[side]), labels: self.labels(side).clone() })
    }

    /// Its bias, if it has one.
    pub fn bias(&self, fusion: &Fusion) -> Option<Id> {
        fusion.graph[self.id].args.get(2).copied()
    }

    /// The same op on other operands, with the axes of `result`. It sums in the order of the
    /// remaining labels.
    pub fn rebuilt<'e>(
        &self,
        edit: &'e Edit<'_>,
        [lhs, rhs]: [Factor<'e>; 2],
        bias: Option<Expr<'e>>,
        result: &[usize],
    ) -> Expr<'e> {
        let mut contraction = Contraction::new(&lhs.labels, &rhs.labels, result);
        let old = lhs.labels.iter().chain(&rhs.labels).copied();
        let new = contraction.lhs.iter().chain(&contraction.rhs).copied();
        let renamed: HashMap<usize, usize> = old.zip(new).collect();
        let band =
            |&band: &Band| Band { window: renamed[&band.window], tap: renamed[&band.tap], ..band };
        contraction.bands = self.contraction.bands.iter().map(band).collect();
        let op = match self.op {
            Op::Composite(Composite::Dense(_, activation)) => {
                Op::Composite(Composite::Dense(contraction, activation.clone()))
            }
            _ => Op::Dot(contraction),
        };
        edit.like(self.id, op, &Vec::from_iter([lhs.value, rhs.value].into_iter().chain(bias)))
    }
}

impl<'e> Factor<'e> {
    /// A copy in memory, with its axes in the order of `labels`.
    pub fn packed(&self, labels: Axes) -> Factor<'e> {
        let axis_of = |label: &usize| self.labels.iter().take_while(|&own| own != label).count();
        let order = Axes::from_iter(labels.iter().map(axis_of));
        Factor { value: self.value.transpose(&order).apply(Op::Barrier), labels }
    }
}
