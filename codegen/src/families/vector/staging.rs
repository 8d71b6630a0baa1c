//! A computed vector in workgroup memory.
//!
//! In the N-major mapping, every team of a workgroup needs every term. If the vector is computed,
//! as after a norm, each would load its operands and compute it again. So the workgroup does that
//! once.

use super::bundle::Bundle;
use super::dot::Dot;
use super::mapping::GemvMapping;
use crate::evaluate::Evaluator;
use crate::shader::{Index, Memory, Place, QUAD_BYTES, Shader, VEC4, Val, quad_of};
use crate::work::Work;

/// The quads that span the 32 banks. One quad of padding follows so many, so that the strips which
/// a warp reads together start in different banks.
const BANK_QUADS: usize = 8;
/// The most workgroup memory that a bundle's reductions take for each thread: a quad of sums, a
/// number of the prologue, and a sixteenth of both for the second round.
const EXCHANGED_BYTES: usize = 22;

pub struct StagedVector<'a, 's> {
    /// Any of the dots, which all have this vector.
    dot: &'a Dot,
    quads: usize,
    memory: Memory<'s>,
}

impl<'a, 's> StagedVector<'a, 's> {
    /// Declares the memory, if staging is possible and gains something.
    pub fn new(
        work: &Work<'_>,
        shader: &'s Shader,
        bundles: &'a [Bundle],
        mappings: &[GemvMapping],
    ) -> Option<StagedVector<'a, 's>> {
        let dot = &bundles[0].dots[0];
        let mut dots = bundles.iter().flat_map(|bundle| &bundle.dots);
        let reads_all_in_quads = |mapping: &GemvMapping| {
            !mapping.is_k_major
                && mapping.k_slices == 1
                && mapping.strip.is_multiple_of(4)
                && mapping.depth.is_multiple_of(mapping.strip)
        };
        let quads = bundles[0].depth / 4;
        let padded = quads + quads / BANK_QUADS;
        let all_bytes = work.job.target.workgroup_bytes;
        let exchanged = bundles.len() * mappings[0].threads * EXCHANGED_BYTES;
        // With more than half, too few workgroups would share a core.
        let fits = padded * QUAD_BYTES <= all_bytes.saturating_sub(exchanged).min(all_bytes / 2);
        let suits = fits
            && dot.has_computed_vector(work)
            && dots.all(|other| other.has_vector_of(dot))
            && mappings.iter().all(reads_all_in_quads);
        suits.then(|| StagedVector { dot, quads, memory: shader.shared("vector", VEC4, padded) })
    }

    /// Computes the vector. The whole workgroup must take part.
    pub fn fill(&self, values: &Evaluator<'s>, thread: Index<'s>) {
        let shader = values.shader;
        shader.comment("Compute the vector once for all teams.");
        for first in (0..self.quads).step_by(thread.bound()) {
            let place = (thread + first).clamped(self.quads);
            let quad = quad_of(|lane| self.dot.element(values, place.at * 4 + lane));
            shader.when(place.inside, || self.memory.store(padded(place.at), quad));
        }
        shader.barrier();
    }

    /// Its elements at `terms`, which are one strip.
    pub fn elements(&self, terms: &[Place<'s>]) -> Vec<Val<'s>> {
        let quad = |terms: &[Place<'s>]| self.memory.read("terms", padded(terms[0].at / 4)).lanes();
        terms.chunks(4).flat_map(quad).collect()
    }
}

fn padded(quad: Index<'_>) -> Index<'_> {
    quad + quad / BANK_QUADS
}
