//! The probe of integer arithmetic and of long loops, in one thread.

use super::{Assumption, INPUT, OUTPUT, Probe, kernel};
use crate::Target;
use crate::shader::{I32, Kind, LONG, U32};

/// Four times the 65,535 at which Mesa 22 ends a loop. A GPU takes about a millisecond over them.
const TRIPS: u32 = 1 << 18;
/// Each trip is a step of a random number generator, which a driver cannot take all at once.
const MULTIPLIER: u32 = 1_664_525;
const INCREMENT: u32 = 1_013_904_223;

/// The left operand is negative, as that is where drivers differ.
const A: i32 = -1_234_567_891;
const B: i32 = 7;
const LONG_A: u64 = 0x9e37_79b9_7f4a_7c15;
/// Functions of the library, and what they give for the two.
const FUNCTIONS: [(&str, i32); 3] =
    [("signed_divide", A / B), ("signed_remainder", A % B), ("signed_shift_right", A >> B)];
/// With a product of longs and the two packed dots. The state of the loop follows them.
const RESULTS: usize = FUNCTIONS.len() + 3;

impl Probe {
    /// The probe of integers and loops.
    pub fn of_integers(target: &Target) -> Probe {
        let input = vec![A as u32, B as u32, LONG_A as u32, (LONG_A >> 32) as u32, TRIPS];
        let kernel = kernel("integers and a long loop", 1, target, |shader, _| {
            let [input, output] = [INPUT, OUTPUT].map(|slot| shader.storage(slot, Kind::U32));
            let [a, b, low, high, trips] = [0, 1, 2, 3, 4].map(|at| input.load(shader.index(at)));
            let [a, b] = [a, b].map(|word| word.bitcast(Kind::I32));
            let long = shader.construct(LONG, &[low, high]);
            let results = FUNCTIONS.map(|(name, _)| a.library(name, &[b]).bitcast(Kind::U32));
            let square = long.library("long_multiply", &[long]).lane(1);
            let signed = shader.intrinsic("dot4I8Packed", I32, &[low, high]).bitcast(Kind::U32);
            let unsigned = shader.intrinsic("dot4U8Packed", U32, &[low, high]);
            for (at, result) in results.into_iter().chain([square, signed, unsigned]).enumerate() {
                output.store(shader.index(at), result);
            }

            let state = shader.var("state", low);
            shader.repeat_until("trip", trips.assume_below(TRIPS as usize + 1), |_| {
                state.update(|state| state * shader.word(MULTIPLIER) + shader.word(INCREMENT));
            });
            output.store(shader.index(RESULTS), state.get());
        });
        Probe {
            kernel,
            input,
            output_words: RESULTS + 1,
            assumptions: &[Assumption::Integers, Assumption::LongLoops],
            judge: Box::new(|assumption, output| match assumption {
                Assumption::LongLoops => judge_loop(output[RESULTS]),
                _ => judge_functions(output),
            }),
        }
    }
}

fn judge_functions(output: &[u32]) -> Result<(), String> {
    let square = ("long_multiply", (LONG_A.wrapping_mul(LONG_A) >> 32) as i32);
    let bytes = LONG_A.to_le_bytes();
    let dot = |widen: fn(u8) -> i32| (0..4).map(|at| widen(bytes[at]) * widen(bytes[at + 4])).sum();
    let signed = ("dot4I8Packed", dot(|byte| (byte as i8).into()));
    let unsigned = ("dot4U8Packed", dot(i32::from));
    let mut results = FUNCTIONS.into_iter().chain([square, signed, unsigned]).zip(output);
    match results.find(|&((_, wanted), &got)| got as i32 != wanted) {
        Some(((name, wanted), &got)) => Err(format!("{name} gave {}, not {wanted}", got as i32)),
        None => Ok(()),
    }
}

/// The generator's period is 2^32, so its last `state` tells how many trips there were.
fn judge_loop(state: u32) -> Result<(), String> {
    let step = |state: &u32| Some(state.wrapping_mul(MULTIPLIER).wrapping_add(INCREMENT));
    let states = std::iter::successors(Some(LONG_A as u32), step);
    match states.take(TRIPS as usize + 1).position(|own| own == state) {
        Some(trips) if trips == TRIPS as usize => Ok(()),
        Some(trips) => Err(format!("a loop of {TRIPS} trips ended after {trips}")),
        None => Err(format!("a loop of {TRIPS} trips gave a wrong result")),
    }
}
