//! Strided layouts: the map from a view's row-major positions to offsets in its buffer.
//!
//! A layout is a start and a length and stride for each axis. Transposes, broadcasts, slices,
//! reversals and sliding windows change only these numbers, and move no data.

use gradloom_ir::Op;
use smallvec::SmallVec;
use std::ops::Range;

/// So many elements, a fixed distance apart.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub length: usize,
    pub stride: isize,
}

/// The offset of each row-major position of a view that is not empty.
///
/// It has as few axes as it can, whatever the view's shape, so a reshape leaves it as it is.
#[derive(Clone, Debug)]
pub struct MemoryLayout {
    pub start: isize,
    axes: SmallVec<[Axis; 4]>,
}

impl MemoryLayout {
    pub fn new(start: isize, axes: impl IntoIterator<Item = Axis>) -> MemoryLayout {
        let mut merged = SmallVec::<[Axis; 4]>::new();
        for axis in axes.into_iter().filter(|axis| axis.length != 1) {
            match merged.last_mut() {
                Some(outer) if outer.stride == axis.stride * axis.length as isize => {
                    *outer = Axis { length: outer.length * axis.length, stride: axis.stride };
                }
                _ => merged.push(axis),
            }
        }
        MemoryLayout { start, axes: merged }
    }

    /// A single axis from offset zero.
    pub fn line(length: usize, stride: isize) -> MemoryLayout {
        MemoryLayout::new(0, [Axis { length, stride }])
    }

    /// The layout that steps through `parts` in row-major order.
    pub fn join<'l>(parts: impl IntoIterator<Item = &'l MemoryLayout> + Clone) -> MemoryLayout {
        let start = parts.clone().into_iter().map(|part| part.start).sum();
        MemoryLayout::new(start, parts.into_iter().flat_map(|part| part.axes.iter().copied()))
    }

    /// The inverse of `join`: a part for each axis of `shape` and then one for the start, if
    /// strides can express them.
    pub fn split(&self, shape: &[usize]) -> Option<Vec<MemoryLayout>> {
        let mut rest = self.axes.clone();
        let mut parts = vec![MemoryLayout::new(self.start, [])];
        for mut wanted in shape.iter().rev().copied() {
            let mut taken = Vec::new();
            while wanted > 1 {
                let Axis { length, stride } = rest.pop()?;
                let inner = length.min(wanted);
                if length % inner != 0 || wanted % inner != 0 {
                    return None;
                }
                if length > inner {
                    rest.push(Axis { length: length / inner, stride: stride * inner as isize });
                }
                taken.push(Axis { length: inner, stride });
                wanted /= inner;
            }
            parts.push(MemoryLayout::new(0, taken.into_iter().rev()));
        }
        parts.reverse();
        Some(parts)
    }

    /// The layout after the view `op` from shape `from` to shape `to`, if there is one. A dense
    /// layout always has.
    pub fn viewed(&self, op: &Op, from: &[usize], to: &[usize]) -> Option<MemoryLayout> {
        let mut parts = self.split(from)?;
        match op {
            Op::Transpose(order) => {
                parts =
                    order.iter().chain([&from.len()]).map(|&axis| parts[axis].clone()).collect();
            }
            Op::Broadcast(_) => {
                for axis in (0..from.len()).filter(|&axis| from[axis] != to[axis]) {
                    parts[axis] = MemoryLayout::line(to[axis], 0);
                }
            }
            Op::Slice(spans) => {
                for (axis, span) in
                    spans.iter().enumerate().filter(|&(axis, _)| from[axis] != to[axis])
                {
                    parts[axis] = parts[axis].spaced(span.start, &[(span.length, span.step)])?;
                }
            }
            &Op::Reverse(axis) => {
                let backwards =
                    parts[axis].axes.iter().map(|&axis| Axis { stride: -axis.stride, ..axis });
                parts[axis] = MemoryLayout::new(parts[axis].offset(from[axis] - 1), backwards);
            }
            Op::Unfold(window) => {
                let steps = [(to[window.axis], window.stride), (window.size, window.dilation)];
                parts[window.axis] = parts[window.axis].spaced(0, &steps)?;
            }
            _ => return None,
        }
        Some(MemoryLayout::join(&parts))
    }

    /// From position `first`, an axis for each length and step, unless the layout has several axes
    /// itself.
    pub fn spaced(&self, first: usize, steps: &[(usize, usize)]) -> Option<MemoryLayout> {
        let stride = self.stride()?;
        // The step of a single position may be any number.
        let steps = steps.iter().filter(|&&(length, _)| length > 1);
        let axes = steps.map(|&(length, step)| Axis { length, stride: stride * step as isize });
        Some(MemoryLayout::new(self.offset(first), axes))
    }

    pub fn elements(&self) -> usize {
        self.axes.iter().map(|axis| axis.length).product()
    }

    /// The distance between neighbours, if it is always the same.
    pub fn stride(&self) -> Option<isize> {
        (self.axes.len() <= 1).then(|| self.innermost().stride)
    }

    pub fn is_dense(&self) -> bool {
        self.stride() == Some(1)
    }

    pub fn innermost(&self) -> Axis {
        self.axes.last().copied().unwrap_or(Axis { length: 1, stride: 1 })
    }

    /// The axis before the innermost.
    pub fn middle(&self) -> Axis {
        self.axes.iter().nth_back(1).copied().unwrap_or(Axis { length: 1, stride: 0 })
    }

    /// The positions between neighbours in memory, if neighbouring positions are far apart there.
    pub fn transposed_pitch(&self) -> Option<usize> {
        let grain = self
            .axes
            .iter()
            .rposition(|axis| axis.stride == 1)
            .filter(|_| self.innermost().stride.abs() >= 16)?;
        Some(self.axes[grain + 1..].iter().map(|axis| axis.length).product())
    }

    /// Whether it reads against the grain, and no element twice.
    pub fn is_transposed_copy(&self) -> bool {
        let mut axes = self.axes.clone();
        axes.sort_by_key(|axis| axis.stride.unsigned_abs());
        let reach = |axis: &Axis| axis.stride.unsigned_abs() * axis.length;
        self.transposed_pitch().is_some()
            && axes[0].stride != 0
            && axes.windows(2).all(|pair| reach(&pair[0]) <= pair[1].stride.unsigned_abs())
    }

    /// The least offset.
    pub fn lowest(&self) -> isize {
        self.start
            + self
                .axes
                .iter()
                .map(|axis| axis.stride.min(0) * (axis.length as isize - 1))
                .sum::<isize>()
    }

    pub fn offset(&self, position: usize) -> isize {
        self.start + offset(&self.axes, position)
    }

    /// The offset of the first of `positions`, if they are one evenly spaced run.
    #[inline(always)]
    pub fn offset_of_run(&self, positions: Range<usize>) -> Option<isize> {
        let Some((inner, outer)) = self.axes.split_last() else { return Some(self.start) };
        let (line, within) = match outer {
            [] => (0, positions.start),
            _ => (positions.start / inner.length, positions.start % inner.length),
        };
        let offset = self.start + offset(outer, line) + within as isize * inner.stride;
        (within + positions.len() <= inner.length).then_some(offset)
    }

    /// Calls `visit` for each evenly spaced run of `positions`, with its place among them, its
    /// offset and its stride.
    #[inline(always)]
    pub fn runs(&self, positions: Range<usize>, mut visit: impl FnMut(Range<usize>, isize, isize)) {
        let inner = self.innermost();
        let count = positions.len();
        let middle = self.middle();
        let outer = &self.axes[..self.axes.len().saturating_sub(2)];
        let (line, mut skipped) = match self.axes.len() {
            ..=1 => (0, positions.start),
            _ => (positions.start / inner.length, positions.start % inner.length),
        };
        let (mut plane, mut line) =
            if outer.is_empty() { (0, line) } else { (line / middle.length, line % middle.length) };
        let mut done = 0;
        while done < count {
            let start = self.start + offset(outer, plane);
            while line < middle.length && done < count {
                let end = count.min(done + inner.length - skipped);
                visit(
                    done..end,
                    start + line as isize * middle.stride + skipped as isize * inner.stride,
                    inner.stride,
                );
                (done, skipped, line) = (end, 0, line + 1);
            }
            (plane, line) = (plane + 1, 0);
        }
    }

    /// The offsets of `positions`, at the front of `table`.
    #[inline(always)]
    pub fn offsets<'t>(&self, positions: Range<usize>, table: &'t mut [isize]) -> &'t [isize] {
        let table = &mut table[..positions.len()];
        self.runs(
            positions,
            #[inline(always)]
            |places, offset, stride| {
                let slots = table[places].iter_mut().enumerate();
                slots.for_each(|(at, slot)| *slot = offset + at as isize * stride);
            },
        );
        table
    }
}

/// The least and the greatest of some offsets.
#[inline(always)]
pub fn extremes(offsets: &[isize]) -> (isize, isize) {
    let lowest = offsets.iter().fold(isize::MAX, |lowest, &offset| lowest.min(offset));
    let highest = offsets.iter().fold(isize::MIN, |highest, &offset| highest.max(offset));
    (lowest, highest)
}

#[inline]
fn offset(axes: &[Axis], mut position: usize) -> isize {
    let Some((outermost, inner)) = axes.split_first() else { return 0 };
    let mut offset = 0;
    for axis in inner.iter().rev() {
        offset += (position % axis.length) as isize * axis.stride;
        position /= axis.length;
    }
    offset + position as isize * outermost.stride
}
