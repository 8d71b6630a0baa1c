//! Each float function under Exact against the interpreter's arithmetic, bit for bit.

use super::words::{self, Words};
use crate::suite::Outcome;
use crate::sync::lock;
use crate::{DType, Device, Numerics, Program, Tensor, trace};
use gradloom_ir::interpreter::Number;
use gradloom_ir::{Array, Binary, Type, Unary};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, panic, thread};

/// The binary ops that round.
const BINARY: [Binary; 6] =
    [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Rem, Binary::Pow];

const INPUTS: [&str; 2] = ["a", "b"];

/// How many wrong results are shown for a function.
const EXAMPLES: usize = 5;

/// How many operands each function meets, besides a batch of hard ones.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    /// All 2^32 operands, or 2^30 random pairs and 2^27 hard ones.
    Exhaustive,
    /// A seeded sample, which suits a software driver.
    Sample,
}

impl Coverage {
    /// The elements of a run. Eight megabytes outweigh the cost of a submit and a wait.
    fn batch_length(self) -> usize {
        match self {
            Coverage::Exhaustive => 1 << 21,
            Coverage::Sample => 1 << 16,
        }
    }

    fn batches(self, functions: &[Function]) -> Vec<Batch> {
        let count = |elements: u64| match self {
            Coverage::Exhaustive => elements / self.batch_length() as u64,
            Coverage::Sample => 1,
        };
        let mut batches = Vec::new();
        if functions.iter().any(|function| matches!(function, Function::Unary(_))) {
            batches.push(Batch::Boundaries);
            batches.extend((0..count(1 << 32)).map(match self {
                Coverage::Exhaustive => Batch::Consecutive,
                Coverage::Sample => Batch::Scattered,
            }));
        }
        for function in functions {
            if let Function::Binary(op) = *function {
                batches.push(Batch::Specials(op));
                batches.extend((0..count(1 << 27)).map(|seed| Batch::HardPairs(op, seed)));
                batches.extend((0..count(1 << 30)).map(|seed| Batch::RandomPairs(op, seed)));
            }
        }
        batches
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Function {
    Unary(Unary),
    Binary(Binary),
}

impl Function {
    /// Those with these names, or all if there are none.
    fn named(names: &[String]) -> Outcome<Vec<Function>> {
        let unary = Unary::ALL.iter().filter(|&&op| op != Unary::Not).copied().map(Function::Unary);
        let mut all = Vec::from_iter(unary.chain(BINARY.map(Function::Binary)));
        let known = Vec::from_iter(all.iter().map(|function| function.name()));
        if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
            return Err(format!("there is no function {name:?}, only {}", known.join(", ")).into());
        }
        all.retain(|function| names.is_empty() || names.iter().any(|name| name == function.name()));
        Ok(all)
    }

    fn name(self) -> &'static str {
        match self {
            Function::Unary(op) => op.name(),
            Function::Binary(op) => op.name(),
        }
    }

    fn compile(self, device: &Device, length: usize) -> Outcome<Program> {
        let graph = trace(|t| {
            let input = |at: usize| t.input(INPUTS[at], DType::F32, [length]);
            let result = match self {
                Function::Unary(op) => input(0).unary(op),
                Function::Binary(op) => input(0).binary(op, input(1)),
            };
            t.output("y", result);
        })?;
        Ok(graph.compile(device, Numerics::Exact)?)
    }

    /// The interpreter's results.
    fn expected(self, operands: &[Array]) -> Array {
        let ty = operands[0].ty().clone();
        let values = |at: usize| operands[at].view::<f32>().iter();
        match self {
            Function::Unary(op) => f32::write(ty, values(0).map(|a| a.unary(op))),
            Function::Binary(op) => {
                f32::write(ty, values(0).zip(values(1)).map(|(a, &b)| a.binary(op, b, DType::F32)))
            }
        }
    }
}

/// The operands of one run, by kind and number. Unary functions share theirs, and their upload.
#[derive(Clone, Copy)]
enum Batch {
    Boundaries,
    Consecutive(u64),
    Scattered(u64),
    Specials(Binary),
    HardPairs(Binary, u64),
    RandomPairs(Binary, u64),
}

impl Batch {
    fn is_for(self, function: Function) -> bool {
        match self {
            Batch::Specials(op) | Batch::HardPairs(op, _) | Batch::RandomPairs(op, _) => {
                function == Function::Binary(op)
            }
            _ => matches!(function, Function::Unary(_)),
        }
    }

    /// Whether its length is odd, so that kernels call the functions' scalar forms.
    fn is_ragged(self) -> bool {
        matches!(self, Batch::Boundaries | Batch::Specials(_))
    }

    fn operands(self, whole_length: usize) -> Vec<Array> {
        let length = whole_length - usize::from(self.is_ragged());
        match self {
            Batch::Boundaries => {
                let mut rest = Words::new(0);
                let mut boundaries = words::boundaries();
                arrays(length, |_| [boundaries.next().unwrap_or_else(|| rest.hard())])
            }
            Batch::Consecutive(number) => {
                arrays(length, |at| [(number * length as u64 + at as u64) as u32])
            }
            Batch::Scattered(seed) => {
                let mut source = Words::new(seed);
                arrays(length, |at| [if at % 2 == 0 { source.any() } else { source.moderate() }])
            }
            Batch::Specials(op) => {
                let mut rest = Words::new(u64::MAX);
                let mut specials = words::special_pairs();
                arrays(length, |_| specials.next().unwrap_or_else(|| rest.hard_pair(op)))
            }
            Batch::HardPairs(op, seed) => {
                let mut source = Words::new(2 * seed);
                arrays(length, |_| source.hard_pair(op))
            }
            // Kinds are not mixed within a vector, which then takes the quick path whole.
            Batch::RandomPairs(op, seed) => {
                let mut source = Words::new(2 * seed + 1);
                arrays(length, |at| match at < length / 2 {
                    true => [source.any(), source.any()],
                    false => source.moderate_pair(op),
                })
            }
        }
    }
}

/// Arrays of f32, from the words at each position.
fn arrays<const N: usize>(length: usize, row: impl FnMut(usize) -> [u32; N]) -> Vec<Array> {
    let rows = Vec::from_iter((0..length).map(row));
    let column = |at: usize| {
        Array::build(Type::new(DType::F32, &[length]), |slots: &mut [u32]| {
            slots.iter_mut().zip(&rows).for_each(|(slot, row)| *slot = row[at]);
        })
    };
    (0..N).map(column).collect()
}

/// What the check of one function found.
pub struct Tally {
    pub name: &'static str,
    /// The link that computed it.
    pub link: String,
    pub checked: u64,
    pub wrong: u64,
    /// The wrong results with the least operands.
    examples: Vec<Mistake>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Mistake {
    operands: Vec<u32>,
    got: u32,
    expected: u32,
}

impl Tally {
    fn count(tally: &Mutex<Tally>, operands: &[Array], got: &[u32], expected: &[u32]) {
        let is_wrong = |&at: &usize| got[at] != expected[at];
        let wrong = (0..got.len()).filter(is_wrong).count();
        let mistakes = (0..got.len()).filter(is_wrong).take(wrong.min(EXAMPLES)).map(|at| {
            let operands = operands.iter().map(|array| array.view()[at]).collect();
            Mistake { operands, got: got[at], expected: expected[at] }
        });
        let mut tally = lock(tally);
        tally.checked += got.len() as u64;
        tally.wrong += wrong as u64;
        tally.examples.extend(mistakes);
        tally.examples.sort();
        tally.examples.truncate(EXAMPLES);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tally { name, link, checked, wrong, examples } = self;
        let verdict = if *wrong == 0 { "ok" } else { "FAILED" };
        write!(f, "{verdict:8}{name:8}{checked:>11} checked {wrong:>10} wrong   {link}")?;
        let show = |&word: &u32| format!("{word:#010x} ({:e})", f32::from_bits(word));
        for Mistake { operands, got, expected } in examples {
            let operands = Vec::from_iter(operands.iter().map(show)).join(", ");
            write!(f, "\n        {operands} gives {}, not {}", show(got), show(expected))?;
        }
        Ok(())
    }
}

/// Checks the functions with these names, or all of them. `progress` is told the batches done, and
/// how many there are.
pub fn check_functions(
    device: &Device,
    names: &[String],
    coverage: Coverage,
    threads: usize,
    progress: impl Fn(usize, usize) + Sync,
) -> Outcome<Vec<Tally>> {
    let functions = Function::named(names)?;
    let length = coverage.batch_length();
    let programs = in_parallel(threads, &functions, |function| {
        Ok([function.compile(device, length)?, function.compile(device, length - 1)?])
    })?;
    let tallies = Vec::from_iter(functions.iter().zip(&programs).map(|(function, [whole, _])| {
        let link = super::links(whole);
        Mutex::new(Tally { name: function.name(), link, checked: 0, wrong: 0, examples: vec![] })
    }));

    let batches = coverage.batches(&functions);
    let done = AtomicUsize::new(0);
    in_parallel(threads, &batches, |batch| {
        let operands = batch.operands(length);
        let upload = |array: &Array| device.upload(&Tensor::host(array.clone()));
        let inputs: Vec<Tensor> = operands.iter().map(upload).collect::<Result<_, _>>()?;
        for (at, function) in functions.iter().enumerate().filter(|(_, f)| batch.is_for(**f)) {
            let program = &programs[at][usize::from(batch.is_ragged())];
            // A GPU works while the host does.
            let outputs = program.run(INPUTS.into_iter().zip(&inputs))?;
            let expected = function.expected(&operands);
            let got = outputs.get("y")?.array()?;
            Tally::count(&tallies[at], &operands, got.view(), expected.view());
        }
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, batches.len());
        Ok(())
    })?;
    Ok(tallies.into_iter().map(|tally| tally.into_inner().expect("no thread panicked")).collect())
}

/// The results of `work`, in order. An error stops the rest. The threads wait for the device, so
/// they are not those of a pool that the device may need.
fn in_parallel<T: Sync, R: Send>(
    threads: usize,
    items: &[T],
    work: impl Fn(&T) -> Outcome<R> + Sync,
) -> Outcome<Vec<R>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut results = Vec::new();
        loop {
            let at = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(at) else { return results };
            let result = work(item).inspect_err(|_| next.store(items.len(), Ordering::Relaxed));
            results.push((at, result));
        }
    };
    let mut results = thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(worker)));
        let joined = workers.into_iter().map(|worker| worker.join());
        Vec::from_iter(joined.flat_map(|own| own.unwrap_or_else(|why| panic::resume_unwind(why))))
    });
    results.sort_by_key(|&(at, _)| at);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tally_counts_every_wrong_bit_and_shows_the_first_few() {
        let operands = Batch::Consecutive(0).operands(8);
        let tally =
            Tally { name: "neg", link: "gpu".into(), checked: 0, wrong: 0, examples: vec![] };
        let tally = Mutex::new(tally);
        let expected = Function::Unary(Unary::Neg).expected(&operands);
        Tally::count(&tally, &operands, operands[0].view(), expected.view());
        let text = lock(&tally).to_string();
        let lines = Vec::from_iter(text.lines().map(str::trim));
        assert_eq!(lines[0], "FAILED  neg               8 checked          8 wrong   gpu");
        assert_eq!(lines[1], "0x00000000 (0e0) gives 0x00000000 (0e0), not 0x80000000 (-0e0)");
        assert_eq!(lines.len(), 1 + EXAMPLES);
    }

    #[test]
    fn the_exhaustive_batches_run_from_the_first_word_to_the_last() {
        let batches = Coverage::Exhaustive.batches(&[Function::Unary(Unary::Exp)]);
        let length = Coverage::Exhaustive.batch_length();
        let words = |at: usize| batches[at].operands(length)[0].view::<u32>().to_vec();
        assert!(words(1).into_iter().chain(words(2)).eq(0..2 * length as u32));
        assert_eq!(words(batches.len() - 1).last(), Some(&u32::MAX));
    }
}
