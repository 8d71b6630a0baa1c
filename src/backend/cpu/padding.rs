//! A padded tensor that need not exist whole: any part of it is made from the unpadded one on
//! demand.

use super::Simd;
use super::element::with_type;
use super::memory::{Memory, View};
use super::stage::{Crew, Stage, TASK};
use super::strided;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use gradloom_ir::{Array, Edge, Scalar};

/// A dense tensor with a value around it. Offsets are row-major positions in the padded whole.
#[derive(Debug)]
pub struct Padded {
    source: View,
    value: Array,
    /// The axes before the last two. There is at least one.
    outer: Vec<PaddedAxis>,
    rows: PaddedAxis,
    columns: PaddedAxis,
}

#[derive(Clone, Copy, Debug)]
struct PaddedAxis {
    before: usize,
    /// The source's length.
    length: usize,
    /// The length with the padding.
    total: usize,
}

impl PaddedAxis {
    const UNIT: PaddedAxis = PaddedAxis { before: 0, length: 1, total: 1 };

    /// The source's position at a padded one, unless that is padding.
    #[inline(always)]
    fn inside(self, position: usize) -> Option<usize> {
        position.checked_sub(self.before).filter(|&inside| inside < self.length)
    }
}

impl Padded {
    /// The dense `source`, of `shape`, within `edges` that put nothing between its elements.
    pub fn new(source: View, shape: &[usize], edges: &[Edge], value: Scalar) -> Padded {
        let mut axes = vec![PaddedAxis::UNIT];
        for (&length, edge) in shape.iter().zip(edges) {
            let total = edge.before + length + edge.after;
            match axes.last_mut() {
                // An axis without padding only makes the runs of the one before it longer.
                Some(outer) if total == length => {
                    outer.before *= length;
                    outer.length *= length;
                    outer.total *= length;
                }
                _ => axes.push(PaddedAxis { before: edge.before, length, total }),
            }
        }
        while axes.len() < 3 {
            axes.insert(0, PaddedAxis::UNIT);
        }
        let last = axes.split_off(axes.len() - 2);
        let value = Array::fill(value, &[]);
        Padded { source, value, outer: axes, rows: last[0], columns: last[1] }
    }

    /// What reads it during a stage, as elements of `T`.
    #[inline(always)]
    pub fn reader<'m, T: Pod>(&'m self, memory: &'m Memory<'_>) -> Reader<'m, T> {
        let source = memory.slice(&self.source, 0..self.source.layout.elements());
        Reader { padded: self, source: cast_slice(source), value: self.value.view()[0] }
    }

    /// The source's plane at a padded one, unless that is padding or past the end.
    #[inline(always)]
    fn plane(&self, mut plane: usize) -> Option<usize> {
        let mut inside = 0;
        let mut planes = 1;
        for axis in self.outer[1..].iter().rev() {
            inside += axis.inside(plane % axis.total)? * planes;
            planes *= axis.length;
            plane /= axis.total;
        }
        Some(inside + self.outer[0].inside(plane)? * planes)
    }
}

pub struct Reader<'r, T> {
    padded: &'r Padded,
    source: &'r [T],
    value: T,
}

impl<T: Pod> Reader<'_, T> {
    /// Fills `to` with the elements from offset `start` on. Past the end there is only padding. It
    /// gives the rest of the source, after what it has read.
    #[inline(always)]
    pub fn copy(&self, to: &mut [T], start: usize) -> &[T] {
        let Padded { rows, columns, .. } = *self.padded;
        let mut rest = &self.source[..0];
        let end = start + to.len();
        strided::fill(to, self.value);
        let first_line = start / columns.total;
        let mut plane = first_line / rows.total;
        let mut first_row = first_line % rows.total;
        while plane * rows.total * columns.total < end {
            if let Some(inside) = self.padded.plane(plane) {
                for row in first_row.max(rows.before)..rows.before + rows.length {
                    let line = (plane * rows.total + row) * columns.total + columns.before;
                    if line >= end {
                        return rest;
                    }
                    let from = line.max(start);
                    let until = (line + columns.length).clamp(from, end);
                    let source = (inside * rows.length + row - rows.before) * columns.length;
                    if from < until {
                        let source = &self.source[source + from - line..];
                        strided::copy(&mut to[from - start..until - start], source);
                        rest = &source[until - from..];
                    }
                }
            }
            plane += 1;
            first_row = 0;
        }
        rest
    }

    /// Sets `to[i]` to the element at `offset + i * stride`.
    #[inline(always)]
    pub fn gather(&self, to: &mut [T], offset: isize, stride: isize) {
        if stride == 1 {
            self.copy(to, offset as usize);
            return;
        }
        for (at, slot) in to.iter_mut().enumerate() {
            *slot = self.element((offset + at as isize * stride) as usize).unwrap_or(self.value);
        }
    }

    #[inline(always)]
    fn element(&self, offset: usize) -> Option<T> {
        let Padded { rows, columns, .. } = *self.padded;
        let line = offset / columns.total;
        let column = columns.inside(offset % columns.total)?;
        let row = rows.inside(line % rows.total)?;
        let plane = self.padded.plane(line / rows.total)?;
        Some(self.source[(plane * rows.length + row) * columns.length + column])
    }
}

/// The stage that writes a padded tensor out.
pub struct Pad {
    pub padded: Padded,
    pub result: View,
    pub simd: Simd,
}

impl Stage for Pad {
    fn scratch_bytes(&self) -> usize {
        0
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        // Each element is written twice, so a task must stay in the L1 cache.
        crew.share_pieces(self.result.layout.elements(), TASK / 4, &|positions, _| {
            // SAFETY: each task has positions of its own.
            let result = unsafe { memory.slice_mut(&self.result, positions.clone()) };
            with_type!(T = bits self.result.dtype, self.simd.run(
                            #[inline(always)]
                            || {
             self.padded.reader::<T>(memory).copy(cast_slice_mut(result), positions.start);
            },
                        ));
        });
    }
}
