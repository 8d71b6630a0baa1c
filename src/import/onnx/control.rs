//! `Loop` and `Scan` as loops of the trace, and `If` as a branch.

use super::constants::Constants;
use super::need::Stop;
use super::node::{Node, Outcome, axis};
use super::ops;
use super::scope::Scope;
use super::steps::Step;
use crate::DType::{Bool, I64};
use crate::trace::require;
use crate::{Tracer, Value};
use gradloom_ir::MAX_STEPS;
use indexmap::IndexMap;
use std::cell::RefCell;
use std::ops::Range;

const ENDS_EARLY: &str =
    "a Loop with scan outputs ends before its trip count, which is not supported";

/// The most steps of a `Loop` with no trip count. One that never ends then fails within a minute or so.
const MOST_OPEN_STEPS: i64 = 1 << 20;

/// A step's results and the position of the next step, unless there has been a mistake.
type Traced<'t> = Option<(Vec<Value<'t>>, usize)>;

/// A function from the inputs of a body to its outputs.
type Body<'b, 't> = &'b dyn Fn(Vec<Value<'t>>) -> Vec<Value<'t>>;

/// A loop whose node has been checked.
enum Repetition<'t> {
    /// A `Loop` that takes a known number of steps. If it has a `condition`, that must not end it.
    Counted { count: usize, condition: Option<Value<'t>>, start: Vec<Value<'t>> },
    /// Any other. `bound` is its `limit`, if that is a constant.
    Open {
        limit: Option<Value<'t>>,
        bound: Option<usize>,
        condition: Option<Value<'t>>,
        start: Vec<Value<'t>>,
    },
    /// A `Scan`, with its sequences in the order of its steps along their first axes.
    Scan { start: Vec<Value<'t>>, sequences: Vec<Value<'t>>, stacks: Vec<Layout> },
    /// The `Scan` of opset 8, whose tensors have an axis of examples before those of a `Scan`.
    Batch { start: Vec<Value<'t>>, sequences: Vec<Value<'t>>, stacks: usize },
}

/// How the steps of a `Scan` lie in an input or an output.
#[derive(Clone, Copy)]
struct Layout {
    axis: i64,
    is_reversed: bool,
}

impl<'a, 't> Scope<'a, 't> {
    /// Traces the `Loop` or the `Scan` at `position`, with its body.
    pub fn trace_loop(&mut self, position: usize) -> Result<Traced<'t>, Stop> {
        let (t, step) = (self.t, &self.network.steps[position]);
        let checked = self.with_node(position, |node| {
            ops::apply(node)?;
            if node.proto.op_type == "Scan" {
                Repetition::of_scan(node, step)
            } else {
                Repetition::of_loop(node, step)
            }
        });
        let Some(repetition) = checked? else { return Ok(None) };

        let was_in_body = std::mem::replace(&mut self.is_in_body, true);
        let scope = RefCell::new(&mut *self);
        let body = |inputs: Vec<Value<'t>>| {
            let mut scope = scope.borrow_mut();
            scope.values.extend(step.arguments.iter().map(String::as_str).zip(inputs));
            scope.trace_all(position + 1..step.next, &step.results)
        };
        let results = Scope::at(t, &step.label, || repetition.trace(t, &body));
        self.is_in_body = was_in_body;
        let results = self.with_node(position, |_| results)?;
        Ok(results.map(|results| (results, step.next)))
    }

    /// Whether both branches of the `If` at `position` can be traced without data, and give the same
    /// types. One that does not suit these shapes is no mistake, as a run may never take it. So this
    /// tries them in a trace of their own.
    pub fn can_be_cond(&self, position: usize) -> bool {
        let t = Tracer::new();
        let nothing_to_hold = IndexMap::new();
        let constants = RefCell::new(Constants::new(&nothing_to_hold));
        let mut trial = Scope::new(&t, self.network, &constants);
        let steps = &self.network.steps[position..self.branches(position)[1].end];
        for name in steps.iter().flat_map(|step| &step.node.input) {
            let Some(&value) = self.values.get(&**name) else { continue };
            let leaf = || match self.constants.borrow_mut().folded(value) {
                Some(array) => t.array(array),
                None => t.input(name, value.dtype(), value.shape()),
            };
            trial.values.entry(name).or_insert_with(leaf);
        }
        trial.trace_cond(position).is_ok() && !t.has_failed()
    }

    /// Traces an `If` with both its branches, unless its condition is a constant. Then it jumps.
    pub fn trace_cond(&mut self, position: usize) -> Result<Traced<'t>, Stop> {
        let (t, step) = (self.t, &self.network.steps[position]);
        let [if_true, if_false] = self.branches(position);
        let checked = self.with_node(position, |node| {
            ops::apply(node)?;
            let condition = node.input(0)?;
            Ok((condition, node.folded(condition).map(|_| node.condition()).transpose()?))
        });
        let Some((condition, holds)) = checked? else { return Ok(None) };
        if let Some(holds) = holds {
            return Ok(Some((Vec::new(), if holds { if_true.start } else { if_false.start })));
        }
        let was_in_body = std::mem::replace(&mut self.is_in_body, true);
        let scope = RefCell::new(&mut *self);
        let branch =
            |steps: &Range<usize>| scope.borrow_mut().trace_all(steps.clone(), &step.results);
        let results = Scope::at(t, &step.label, || {
            t.cond(condition, || branch(&if_true), || branch(&if_false))
        });
        self.is_in_body = was_in_body;
        Ok(Some((results, if_false.end)))
    }

    /// The steps of each branch of the `If` at `position`.
    fn branches(&self, position: usize) -> [Range<usize>; 2] {
        let steps = &self.network.steps;
        let otherwise = steps[position].otherwise.expect("an If has two branches");
        [position + 1..otherwise, otherwise..steps[otherwise - 1].next]
    }

    /// Traces the steps of a body or a branch, and gives the values called `results`.
    pub fn trace_all(&mut self, steps: Range<usize>, results: &[String]) -> Vec<Value<'t>> {
        let mut position = steps.start;
        while steps.contains(&position) {
            position = self.import(position).unwrap_or_else(|_| {
                self.refuse(position, "within a loop, a shape cannot depend on data".into());
                steps.end
            });
        }
        if results.iter().any(|name| self.collections.contains_key(&**name)) {
            let cause = "a Scan, or a branch on data within a loop, cannot give a sequence";
            self.refuse(steps.end - 1, cause.into());
        }
        let value = |name: &String| self.values.get(&**name).copied();
        results.iter().map(|name| value(name).unwrap_or_else(|| self.t.stand_in())).collect()
    }
}

impl<'t> Repetition<'t> {
    fn of_loop(node: &Node<'_, 't>, step: &Step) -> Outcome<Repetition<'t>> {
        let start: Vec<_> =
            (2..node.inputs.len()).map(|at| node.input(at)).collect::<Outcome<_>>()?;
        let stacks = check_body(node, step, [2 + start.len(), 1 + start.len()], start.len())?;
        let [limit, condition] = [0, 1].map(|position| node.optional(position));
        let is_one = |x: Option<Value<'t>>, dtype| {
            x.is_none_or(|x| x.dtype() == dtype && x.ty().elements() == 1)
        };
        require!(is_one(limit, I64), "the trip count must be a single i64");
        require!(is_one(condition, Bool), "the condition must be a single bool");
        require!(
            limit.or(condition).is_some(),
            "it never ends: it has no trip count and no condition"
        );

        // Exporters write the largest i64 for no limit.
        let steps =
            |count: i64| usize::try_from(count.max(0)).ok().filter(|&count| count <= MAX_STEPS);
        let bound = limit.and_then(|limit| steps(node.folded(limit)?.get(0).to_i64()));
        if let (Some(count), None) = (bound, condition) {
            return Ok(Repetition::Counted { count, condition, start });
        }
        if stacks == 0 {
            return Ok(Repetition::Open { limit, bound, condition, start });
        }
        let count =
            limit.map(|_| node.scalar(0)).transpose()?.and_then(|count| steps(count.to_i64()));
        let count = count.ok_or("a Loop with scan outputs is supported only with a trip count")?;
        let starts = condition.is_none() || node.scalar(1)?.to_i64() != 0;
        Ok(Repetition::Counted { count: if starts { count } else { 0 }, condition, start })
    }

    fn of_scan(node: &Node<'_, 't>, step: &Step) -> Outcome<Repetition<'t>> {
        let is_batched = node.opset < 9;
        require!(!is_batched || node.optional(0).is_none(), "sequence_lens is not supported");
        let inputs = (usize::from(is_batched)..node.inputs.len()).map(|at| node.input(at));
        let mut start = inputs.collect::<Outcome<Vec<_>>>()?;
        let scanned: usize = node.required("num_scan_inputs")?;
        require!(
            (1..=start.len()).contains(&scanned),
            "it cannot scan {scanned} of its {} inputs",
            start.len()
        );
        let carried = start.len() - scanned;
        let stacks = check_body(node, step, [start.len(), carried], carried)?;
        let mut sequences = start.split_off(carried);
        if is_batched {
            let directions = node.or("directions", vec![0i64; scanned])?;
            require!(directions.len() == scanned, "directions needs {scanned} numbers");
            let reversed = sequences.iter_mut().zip(directions).filter(|(_, own)| *own != 0);
            reversed.for_each(|(x, _)| *x = x.flip(1));
            return Ok(Repetition::Batch { start, sequences, stacks });
        }
        require!(node.attribute::<Vec<i64>>("directions")?.is_none(), "directions is of opset 8");
        for (x, layout) in sequences.iter_mut().zip(Layout::all(node, "input", scanned)?) {
            let first = axis(layout.axis, x.rank())? as isize;
            let others = (0..x.rank() as isize).filter(|&other| other != first);
            *x = layout.directed(x.permute(Vec::from_iter([first].into_iter().chain(others))));
        }
        Ok(Repetition::Scan { start, sequences, stacks: Layout::all(node, "output", stacks)? })
    }

    /// The loop's outputs: the last state, and then the stacks.
    fn trace(self, t: &'t Tracer, body: Body<'_, 't>) -> Outcome<Vec<Value<'t>>> {
        // The state of a `Loop` begins with the number of its steps so far.
        let numbered = |start: Vec<Value<'t>>| (t.full(I64, [], 0), start);
        let take_step = |number: Value<'t>, condition: Option<Value<'t>>, state: Vec<Value<'t>>| {
            let holds = t.full(Bool, condition.map_or(Vec::new(), Value::shape), true);
            let mut outputs = body([vec![number, holds], state].concat());
            (outputs.remove(0), outputs)
        };
        match self {
            Repetition::Counted { count, condition, start } => {
                let carried = start.len();
                let ((_, last), stacks) =
                    t.for_loop(count, numbered(start), (), |(number, state), ()| {
                        let (goes_on, mut next) = take_step(number, condition, state);
                        if condition.is_some() {
                            t.assert(
                                goes_on | number.equal(count as i64 - 1),
                                number + 1,
                                ENDS_EARLY,
                            );
                        }
                        let rows = next.split_off(carried);
                        ((number + 1, next), rows)
                    });
                Ok([last, stacks].concat())
            }
            Repetition::Open { limit, bound, condition, start } => {
                let starts =
                    condition.map_or_else(|| t.full(Bool, [], true), |own| own.reshape([]));
                // Exporters write the largest i64 for no limit.
                let limit = limit.map_or_else(|| t.full(I64, [], i64::MAX), |own| own.reshape([]));
                let is_open = limit.greater(MAX_STEPS as i64);
                let most = is_open.select(MOST_OPEN_STEPS, limit);
                let goes_on = |(holds, (number, _)): (Value<'t>, (Value<'t>, Vec<Value<'t>>))| {
                    holds & number.less(most)
                };
                let (holds, (steps, last)) = t.while_loop(
                    bound,
                    (starts, numbered(start)),
                    goes_on,
                    |(holds, (number, state))| {
                        let (goes_on, next) = take_step(number, condition, state);
                        (
                            if condition.is_some() { goes_on.reshape([]) } else { holds },
                            (number + 1, next),
                        )
                    },
                );
                if bound.is_none() {
                    let message = "a Loop has not ended within the limit on its steps";
                    t.assert(!(holds & is_open), steps, message);
                }
                Ok(last)
            }
            Repetition::Batch { start, sequences, stacks } => {
                let stacks = vec![Layout { axis: 0, is_reversed: false }; stacks];
                Ok(t.vmap((start, sequences), |(start, sequences)| {
                    let scan = Repetition::Scan { start, sequences, stacks };
                    t.attempt("Scan", &[], || scan.trace(t, body)).unwrap_or_default()
                }))
            }
            Repetition::Scan { start, sequences, stacks: layouts } => {
                let carried = start.len();
                let (mut results, stacks) =
                    t.for_loop(sequences[0].dim(0), start, sequences, |state, slices| {
                        let mut next = body([state, slices].concat());
                        let rows = next.split_off(carried);
                        (next, rows)
                    });
                for (stack, layout) in stacks.into_iter().zip(layouts) {
                    let mut order = Vec::from_iter(1..stack.rank() as isize);
                    order.insert(axis(layout.axis, stack.rank())?, 0);
                    results.push(layout.directed(stack).permute(order));
                }
                Ok(results)
            }
        }
    }
}

impl Layout {
    /// Those of the `count` scan inputs or outputs, as `side` says.
    fn all(node: &Node<'_, '_>, side: &str, count: usize) -> Outcome<Vec<Layout>> {
        let list = |what: &str| {
            let name = format!("scan_{side}_{what}");
            let list = node.or(&name, vec![0i64; count])?;
            require!(list.len() == count, "{name} needs {count} numbers, not {}", list.len());
            Ok(list)
        };
        let (axes, directions) = (list("axes")?, list("directions")?);
        require!(directions.iter().all(|own| [0, 1].contains(own)), "a direction must be 0 or 1");
        let layout = |(axis, direction): (i64, i64)| Layout { axis, is_reversed: direction == 1 };
        Ok(axes.into_iter().zip(directions).map(layout).collect())
    }

    fn directed(self, steps_first: Value<'_>) -> Value<'_> {
        if self.is_reversed { steps_first.flip(0) } else { steps_first }
    }
}

/// Checks that a body has so many inputs and at least so many outputs, and gives the number of its
/// other outputs, which are stacked. The node gives `carried` states before those.
pub fn check_body(
    node: &Node<'_, '_>,
    step: &Step,
    [inputs, outputs]: [usize; 2],
    carried: usize,
) -> Outcome<usize> {
    let Step { arguments, results, .. } = step;
    require!(arguments.len() == inputs, "its body has {} inputs, not {inputs}", arguments.len());
    require!(
        results.len() >= outputs,
        "its body has {} outputs, and needs {outputs}",
        results.len()
    );
    let stacks = results.len() - outputs;
    let named = node.proto.output.len();
    require!(named <= carried + stacks, "it has {} outputs, not {named}", carried + stacks);
    Ok(stacks)
}
