//! Which of a scan's values are one node once it is unrolled, and so have one running sum of
//! cotangents.
//!
//! A step's next state is the state of the step after it, and is often a row too. A state may be
//! passed on as it is, or be the same as another. In the first steps it is an operand.

use crate::autodiff::DERIVATIVE;
use gradloom_ir::{Graph, Id, Op, Scan};
use std::collections::HashMap;

/// Where the cotangent of a state adds up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Home {
    /// In that of the state at this position, which is the first with the same value.
    State(usize),
    /// In that of this operand of the scan, which is the same value.
    Operand(Id),
}

/// Where a row's cotangent joins the other terms of its value.
///
/// Unrolled steps are stacked after the last, so the term of a row arrives before those of any step.
pub(super) enum Arrival {
    /// In the step that gives the row.
    OwnStep,
    /// In the last step that has the value. This lists the value's position in the state of each
    /// step after its own.
    Later(Vec<usize>),
}

/// How values pass from step to step.
pub(super) struct Lineage<'a> {
    pub scan: Scan,
    pub body: &'a Graph,
    pub operands: &'a [Id],
    /// Whether each state has a derivative. The others are left out of account.
    moves: &'a [bool],
    pub inputs: Vec<Id>,
    /// For each node, the states that it becomes.
    becomes: HashMap<Id, Vec<usize>>,
    /// For each node, how many terms the body's nodes may give it. A node with several results
    /// counts as two.
    terms: Vec<usize>,
}

impl<'a> Lineage<'a> {
    pub fn new(scan: Scan, body: &'a Graph, operands: &'a [Id], moves: &'a [bool]) -> Lineage<'a> {
        let inputs = body.inputs().map(|(id, ..)| id).collect();
        let mut becomes: HashMap<Id, Vec<usize>> = HashMap::new();
        for state in (0..scan.carried).filter(|&state| moves[state]) {
            becomes.entry(body.outputs[state].value).or_default().push(state);
        }
        let mut terms = vec![0; body.nodes.len()];
        for node in &body.nodes {
            let each = if node.op.has_results() { 2 } else { 1 };
            let passing = node.args.iter().enumerate().filter(|&(at, _)| DERIVATIVE(node, at));
            passing.for_each(|(_, arg)| terms[arg.index()] += each);
        }
        Lineage { scan, body, operands, moves, inputs, becomes, terms }
    }

    /// The home of each state in each step, as far as the first from which on they stay the same.
    ///
    /// A start that is not entangled with other uses gets its terms as one sum after the loop,
    /// which keeps the first step like the others.
    pub fn homes(&self, is_entangled: &[bool]) -> Vec<Vec<Home>> {
        let first = (0..self.scan.carried).map(|state| match is_entangled[state] {
            true => Home::Operand(self.operands[state]),
            false => Home::State(state),
        });
        let mut steps = vec![Vec::from_iter(first)];
        while steps.len() <= self.scan.carried + 1 {
            let next = self.next_homes(&steps[steps.len() - 1]);
            if next == steps[steps.len() - 1] {
                return steps;
            }
            steps.push(next);
        }
        // Starts go round among the states for ever.
        vec![(0..self.scan.carried).map(Home::State).collect()]
    }

    fn next_homes(&self, homes: &[Home]) -> Vec<Home> {
        let mut first_with: HashMap<Id, usize> = HashMap::new();
        let home = |state: usize| {
            let mut value = self.body.outputs[state].value;
            match self.input_position(value) {
                _ if !self.moves[state] => return Home::State(state),
                Some(old) if old < self.scan.carried => match homes[old] {
                    Home::State(first) => value = self.inputs[first],
                    operand => return operand,
                },
                Some(shared) if self.is_shared(shared) => {
                    return Home::Operand(self.operands[shared]);
                }
                _ => {}
            }
            Home::State(*first_with.entry(value).or_insert(state))
        };
        (0..self.scan.carried).map(home).collect()
    }

    /// The operand that a node is, in a step with these `homes`.
    pub fn operand(&self, node: Id, homes: &[Home]) -> Option<Id> {
        let position = self.input_position(node)?;
        match homes.get(position) {
            Some(&Home::Operand(id)) => Some(id),
            _ => self.is_shared(position).then(|| self.operands[position]),
        }
    }

    /// That of a `row`, which is among all the `rows` that have a cotangent.
    pub fn arrival(&self, row: Id, rows: &[Id]) -> Arrival {
        let position = self.input_position(row);
        if position.is_some_and(|at| self.is_shared(at)) {
            return Arrival::OwnStep;
        }
        let Some(states) = self.later_states(row) else { return Arrival::OwnStep };
        // Two terms have the same sum in either order.
        let is_one_of_two = |state: usize| {
            let input = self.inputs[state];
            position.is_none_or(|at| at >= self.scan.carried)
                && self.becomes[&row].len() == 1
                && self.terms[input.index()] <= 1
                && rows.iter().filter(|&&other| other == row || other == input).count() == 1
        };
        match states[..] {
            [] => Arrival::OwnStep,
            [state] if is_one_of_two(state) => Arrival::OwnStep,
            _ => Arrival::Later(states),
        }
    }

    /// The position of a node's value in the state of each later step that has it, unless there is
    /// no end to those.
    fn later_states(&self, node: Id) -> Option<Vec<usize>> {
        let mut path = Vec::new();
        let mut nodes = vec![node];
        while path.len() <= self.scan.carried {
            let states = nodes.iter().filter_map(|node| self.becomes.get(node)).flatten();
            let states = Vec::from_iter(states.copied());
            let Some(&first) = states.first() else { return Some(path) };
            path.push(first);
            nodes = states.into_iter().map(|state| self.inputs[state]).collect();
        }
        None
    }

    /// Whether the steps may give a state more than one term, given the `rows` with a cotangent.
    pub fn has_several_terms(&self, state: usize, rows: &[Id]) -> bool {
        let input = self.inputs[state];
        let as_row = rows.iter().filter(|&&row| row == input).count();
        self.terms[input.index()] + as_row > 1 || self.becomes.contains_key(&input)
    }

    /// Whether a state's stretches need not wait for the step that made it, given the `rows` whose
    /// terms arrive there. Where states go round for ever they cannot, as they would pile up.
    pub fn is_complete(&self, state: usize, rows: &[Id]) -> bool {
        let value = self.body.outputs[state].value;
        let is_passed_on = self.input_position(value).is_some_and(|at| at < self.scan.carried)
            || matches!(self.body[value].op, Op::Result(..));
        let gets_more = is_passed_on || self.terms[value.index()] > 0 || rows.contains(&value);
        !gets_more || self.later_states(self.inputs[state]).is_none()
    }

    /// Whether the input at `position` is a state that each step leaves as it is.
    pub fn is_invariant(&self, position: usize) -> bool {
        position < self.scan.carried && self.body.outputs[position].value == self.inputs[position]
    }

    fn is_shared(&self, position: usize) -> bool {
        position >= self.scan.carried + self.scan.scanned
    }

    fn input_position(&self, node: Id) -> Option<usize> {
        self.inputs.binary_search(&node).ok()
    }
}
