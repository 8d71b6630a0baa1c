//! A [strip](gradloom_ir::Graph::as_strip) of a loop whose steps need no exchange between threads.
//!
//! ```text
//! load this thread's share of the state into registers
//! for each step:
//!     evaluate its share of each row, and store that
//!     evaluate its share of the next state
//! store the state
//! ```
//!
//! The threads run along some axes of the state, the *lanes*. A thread has all of the other axes,
//! which must be short: one body's position and speed, say. Each thread has a copy of a small value
//! without lanes, such as the step's number.
//!
//! Nothing here knows which ops keep to their lane. The body is evaluated on symbolic positions,
//! and the lanes serve if it reads the state only at the thread's own.

use crate::evaluate::Evaluator;
use crate::kernel::require;
use crate::shader::{Index, Place, Shader, Val, Var};
use crate::work::Work;
use crate::{Job, Lowered, Refusal, Slot};
use gradloom_ir::{Formula, Id, Op, Scan, Type};
use std::cell::Cell;
use std::rc::Rc;

/// The most elements of one tensor that a thread has, each in a register.
const LARGEST_SHARE: usize = 16;
/// The most nodes of a body, which bounds the evaluator's recursion.
const MOST_NODES: usize = 512;
/// The most values in one thread's step. A longer shader takes a driver seconds to compile.
const MOST_VALUES: usize = 4096;

const UNSUITED: &str = "its steps need an exchange between threads, or are too long for one";

pub fn lower(job: Job<'_>, is_printed: bool, is_exact: bool) -> Result<Lowered, Refusal> {
    let strip = job.region.as_strip();
    let (scan, body) = strip.ok_or(Refusal::Unsupported("the region is no strip".into()))?;
    require!(body.nodes.len() <= MOST_NODES, "it takes a body of up to {MOST_NODES} nodes");
    require!(
        body.nodes.iter().all(|node| {
            Formula::of(body, node) == Formula::Map && !matches!(node.op, Op::Fold(..))
        }),
        "it takes a body of maps and views"
    );
    require!(
        job.region.nodes.iter().all(|node| node.ty.bytes() <= job.target.binding_bytes),
        "the rows of a strip are larger than one binding"
    );
    // The body's inputs and outputs are in the positions of the region's.
    let mut work = Work::new(Job { region: body, ..job }, |_| false)?;
    work.is_printed = is_printed;
    work.is_exact = is_exact;
    let strip = lane_counts(&work)
        .into_iter()
        .filter_map(|lanes| Strip::new(&work, scan, lanes))
        .find(Strip::keeps_to_its_lanes)
        .ok_or(Refusal::Unsupported(UNSUITED.into()))?;
    let summary = format!("{} steps in each of {} lanes", scan.length, strip.lanes);
    let mut is_sound = false;
    work.kernel_for_each("strip", summary, strip.lanes, |values, lane| {
        is_sound = strip.take_steps(values, lane);
    })?;
    require!(is_sound, "{UNSUITED}");
    Ok(work.finish())
}

/// Each way to share out the largest result, with the most threads first.
fn lane_counts(work: &Work<'_>) -> Vec<usize> {
    let types = work.graph.outputs.iter().map(|output| &work.graph[output.value].ty);
    let largest = types.max_by_key(|ty| ty.elements());
    let mut counts = Vec::from_iter(largest.into_iter().flat_map(Share::all).map(|own| own.lanes));
    counts.sort_unstable_by(|a, b| b.cmp(a));
    counts.dedup();
    counts
}

/// A tensor as `[outer, lanes, inner]`. With one lane, every thread has all of it.
#[derive(Clone, Copy)]
struct Share {
    outer: usize,
    lanes: usize,
    inner: usize,
}

impl Share {
    /// Each run of axes that leaves a thread few enough elements.
    fn all(ty: &Type) -> impl Iterator<Item = Share> {
        let size = |axes: &[usize]| axes.iter().product();
        let runs = (0..=ty.rank()).flat_map(|start| (start..=ty.rank()).map(move |end| start..end));
        runs.map(move |run| Share {
            outer: size(&ty.shape[..run.start]),
            inner: size(&ty.shape[run.end..]),
            lanes: size(&ty.shape[run]),
        })
        .filter(|share| share.lanes > 0 && share.outer * share.inner <= LARGEST_SHARE)
    }

    /// The elements that the thread of `lane` has. Only the first thread stores a copy.
    fn places(self, lane: Index<'_>) -> Vec<Place<'_>> {
        let shader = lane.shader();
        let (lane, inside) = match self.lanes {
            1 => (shader.index(0), lane.is_zero()),
            _ => (lane, shader.truth(true)),
        };
        let place = |number: usize| {
            let (outer, inner) = (number / self.inner, number % self.inner);
            Place { at: (lane + outer * self.lanes) * self.inner + inner, inside }
        };
        (0..self.outer * self.inner).map(place).collect()
    }
}

struct Strip<'w> {
    work: &'w Work<'w>,
    scan: Scan,
    lanes: usize,
    /// That of each state, and then of each row.
    shares: Vec<Share>,
}

/// An element of the state, and the register that holds it.
type Register<'s> = (Index<'s>, Var<'s>);

impl<'w> Strip<'w> {
    fn new(work: &'w Work<'w>, scan: Scan, lanes: usize) -> Option<Strip<'w>> {
        let share = |ty: &Type| {
            let with = |count| Share::all(ty).find(|share| share.lanes == count);
            with(lanes).or_else(|| with(1))
        };
        let shares = work.graph.outputs.iter().map(|output| share(&work.graph[output.value].ty));
        Some(Strip { work, scan, lanes, shares: shares.collect::<Option<_>>()? })
    }

    fn keeps_to_its_lanes(&self) -> bool {
        let shader = Shader::sketch();
        let values = Evaluator::new(&shader, &self.work.graph, self.work.job);
        self.take_steps(&values, shader.thread(self.lanes))
    }

    /// Builds one thread's work, and says whether that reads only its own share of the state.
    fn take_steps<'s>(&self, values: &Evaluator<'s>, lane: Index<'s>) -> bool {
        let Strip { work: Work { graph, .. }, scan, .. } = *self;
        let shader = values.shader;
        let places = Vec::from_iter(self.shares.iter().map(|share| share.places(lane)));
        let store = |output: usize, places: &[Place<'s>], own: &[Val<'s>]| {
            let dtype = graph[graph.outputs[output].value].ty.dtype;
            if !places.is_empty() {
                values.store(Slot::Output(output), dtype, places, own);
            }
        };
        let registers = Vec::from_iter((0..scan.carried).map(|input| {
            let start = |at| shader.var("state", values.value(Id::new(input), at));
            Vec::from_iter(places[input].iter().map(|place| (place.at, start(place.at))))
        }));

        let allowance = Rc::new(Cell::new(MOST_VALUES));
        shader.repeat("step", scan.length, |step| {
            let row = if scan.is_reversed { step.subtracted_from(scan.length - 1) } else { step };
            let body = self.in_step(values, &registers, row, allowance.clone());
            let results = graph.outputs.iter().zip(&places).map(|(output, places)| {
                let define =
                    |place: &Place<'s>| shader.define("next", body.value(output.value, place.at));
                Vec::from_iter(places.iter().map(define))
            });
            let results = Vec::from_iter(results);
            for output in scan.carried..results.len() {
                let start = row * graph[graph.outputs[output].value].ty.elements();
                let in_stack = |place: &Place<'s>| Place { at: start + place.at, ..*place };
                store(
                    output,
                    &Vec::from_iter(places[output].iter().map(in_stack)),
                    &results[output],
                );
            }
            for ((_, register), &next) in registers.iter().flatten().zip(results.iter().flatten()) {
                register.set(next);
            }
        });
        for (output, own) in registers.iter().enumerate() {
            store(output, &places[output], &Vec::from_iter(own.iter().map(|(_, last)| last.get())));
        }
        allowance.get() > 0
    }

    /// An evaluator of the body, whose state is in `registers` and whose slices are at `row`.
    ///
    /// Each value uses up one of the `allowance`, and another thread's state all of it. The values
    /// after that are zeros, so that a body which does not suit ends soon.
    fn in_step<'s>(
        &self,
        values: &Evaluator<'s>,
        registers: &[Vec<Register<'s>>],
        row: Index<'s>,
        allowance: Rc<Cell<usize>>,
    ) -> Evaluator<'s> {
        let slices = self.scan.carried..self.scan.carried + self.scan.scanned;
        let (memory, registers) = (values.fork(), registers.to_vec());
        values.overridden(move |id, ty, at| {
            allowance.set(allowance.get().saturating_sub(1));
            if let Some(own) = registers.get(id.index()) {
                match own.iter().find(|(held, _)| *held == at) {
                    Some((_, register)) => return Some(register.get()),
                    None => allowance.set(0),
                }
            }
            if allowance.get() == 0 {
                return Some(memory.zero(ty.dtype));
            }
            let slice = || memory.load(Slot::Input(id.index()), ty.dtype, row * ty.elements() + at);
            slices.contains(&id.index()).then(slice)
        })
    }
}
