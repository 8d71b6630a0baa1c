//! Cutting attention into blocks of rows.

use super::block::{Definition, Role};
use super::{Lowering, lower};
use crate::backend::cpu::Setting;
use crate::backend::cpu::attention::{Blocks, Search};
use crate::backend::cpu::layout::{Axis, MemoryLayout};
use crate::backend::cpu::memory::{Buffer, View};
use crate::backend::cpu::tape::Tape;
use crate::backend::cpu::vector::MOST_LANES;
use gradloom_ir::{Array, AttentionPart, DType, Graph, Node, Type};
use indexmap::IndexSet;
use std::ops::Range;

/// About how many scores a block has, so that they fit in the second cache.
const SCORES: usize = 1 << 16;
/// The fewest rows of a block, each of which packs the keys and values again.
const LEAST_ROWS: usize = 96;
/// Causal attention is cut into at least this many blocks, so that it can skip most of what it
/// hides, unless they would have fewer rows than `LEAST_CAUSAL_ROWS`.
const CAUSAL_BLOCKS: usize = 8;
const LEAST_CAUSAL_ROWS: usize = 64;
/// The most shortcuts that are compiled. Blocks that see about as much share one.
const SHORTCUTS: usize = 16;
/// With fewer keys, compiling the shortcuts for a mask costs more than many runs would save.
const LEAST_SEARCHED_KEYS: usize = 512;

/// An operand as matrices.
struct Operand {
    view: View,
    heads: MemoryLayout,
    axes: [MemoryLayout; 2],
    roles: [Role; 2],
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, node: &Node, epilogue: &Tape) {
        let graph = self.graph;
        let (attention, part) = graph.as_attention(node).expect("other composites were decomposed");
        let args = &graph.owner(node).args;
        let rank = node.ty.rank();
        let heads = node.ty.shape[..rank - 2].iter().product();
        let [rows, features] = [2, 1].map(|back| node.ty.shape[rank - back]);
        let [queries, keys] = [0, 1].map(|arg| graph[args[arg]].ty.shape[rank - 2]);

        let mut operands = Vec::new();
        for (position, &id) in args.iter().enumerate() {
            let roles = match position.checked_sub(attention.arity()) {
                None if position > 2 => [Role::Queries, Role::Keys],
                None if position > 0 => [Role::Keys, Role::Features],
                Some(2..) if part == AttentionPart::Tangent => [Role::Keys, Role::Features],
                _ => [Role::Queries, Role::Features],
            };
            let shape = [&[heads], &graph[id].ty.shape[rank - 2..]].concat();
            let is_cuttable =
                |parts: &Vec<MemoryLayout>| parts[1..].iter().all(|part| part.stride().is_some());
            let (view, parts) = self.strided(id, |layout| layout.split(&shape).filter(is_cuttable));
            let heads = MemoryLayout::join([&parts[0], &parts[3]]);
            operands.push(Operand {
                view,
                heads,
                axes: [parts[1].clone(), parts[2].clone()],
                roles,
            });
        }
        operands.extend(attention.causal.map(|offset| causal_mask(offset, heads, [queries, keys])));

        let is_by_key = matches!(part, AttentionPart::Key | AttentionPart::Value);
        let (cut, others) = if is_by_key { (Role::Keys, queries) } else { (Role::Queries, keys) };
        let skipping = attention.causal.filter(|_| part != AttentionPart::Tangent);
        let mut most_rows = (SCORES / others).max(LEAST_ROWS);
        if skipping.is_some() {
            most_rows = most_rows.min(rows.div_ceil(CAUSAL_BLOCKS).max(LEAST_CAUSAL_ROWS));
        }
        let height = rows.div_ceil(rows.div_ceil(most_rows));
        let roles = Vec::from_iter(operands.iter().map(|operand| operand.roles));
        for (first, count, height) in
            [(0, rows / height, height), (rows / height * height, 1, rows % height)]
        {
            if height == 0 {
                continue;
            }
            let parts = operands
                .iter()
                .enumerate()
                .map(|(at, operand)| operand.blocks(at, cut, [first, count, height]));
            let (starts_of_parts, (types, inputs)): (Vec<View>, (Vec<Type>, Vec<View>)) =
                parts.unzip();
            let definition = Definition { attention, part, types: &types, roles: &roles };
            let compile = |graph: Graph| {
                lower(&graph, inputs.clone(), Setting { threads: 1, ..self.setting })
            };
            let is_forward = matches!(part, AttentionPart::Output | AttentionPart::Statistics);
            let mask = (attention.mask && is_forward && keys >= LEAST_SEARCHED_KEYS)
                .then(|| attention.arity() - 1);
            let search = mask.and_then(|mask| search(&operands, mask, height, self.setting));
            let prefixes = search.iter().flat_map(|own| (own.unit..keys).step_by(own.unit));
            let mut extents = IndexSet::<_>::from_iter(prefixes.map(|end| 0..end));
            let choose = |block: usize| {
                let start = first + block * height;
                let seen = seen(skipping?, cut, start..start + height, others);
                (seen.len() < others).then(|| extents.insert_full(seen).0)
            };
            let choices = (0..count).map(choose).collect();
            let shortcut = |seen| compile(definition.shortcut(seen, others));
            let axis = |length, rows: usize| Axis { length, stride: (rows * features) as isize };
            let starts = MemoryLayout::new(
                (first * features) as isize,
                [axis(heads, rows), axis(count, height)],
            );
            let ty = Type::new(node.ty.dtype, &[height, features]);
            self.stages.push(Blocks {
                block: compile(definition.whole()),
                check: definition.check().filter(|_| !extents.is_empty()).map(compile),
                search,
                shortcuts: extents.into_iter().map(shortcut).collect(),
                choices,
                is_exact: self.setting.is_exact,
                operands: starts_of_parts,
                ty,
                starts,
                epilogue: epilogue.clone(),
            });
        }
    }
}

impl Operand {
    /// For `count` blocks of `height` from row `first`: where each begins, and its type and view as
    /// input `position`.
    fn blocks(
        &self,
        position: usize,
        cut: Role,
        [first, count, height]: [usize; 3],
    ) -> (View, (Type, View)) {
        let mut axes = self.axes.clone();
        let mut blocks = MemoryLayout::line(count, 0);
        if let Some(axis) = self.roles.iter().position(|&role| role == cut) {
            let spaced = |first, steps| {
                self.axes[axis].spaced(first, &[steps]).expect("the axis has one stride")
            };
            (blocks, axes[axis]) = (spaced(first, (count, height)), spaced(0, (height, 1)));
        }
        let starts = self.view.with_layout(MemoryLayout::join([&self.heads, &blocks]));
        let (starts, part) = starts.with_part(position, MemoryLayout::join(&axes));
        (starts, (Type::new(part.dtype, &axes.map(|axis| axis.elements())), part))
    }
}

/// The search of the operand at position `mask`, for blocks of `height`, if it has its keys side by
/// side.
fn search(operands: &[Operand], mask: usize, height: usize, setting: Setting) -> Option<Search> {
    let forward = |axis: &MemoryLayout| usize::try_from(axis.stride()?).ok();
    let [rows, keys] = &operands[mask].axes;
    let pitch = forward(rows).filter(|_| keys.is_dense())?;
    let stride = |operand: &Operand| match operand.roles.iter().position(|&role| role == Role::Keys)
    {
        Some(axis) => Some(forward(&operand.axes[axis])? * operand.view.dtype.size()),
        None => Some(0),
    };
    Some(Search {
        mask,
        rows: (0..if pitch == 0 { 1 } else { height }).map(|row| row * pitch).collect(),
        keys: keys.elements(),
        unit: unit(keys.elements()),
        strides: if setting.is_exact { None } else { operands.iter().map(stride).collect() },
    })
}

/// The keys or the queries by which one shortcut is longer than the last, if there are `count`.
fn unit(count: usize) -> usize {
    count.div_ceil(SHORTCUTS).next_multiple_of(MOST_LANES)
}

/// Causality depends only on the distance from query to key, so its mask is a view of one line.
fn causal_mask(offset: i32, heads: usize, [queries, keys]: [usize; 2]) -> Operand {
    let ty = Type::new(DType::Bool, &[queries + keys - 1]);
    let line = Array::build(ty.clone(), |line: &mut [u8]| {
        line.iter_mut()
            .zip(1 - queries as i64..)
            .for_each(|(slot, distance)| *slot = (distance <= offset.into()).into());
    });
    Operand {
        view: View::dense(Buffer::Constant(line), &ty),
        heads: MemoryLayout::new(queries as isize - 1, [Axis { length: heads, stride: 0 }]),
        axes: [MemoryLayout::line(queries, -1), MemoryLayout::line(keys, 1)],
        roles: [Role::Queries, Role::Keys],
    }
}

/// For a block of queries, a range of the keys outside which it sees none. For a block of keys, the
/// same of the queries that see it. There are `others` of those, and the range is never empty.
fn seen(offset: i32, cut: Role, block: Range<usize>, others: usize) -> Range<usize> {
    let unit = unit(others);
    let last = others as i64 - 1;
    if cut == Role::Queries {
        let last_key = (block.end as i64 - 1 + i64::from(offset)).clamp(0, last) as usize;
        0..(last_key + 1).next_multiple_of(unit).min(others)
    } else {
        let first_query = (block.start as i64 - i64::from(offset)).clamp(0, last) as usize;
        first_query / unit * unit..others
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_computes_little_more_than_it_sees() {
        assert_eq!(seen(0, Role::Queries, 0..128, 1024), 0..128);
        assert_eq!(seen(1, Role::Queries, 0..128, 1024), 0..192);
        assert_eq!(seen(0, Role::Queries, 896..1024, 1024), 0..1024);
        assert_eq!(seen(0, Role::Keys, 896..1024, 1024), 896..1024);
        assert_eq!(seen(1, Role::Keys, 896..1024, 1024), 832..1024);
    }

    #[test]
    fn a_block_that_sees_nothing_keeps_one_unit() {
        assert_eq!(seen(i32::MIN, Role::Queries, 0..128, 1024), 0..64);
        assert_eq!(seen(i32::MIN, Role::Keys, 0..128, 1024), 960..1024);
    }
}
