//! A team's loop along K, and the reduction of its threads' sums.

use super::bundle::{Bundle, MOST_UNROLLED_TURNS, Totals};
use super::dot::{Dot, Strip};
use super::mapping::GemvMapping;
use super::staging::StagedVector;
use crate::evaluate::Evaluator;
use crate::families::places::lanes;
use crate::families::team::Team;
use crate::shader::{Index, Place};
use crate::work::Work;

/// The most products of a thread that are written out, so that all their loads overlap.
const UNROLLED_PRODUCTS: usize = 256;
/// The same for quantised weights if the kernel also computes the vector, as after a norm. There
/// more would take so many registers that too few workgroups share a core.
const CROWDED_PRODUCTS: usize = 128;

/// The work of one team: some columns of each dot of a bundle, over one slice of K.
pub struct TeamSums<'a, 's> {
    pub work: &'a Work<'a>,
    pub bundle: &'a Bundle,
    pub mapping: GemvMapping,
    pub team: &'a Team<'s>,
    pub columns: &'a [Place<'s>],
    pub k_slice: Index<'s>,
    pub staged: Option<&'a StagedVector<'a, 's>>,
}

impl<'s> TeamSums<'_, 's> {
    /// The turns that are written out in one trip of the loop. It divides their number.
    fn unrolled_turns(&self) -> usize {
        let products = self.mapping.strip * self.mapping.team_columns * self.bundle.dots.len();
        let crowds = |dot: &Dot| dot.format().is_some() && dot.has_computed_vector(self.work);
        let is_crowded = self.bundle.dots.iter().any(crowds);
        let budget = if is_crowded { CROWDED_PRODUCTS } else { UNROLLED_PRODUCTS };
        let most = (budget / products).clamp(1, MOST_UNROLLED_TURNS);
        (1..=most).rev().find(|&count| self.mapping.turns().is_multiple_of(count)).unwrap_or(1)
    }

    /// The places along K of this thread's strip in a turn.
    fn strip(&self, turn: Index<'s>) -> Vec<Place<'s>> {
        let GemvMapping { strip, team_size, depth, .. } = self.mapping;
        let turn = self.k_slice * self.mapping.turns() + turn;
        let number = (turn * team_size + self.team.member()).hint("strip");
        if depth.is_multiple_of(strip) {
            lanes(number, strip, depth)
        } else {
            (0..strip).map(|term| (number * strip + term).clamped(depth)).collect()
        }
    }

    /// If the loop has one trip, makes all the kernel's loads at once, ahead of the prologue's
    /// barriers. The thread then waits for memory only once.
    pub fn prefetch(&self, values: &Evaluator<'s>) {
        if self.unrolled_turns() < self.mapping.turns() {
            return;
        }
        let shader = values.shader;
        let values = values.for_prefetch();
        shader.comment("Issue all loads first, so that they wait for memory together.");
        for turn in 0..self.unrolled_turns() {
            let terms = &self.strip(shader.index(turn));
            for dot in &self.bundle.dots {
                // A staged vector is not there yet.
                let elements = match self.staged {
                    Some(_) => vec![shader.float(1.0); terms.len()],
                    None => dot.elements(&values, terms),
                };
                shader.keep_loads(dot.sums(&values, self.columns, &Strip { terms, elements }));
            }
        }
        // With split-K, the epilogue is in the second kernel.
        if self.mapping.k_slices == 1 {
            for &output in &self.bundle.outputs {
                shader
                    .keep_loads(self.columns.iter().map(|column| values.value(output, column.at)));
            }
        }
    }

    /// The sums of the whole team. Every member gets them.
    pub fn totals(&self, values: &Evaluator<'s>) -> Totals<'s> {
        let shader = values.shader;
        let dots = &self.bundle.dots;
        let unrolled = self.unrolled_turns();
        let zeros = vec![shader.float(0.0); self.columns.len()];
        shader.comment("Sum this thread's strips along K.");
        let sums = Vec::from_iter(dots.iter().map(|_| shader.vars("sum", &zeros)));
        shader.repeat("round", self.mapping.turns() / unrolled, |round| {
            for turn in 0..unrolled {
                let terms = &self.strip(round * unrolled + turn);
                let staged = self.staged.map(|staged| staged.elements(terms));
                for (dot, sums) in dots.iter().zip(&sums) {
                    let elements = staged.clone().unwrap_or_else(|| dot.elements(values, terms));
                    let of_strip = dot.sums(values, self.columns, &Strip { terms, elements });
                    sums.update(|column, sum| sum + of_strip[column]);
                }
            }
        });
        shader.comment("Add up the team's sums.");
        sums.iter()
            .map(|sums| self.team.combine_lanes("total", &sums.get(), |a, b| a + b))
            .collect()
    }
}
