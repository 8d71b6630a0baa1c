//! Choosing one form for each value, so that the whole graph is cheap and a shared node counts
//! once.
//!
//! The choice starts as the input, with a count of each value's readers. From the inputs to the
//! outputs, each class then tries its other forms. A change pays for the nodes that it brings to
//! life, earns those that lose their last reader, and stays unless it raises the total. Both sets
//! end at the rule's operands, so each trial takes constant time.

use super::Rewritten;
use super::cost::cost;
use super::language::Forms;
use super::rules::RULES;
use egg::Id;
use gradloom_ir::{self as ir, Graph, Node, Op, Output};

/// How far below a value of the input its other forms may need values that have no place yet.
const REACH: usize = 16;

/// The cheapest graph that the search finds, unless `input` costs less.
pub(super) fn extract(forms: &Forms, input: &Graph) -> Option<Rewritten> {
    let mut order = Order {
        forms,
        visited: vec![false; forms.count()],
        candidates: vec![None; forms.count()],
        classes: vec![],
    };
    for &form in &forms.input {
        order.place(forms.first(form), REACH);
    }

    let chosen = order
        .candidates
        .iter()
        .map(|candidates| candidates.as_ref().map(|forms| forms[0]))
        .collect();
    let mut choice = Choice { forms, chosen, readers: vec![0; forms.count()], total: 0 };
    let roots =
        input.inputs().map(|(id, ..)| id).chain(input.outputs.iter().map(|output| output.value));
    roots.for_each(|id| choice.read(&[forms.input[id.index()]], 1));

    for &class in &order.classes {
        // The extra reader lets a class that nothing needs yet find its best form too.
        choice.read(&[class], 1);
        for &form in order.candidates[usize::from(class)].iter().flatten().skip(1) {
            let before = choice.total;
            let previous = choice.switch(class, form);
            // A tie goes to the newer form: a shared view dies only once every reader has let go of
            // it.
            if choice.total > before {
                choice.switch(class, previous);
            }
        }
        choice.read(&[class], -1);
    }
    (choice.total <= forms.input.iter().map(|&form| cost(forms, form)).sum())
        .then(|| choice.graph(input))
}

/// An order of the classes. Each may use only the forms whose operands come earlier, so no cycle
/// can be chosen.
struct Order<'f> {
    forms: &'f Forms,
    visited: Vec<bool>,
    /// The forms that each placed class may use.
    candidates: Vec<Option<Vec<Id>>>,
    classes: Vec<Id>,
}

impl Order<'_> {
    /// Places a class after what its forms need, and says whether it has a place.
    fn place(&mut self, class: Id, reach: usize) -> bool {
        let forms = self.forms;
        let at = usize::from(class);
        let is_pinned =
            matches!(forms.term(class).op, Op::Input(..) | Op::Parameter(..) | Op::Barrier);
        if !self.visited[at] && reach > 0 && (reach == REACH || !is_pinned) {
            self.visited[at] = true;
            let is_usable = |form: &Id| {
                forms.term(*form).args.iter().all(|&arg| self.place(forms.first(arg), reach - 1))
            };
            let usable: Vec<Id> =
                forms.facts(class).forms.iter().copied().filter(is_usable).collect();
            if !usable.is_empty() {
                self.candidates[at] = Some(usable);
                self.classes.push(class);
            } else if at < forms.input.len() {
                // Its own turn is still to come.
                self.visited[at] = false;
            }
        }
        self.candidates[at].is_some()
    }
}

/// A form for each class, by its first form's id, and the cost of those that are read.
struct Choice<'f> {
    forms: &'f Forms,
    chosen: Vec<Option<Id>>,
    readers: Vec<i32>,
    total: i128,
}

impl Choice<'_> {
    fn form(&self, class: Id) -> Id {
        self.chosen[usize::from(self.forms.first(class))]
            .expect("a usable form's operands are placed")
    }

    /// Gives each of `classes` one reader more or one fewer, and passes that on where one comes to
    /// life or dies.
    fn read(&mut self, classes: &[Id], change: i32) {
        let mut pending = classes.to_vec();
        while let Some(class) = pending.pop() {
            let readers = &mut self.readers[usize::from(self.forms.first(class))];
            *readers += change;
            if *readers == change.max(0) {
                let form = self.form(class);
                self.total += i128::from(change) * cost(self.forms, form);
                pending.extend(&self.forms.term(form).args);
            }
        }
    }

    /// Makes a live class use `form`, and gives the one that it used before.
    fn switch(&mut self, class: Id, form: Id) -> Id {
        let forms = self.forms;
        let previous = self.form(class);
        // In this order, the operands that both forms need never die.
        self.read(&forms.term(form).args, 1);
        self.read(&forms.term(previous).args, -1);
        self.total += cost(forms, form) - cost(forms, previous);
        self.chosen[usize::from(class)] = Some(form);
        previous
    }

    /// The live values in the input's order, each new one just before its first reader.
    fn graph(&self, input: &Graph) -> Rewritten {
        let forms = self.forms;
        let slot = |class: Id| usize::from(forms.first(class));
        let mut emitted: Vec<Option<ir::Id>> = vec![None; forms.count()];
        let mut fired: Vec<_> = RULES.iter().map(|rule| (rule.name, 0)).collect();
        let mut nodes = Vec::new();
        let mut pending: Vec<Id> =
            forms.input.iter().rev().copied().filter(|&id| self.readers[slot(id)] > 0).collect();
        while let Some(class) = pending.pop() {
            let form = self.form(class);
            let term = forms.term(form);
            if emitted[slot(class)].is_some() {
                continue;
            }
            let Some(args) = term.args.iter().map(|&arg| emitted[slot(arg)]).collect() else {
                pending.push(class);
                // Broadcasts go first. An operand's kernel can take this node as its epilogue only if
                // the other operands are there by then, and a broadcast's kernel never can.
                let is_broadcast =
                    |&&arg: &&Id| matches!(forms.term(self.form(arg)).op, ir::Op::Broadcast(_));
                pending.extend(term.args.iter().rev().filter(|arg| !is_broadcast(arg)));
                pending.extend(term.args.iter().rev().filter(is_broadcast));
                continue;
            };
            let numerics = forms.history(forms.first(class)).context.numerics;
            let origin = forms.history(form).context.origin.clone();
            emitted[slot(class)] = Some(ir::Id::new(nodes.len()));
            nodes.push(Node {
                op: term.op.clone(),
                args,
                ty: forms.facts(class).ty.clone(),
                numerics,
                origin,
            });
            for (rule, (_, count)) in fired.iter_mut().enumerate() {
                *count += (forms.history(form).rules >> rule & 1) as usize;
            }
        }
        let output = |output: &Output| Output {
            port: output.port.clone(),
            value: emitted[slot(forms.input[output.value.index()])].expect("an output is live"),
        };
        fired.retain(|&(_, count)| count > 0);
        Rewritten {
            graph: Graph { nodes, outputs: input.outputs.iter().map(output).collect() },
            fired,
        }
    }
}
