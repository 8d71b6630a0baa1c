//! Sorting a dot's labels into batches, rows, columns and depth, and choosing its kernel.

use super::{Lowering, prepare};
use crate::backend::cpu::layout::MemoryLayout;
use crate::backend::cpu::memory::View;
use crate::backend::cpu::product::{Banded, ByteGemm, Correlation, Gemm, Matrix, Matvec, Product};
use crate::backend::cpu::tape::Tape;
use gradloom_ir::{Axes, Contraction, Id, Node, Type, strides};

/// How an operand's axes make a matrix.
struct Roles<'r> {
    /// The iteration space, with an axis for each label.
    space: &'r Type,
    /// The label of each of the operand's axes.
    own: &'r Axes,
    batch: &'r Axes,
    lines: &'r Axes,
    depth: &'r Axes,
}

impl Roles<'_> {
    /// The layout along `labels`, given that along each of the operand's axes.
    fn layout(&self, labels: &Axes, parts: &[MemoryLayout]) -> MemoryLayout {
        let part = |&label: &usize| match self.own.iter().position(|&other| other == label) {
            Some(axis) => parts[axis].clone(),
            None => MemoryLayout::line(self.space.shape[label], 0),
        };
        MemoryLayout::join(&Vec::from_iter(labels.iter().map(part)))
    }

    fn matrix(&self, view: View, parts: &[MemoryLayout]) -> Matrix {
        let [mut batch, lines, depth] =
            [self.batch, self.lines, self.depth].map(|labels| self.layout(labels, parts));
        batch.start = view.layout.start;
        Matrix { buffer: view.buffer, dtype: view.dtype, batch, lines, depth }
    }
}

impl Lowering<'_> {
    pub(super) fn dot(&mut self, node: &Node, contraction: &Contraction, epilogue: Tape) {
        let graph = self.graph;
        let labels = contraction.labels();
        let space = contraction.space(&graph[node.args[0]].ty, &graph[node.args[1]].ty);
        let (side, columns) = prepare::columns(contraction, &node.ty);
        let rows = if side == 1 { labels.rows } else { labels.columns };
        // The right operand's other labels are batches along which the left one repeats.
        let batch = node.ty.other_axes(&[&rows[..], &columns].concat());
        let [left_roles, right_roles] =
            [(1 - side, &rows), (side, &columns)].map(|(side, lines)| {
                let own = [&contraction.lhs, &contraction.rhs][side];
                Roles { space: &space, own, batch: &batch, lines, depth: &labels.summed }
            });
        let narrow = |id: Id| prepare::half_under(graph, id).unwrap_or(id);
        let left = node.args[1 - side];
        let right = narrow(node.args[side]);

        let steps = strides(&node.ty.shape);
        let axis = |&label: &usize| MemoryLayout::line(node.ty.shape[label], steps[label] as isize);
        let result = [&batch, &rows]
            .map(|labels| MemoryLayout::join(&Vec::from_iter(labels.iter().map(axis))));
        let setting = self.setting;
        let banded = (!contraction.bands.is_empty())
            .then(|| Banded { contraction: contraction.clone(), space: space.clone() });
        let row_count = space.extent(&rows);

        let bytes = [left, right].map(|id| prepare::bytes_under(graph, id));
        if let [Some(left), Some(right)] = bytes {
            let left = self.stored_matrix(left, &left_roles);
            let right = self.stored_matrix(right, &right_roles);
            let product = Product { left, right, result, banded: None, epilogue, setting };
            return self.stages.push(ByteGemm::new(product));
        }
        if row_count <= Correlation::MOST_ROWS
            && let Some(windows) = self.windows(right)
            && let Some(parts) = windows.layout.split(&graph[right].ty.shape)
            && Correlation::suits(&right_roles.layout(&columns, &parts))
        {
            let left = self.stored_matrix(left, &left_roles);
            let right = right_roles.matrix(self.padded(&windows), &parts);
            let product = Product { left, right, result, banded, epilogue, setting };
            return self.stages.push(Correlation::new(product));
        }
        let left = if row_count > Matvec::MOST_ROWS { narrow(left) } else { left };
        let left = self.matrix(left, &left_roles);
        let right = self.matrix(right, &right_roles);
        match (Product { left, right, result, banded, epilogue, setting }) {
            product if Matvec::suits(&product) => self.stages.push(Matvec(product)),
            product => self.stages.push(Gemm::new(product)),
        }
    }

    fn matrix(&mut self, id: Id, roles: &Roles<'_>) -> Matrix {
        let shape = &self.graph[id].ty.shape;
        if let Some(windows) = self.windows(id).filter(|windows| windows.is_mostly_padding)
            && let Some(parts) = windows.layout.split(shape)
        {
            return roles.matrix(self.padded(&windows), &parts);
        }
        self.stored_matrix(id, roles)
    }

    /// A matrix that is all in memory, with any padding.
    fn stored_matrix(&mut self, id: Id, roles: &Roles<'_>) -> Matrix {
        let shape = &self.graph[id].ty.shape;
        let (view, parts) = self.strided(id, |layout| layout.split(shape));
        roles.matrix(view, &parts)
    }
}
