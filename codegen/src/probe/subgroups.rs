//! The probe of subgroups. Each thread counts its subgroup, and trades its own number by shuffles.

use super::{Assumption, OUTPUT, Probe, kernel};
use crate::Target;
use crate::shader::Kind;
use crate::work::THREADS;
use std::ops::RangeInclusive;

impl Probe {
    /// The probe of subgroups, on an adapter that reports these sizes. The first word of its output
    /// is the size that it got.
    pub fn of_subgroups(target: &Target, sizes: RangeInclusive<usize>) -> Probe {
        let distances = Vec::from_iter((0..sizes.end().ilog2()).map(|bit| 1 << bit));
        // It measures the size, and so assumes none.
        let target = &Target { least_subgroup: None, ..target.clone() };
        let kernel = kernel("subgroups", THREADS, target, |shader, thread| {
            let output = shader.storage(OUTPUT, Kind::U32);
            let one = shader.define("one", shader.word(1));
            output.store(thread, one.builtin("subgroupAdd", &[]));
            for (row, &distance) in (1..).zip(&distances) {
                let partner = thread.val().builtin("subgroupShuffleXor", &[shader.word(distance)]);
                output.store(thread + row * THREADS, partner);
            }
        });
        Probe {
            kernel,
            input: Vec::new(),
            output_words: (1 + distances.len()) * THREADS,
            assumptions: &[Assumption::SubgroupOrder, Assumption::SubgroupSize],
            judge: Box::new(move |assumption, output| {
                let (counts, partners) = output.split_at(THREADS);
                match assumption {
                    Assumption::SubgroupSize => judge_size(counts, &sizes),
                    _ => judge_order(partners, &distances, counts[0]),
                }
            }),
        }
    }
}

fn judge_size(counts: &[u32], sizes: &RangeInclusive<usize>) -> Result<(), String> {
    let size = counts[0];
    if let Some(other) = counts.iter().find(|&&count| count != size) {
        return Err(format!("one workgroup had subgroups of {size} and of {other} threads"));
    }
    if !size.is_power_of_two() || !sizes.contains(&(size as usize)) {
        return Err(format!("they had {size} threads, and the adapter reports {sizes:?}"));
    }
    Ok(())
}

/// A shuffle from beyond the subgroup may give anything.
fn judge_order(partners: &[u32], distances: &[u32], size: u32) -> Result<(), String> {
    let rows = partners.chunks(THREADS).zip(distances).filter(|(_, distance)| **distance < size);
    for (row, distance) in rows {
        if let Some((thread, got)) = (0..).zip(row).find(|&(own, &got)| got != own ^ distance) {
            let wanted = thread ^ distance;
            return Err(format!("thread {thread} shuffled with thread {got}, not {wanted}"));
        }
    }
    Ok(())
}
