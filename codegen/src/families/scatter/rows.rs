//! A scatter as one of whole rows.
//!
//! Each element of the indices is an *entry*, which sends a row of the updates to a *destination*.
//! A row lies along the axes in which the indices have length one. Those at the end make up its
//! *columns*, which are neighbours in memory, and the others its *planes*.

use super::Scatter;
use crate::evaluate::{Evaluator, join, split};
use crate::families::places::width;
use crate::shader::{Index, Length, Place, Strided, Val};

pub struct Rows<'a> {
    scatter: Scatter<'a>,
    pub entries: usize,
    pub destinations: usize,
    pub planes: usize,
    pub columns: usize,
    in_updates: Offsets,
    in_result: Offsets,
}

/// Where the rows of a tensor start in each plane.
struct Offsets {
    rows: Strided,
    planes: Strided,
}

/// What one thread has of every row: a column of one plane, or a quad of them.
pub struct Share<'s> {
    pub plane: Index<'s>,
    pub columns: Vec<Index<'s>>,
}

impl<'a> Rows<'a> {
    pub fn of(scatter: Scatter<'a>) -> Rows<'a> {
        let Scatter { axis, ty, indices_ty, updates_ty, .. } = scatter;
        let is_indexed = |&other: &usize| other == axis || indices_ty.shape[other] > 1;
        let first_column = (0..ty.rank()).rfind(is_indexed).unwrap_or(axis) + 1;
        let offsets = |shape: &[usize]| Offsets {
            rows: Strided::of(shape, (0..first_column).filter(is_indexed)),
            planes: Strided::of(shape, (0..first_column).filter(|other| !is_indexed(other))),
        };
        let in_result = offsets(&ty.shape);
        Rows {
            scatter,
            entries: indices_ty.elements(),
            destinations: in_result.rows.length(),
            planes: in_result.planes.length(),
            columns: ty.shape[first_column..].iter().product(),
            in_updates: offsets(&updates_ty.shape),
            in_result,
        }
    }

    /// The threads that share `tasks` tasks, each of which is about whole rows.
    pub fn threads(&self, tasks: usize) -> usize {
        self.planes * tasks * self.columns / width(self.columns)
    }

    /// The task of one of those threads, and its share of the rows.
    pub fn share<'s>(&self, tasks: impl Into<Length>, thread: Index<'s>) -> (Index<'s>, Share<'s>) {
        let tasks = tasks.into();
        let lanes = width(self.columns);
        let across = self.columns / lanes;
        let columns = (0..lanes).map(|lane| thread % across * lanes + lane).collect();
        (thread / across % tasks, Share { plane: thread / across / tasks, columns })
    }

    /// An entry's destination. It is not inside if the index is out of range.
    pub fn destination<'s>(&self, values: &Evaluator<'s>, entry: Index<'s>) -> Place<'s> {
        let Scatter { axis, indices, ty, indices_ty, .. } = self.scatter;
        let length = ty.shape[axis];
        let [outer, _, inner] = split(entry, indices_ty, axis);
        let along = values.index(indices, indices_ty, entry, length);
        let at = join([outer, along.at, inner], &indices_ty.with_length(axis, length), axis);
        Place { at, ..along }
    }

    /// An entry's destination as a key to sort by. One that is dropped has the key after the last.
    pub fn key<'s>(&self, values: &Evaluator<'s>, entry: Index<'s>) -> Val<'s> {
        let Place { at, inside } = self.destination(values, entry);
        inside.select(at.val(), values.shader.index(self.destinations).val())
    }

    /// How many low bits of such a key can be set.
    pub fn key_bits(&self) -> usize {
        self.destinations.ilog2() as usize + 1
    }

    /// A thread's share of an entry's updates, widened.
    pub fn updates<'s>(
        &self,
        values: &Evaluator<'s>,
        entry: Index<'s>,
        share: &Share<'s>,
    ) -> Vec<Val<'s>> {
        let positions = self.in_updates.positions(entry, share);
        positions.into_iter().map(|at| values.widened(self.scatter.updates, at)).collect()
    }

    /// A thread's share of what a destination holds before the scatter, widened.
    pub fn old_values<'s>(
        &self,
        values: &Evaluator<'s>,
        destination: Index<'s>,
        share: &Share<'s>,
    ) -> Vec<Val<'s>> {
        let positions = self.in_result.positions(destination, share);
        positions.into_iter().map(|at| values.widened(self.scatter.x, at)).collect()
    }

    /// Stores a thread's share of a destination.
    pub fn store<'s>(
        &self,
        values: &Evaluator<'s>,
        destination: Index<'s>,
        share: &Share<'s>,
        results: &[Val<'s>],
    ) {
        let places = self.in_result.positions(destination, share).into_iter().map(Place::at);
        values.finish(self.scatter.anchor, &Vec::from_iter(places), results);
    }
}

impl Offsets {
    fn positions<'s>(&self, row: Index<'s>, share: &Share<'s>) -> Vec<Index<'s>> {
        let start = self.rows.offset(row) + self.planes.offset(share.plane);
        share.columns.iter().map(|&column| start + column).collect()
    }
}
