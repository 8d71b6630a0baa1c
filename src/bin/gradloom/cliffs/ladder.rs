//! The cases, and the sizes at which each is run on a device.

use super::probe::{Traced, Work, probe};
use super::table::{Entry, N, TABLE};
use crate::Outcome;
use gradloom::{Device, Numerics, Program};
use std::fmt;

/// The most sizes of a case. The smallest is so small that even a quadratic kernel gets through it.
pub const RUNGS: usize = 3;
/// The least factor in work from one size to the next. Lengths double, so it is mostly 8 or 16.
const STEP: f64 = 6.0;
/// The most time that the largest size takes at the roofline, in seconds.
const LONGEST: f64 = 2e-3;
/// The most bytes of its operands and results: 256 MiB, which no GPU's cache holds, and small ones.
const LARGEST: usize = 264 << 20;
/// The first length of a growing axis. Every entry's windows and slices fit in it.
pub const SHORTEST: usize = 8;

/// What a device can do at best.
#[derive(Clone, Copy)]
pub struct Roofline {
    pub bytes_per_second: f64,
    pub flops_per_second: f64,
    /// The seconds that it takes to submit a trifle and wait for it.
    pub floor: f64,
}

impl Roofline {
    /// The least seconds for `work`, without the floor.
    pub fn seconds(&self, work: Work) -> f64 {
        (work.traffic as f64 / self.bytes_per_second).max(work.flops / self.flops_per_second)
    }
}

impl fmt::Display for Roofline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "roofline: {:.0} GB/s, {:.2} TFLOP/s, and {:.3} ms to submit and wait",
            self.bytes_per_second / 1e9,
            self.flops_per_second / 1e12,
            self.floor * 1e3
        )
    }
}

/// An op or its gradient, on one shape with growing axes. It prints as its name.
#[derive(Clone, Copy)]
pub struct Case {
    entry: &'static Entry,
    shape: &'static [usize],
    is_gradient: bool,
}

/// A case at one length of its growing axes.
pub struct Size {
    pub length: usize,
    pub traced: Traced,
}

/// The same, compiled.
pub struct Rung {
    pub size: Size,
    pub program: Program,
}

impl Rung {
    pub fn new(size: Size, device: &Device, numerics: Numerics) -> Outcome<Rung> {
        Ok(Rung { program: size.traced.graph.compile(device, numerics)?, size })
    }
}

impl Case {
    pub fn all() -> Outcome<Vec<Case>> {
        let mut cases = Vec::new();
        for entry in TABLE {
            for shape in entry.shapes {
                for is_gradient in [false, true] {
                    let case = Case { entry, shape, is_gradient };
                    let smallest = case.at(SHORTEST).map_err(|cause| format!("{case}: {cause}"))?;
                    cases.extend(smallest.map(|_| case));
                }
            }
        }
        Ok(cases)
    }

    pub fn at(&self, length: usize) -> Outcome<Option<Size>> {
        let shape = self.shape.iter().map(|&own| if own == N { length } else { own });
        let traced = probe(self.entry.body, shape.collect(), self.is_gradient)?;
        Ok(traced.map(|traced| Size { length, traced }))
    }

    /// The sizes that suit a device, the smallest first. There are at least two.
    pub fn sizes(&self, roofline: &Roofline) -> Outcome<Vec<Size>> {
        let seconds = |size: &Size| roofline.seconds(size.traced.work);
        let mut doublings = Vec::new();
        while let Some(size) = self.at(SHORTEST << doublings.len())? {
            let fits = seconds(&size) <= LONGEST && size.traced.work.held <= LARGEST;
            if !fits && doublings.len() >= 2 {
                break;
            }
            doublings.push(size);
        }
        let mut sizes: Vec<Size> = Vec::new();
        for size in doublings.into_iter().rev() {
            let is_apart = sizes.last().is_none_or(|last| STEP * seconds(&size) <= seconds(last));
            let is_last_chance = size.length == SHORTEST && sizes.len() == 1;
            if sizes.len() < RUNGS && (is_apart || is_last_chance) {
                sizes.push(size);
            }
        }
        sizes.reverse();
        Ok(sizes)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let length = |&length: &usize| if length == N { "N".into() } else { length.to_string() };
        let shape = Vec::from_iter(self.shape.iter().map(length)).join("x");
        let suffix = if self.is_gradient { " grad" } else { "" };
        write!(f, "{} {shape}{suffix}", self.entry.name)
    }
}
