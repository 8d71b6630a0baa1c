//! A graph as a column of steps in the order in which they run, with arcs for the values between
//! them.

use super::fold::{Folded, Frame, Likeness};
use super::kernels::Kinds;
use super::{at, category, class};
use crate::Plan;
use crate::plan::Passes;
use crate::report::names;
use gradloom_ir::{Control, Formula, Graph, Id, Op, Origin};
use indexmap::IndexSet;
use maud::{Markup, html};
use std::collections::HashMap;

/// The units of the arcs' picture, which the style sheet stretches over the rows.
const ROW: usize = 22;
const GUTTER: f64 = 64.0;

/// The class of the step that a body follows.
const HEAD: &str = "head";

pub(super) struct Flow<'g>(Vec<Step<'g>>);

/// The step that makes a value's elements, or the leaf that holds them.
type Maker<'g> = (Option<usize>, Option<&'g Op>);

#[derive(Default)]
struct Step<'g> {
    text: String,
    /// Steps are alike if they have the same text, the same of this, and parameters whose names
    /// differ only in their numbers.
    likeness: String,
    class: &'static str,
    /// How many loops and branches hold it.
    depth: usize,
    link: Option<&'g str>,
    parameters: Vec<&'g str>,
    inputs: Vec<&'g str>,
    origin: Origin,
    anchor: Option<String>,
    /// The earlier steps that it reads.
    sources: Vec<usize>,
}

impl Step<'_> {
    fn head(text: String, origin: &Origin, depth: usize) -> Self {
        Step { text, class: HEAD, depth, origin: origin.clone(), ..Step::default() }
    }
}

impl<'g> Flow<'g> {
    pub fn of_ops(graph: &'g Graph) -> Self {
        let mut flow = Flow(Vec::new());
        flow.add_ops(graph, &[], 0);
        flow
    }

    /// Adds the ops of a graph, or of a body so many deep with `inputs`. It gives the outputs'
    /// makers.
    fn add_ops(&mut self, graph: &'g Graph, inputs: &[Maker<'g>], depth: usize) -> Vec<Maker<'g>> {
        let mut inputs = inputs.iter().copied();
        let mut makers = Vec::<Maker<'g>>::new();
        let mut results = HashMap::<Id, Vec<Maker<'g>>>::new();
        for (id, node) in graph.iter() {
            let owner = graph.owner(node);
            let operands = Vec::from_iter(owner.args.iter().map(|arg| makers[arg.index()]));
            let maker = match &owner.op {
                leaf @ (Op::Input(..) | Op::Parameter(..)) => {
                    inputs.next().unwrap_or((None, Some(leaf)))
                }
                Op::Control(control) => {
                    for (body, head) in control.bodies().iter().zip(heads(control)) {
                        self.0.push(Step::head(head, &node.origin, depth));
                        results.insert(id, self.add_ops(body, &operands, depth + 1));
                    }
                    (None, None)
                }
                &Op::Result(index, _) => results[&node.args[0]][index],
                _ if node.args.is_empty() || node.op.has_results() => (None, None),
                op if op.is_view()
                    || op.has_effect()
                    || matches!(op, Op::StopGradient | Op::Barrier) =>
                {
                    operands[0]
                }
                _ => {
                    let mut step = Step {
                        text: format!("{} {}", graph.name_of(node), node.ty),
                        likeness: format!("{:?}", graph.operand_types(owner)),
                        class: category(Formula::of(graph, node)).0,
                        depth,
                        origin: node.origin.clone(),
                        ..Step::default()
                    };
                    for (source, leaf) in operands {
                        match leaf {
                            Some(Op::Parameter(name, _)) => step.parameters.push(name),
                            Some(Op::Input(name, _)) => step.inputs.push(name),
                            _ => step.sources.extend(source),
                        }
                    }
                    self.0.push(step);
                    (Some(self.0.len() - 1), None)
                }
            };
            makers.push(maker);
        }
        graph.outputs.iter().map(|output| makers[output.value.index()]).collect()
    }

    pub fn of_kernels(plan: &'g Plan, kinds: &Kinds<'g>) -> Self {
        let mut steps = Vec::new();
        let mut makers = HashMap::<Id, usize>::new();
        for (step, kernel) in plan.kernels.iter().enumerate() {
            let blocks = Vec::from_iter(plan.schedule.around(step));
            for (depth, block) in blocks.iter().rev().enumerate() {
                if block.steps.start == step {
                    let head = &block.head;
                    steps.push(Step::head(head.passes.to_string(), &head.origin, depth));
                }
            }
            let reads = plan.schedule.reads(step, &kernel.region);
            steps.push(Step {
                text: kernel.name(),
                likeness: format!("{} {}", kernel.link(), kernel.flops()),
                class: class(kernel),
                depth: blocks.len(),
                link: Some(kernel.link()),
                parameters: kinds.parameters[step].clone(),
                inputs: Vec::new(),
                origin: kernel.origins().first().copied().cloned().unwrap_or_default(),
                anchor: Some(kinds.link(step)),
                sources: reads.filter_map(|id| makers.get(&id).copied()).collect(),
            });
            let position = steps.len() - 1;
            makers.extend(plan.schedule.writes(step, &kernel.region).map(|id| (id, position)));
        }
        Flow(steps)
    }

    /// How many ops or kernels there are.
    pub fn len(&self) -> usize {
        self.0.iter().filter(|step| step.class != HEAD).count()
    }

    fn folded(&self) -> Folded {
        let (mut kinds, mut places) = (IndexSet::new(), IndexSet::new());
        let steps = self.0.iter().map(|step| {
            let mut patterns = Vec::from_iter(step.parameters.iter().copied().map(names::pattern));
            patterns.sort();
            Likeness {
                kind: kinds.insert_full((&step.text, &step.likeness, patterns)).0,
                place: places.insert_full(names::place(&step.origin)).0,
                depth: step.depth,
            }
        });
        Folded::new(&Vec::from_iter(steps))
    }

    pub fn draw(&self) -> Markup {
        let Folded { shown, rows, frames } = &self.folded();
        let reads = |(step, &row): (&Step<'_>, &usize)| {
            Vec::from_iter(step.sources.iter().map(|&source| (rows[source], row)))
        };
        // What one layer hands to the next would point upwards.
        let arcs: IndexSet<_> =
            self.0.iter().zip(rows).flat_map(reads).filter(|(from, to)| from < to).collect();
        // The counts stand side by side, to the right of all the steps.
        let repeats = frames.iter().filter(|frame| frame.times.is_some());
        let counts = repeats.map(|frame| frame.within.repeats + 1).max().unwrap_or(0);
        html! {
            div.flow { div style={ "--counts:" (counts) } {
                svg viewBox={ "0 0 " (GUTTER) " " (shown.len() * ROW) } preserveAspectRatio="none" {
                    @for &(from, to) in &arcs { path d=(arc(from, to)) {} }
                }
                @for own in frames { (frame(own)) }
                @for positions in shown { (self.row(positions)) }
            } }
        }
    }

    /// The row that stands for the steps at `positions`, with the names of them all.
    fn row(&self, positions: &[usize]) -> Markup {
        let steps = || positions.iter().map(|&position| &self.0[position]);
        let step = &self.0[positions[0]];
        let leaves = steps().flat_map(|step| step.parameters.iter().chain(&step.inputs));
        let leaves = names::compact(leaves.copied());
        let origins = names::compact_origins(steps().map(|step| &step.origin));
        let from = format!("from {}", origins.join(", "));
        let tooltip = [std::slice::from_ref(&step.text), &leaves, std::slice::from_ref(&from)];
        let note = match step.class {
            HEAD => from.clone(),
            // A kernel may read many parameters, which its card lists.
            _ if step.link.is_some() => names::first(&leaves),
            _ => leaves.join(", "),
        };
        html! {
            a.step href=[&step.anchor] title=(tooltip.concat().join("\n"))
                style=[(step.depth > 0).then(|| format!("--bodies:{}", step.depth))] {
                span {
                    @if step.class == HEAD { b { (step.text) } } @else {
                        i.(step.class) {} code { (step.text) }
                    }
                    @if let Some(link) = step.link { small { (link) } }
                }
                @if !note.is_empty() { small.layer { bdi { (note) } } }
            }
        }
    }
}

/// What stands above each body, in the words of a plan.
fn heads(control: &Control) -> Vec<String> {
    match control {
        Control::Scan(scan, _) => {
            let (length, is_reversed) = (scan.length, scan.is_reversed);
            vec![Passes::Counted { length, is_reversed, strip: None }.to_string()]
        }
        Control::While(..) => vec!["while".into()],
        Control::Cond(_) => vec!["if".into(), "else".into()],
    }
}

fn frame(Frame { rows, times, within }: &Frame) -> Markup {
    let style = format!(
        "--first:{};--rows:{};--repeats:{};--bodies:{}",
        rows.start,
        rows.len(),
        within.repeats,
        within.bodies
    );
    html! {
        @match times {
            Some(times) => div.repeat style=(style) { b { "×" (times) } },
            None => div.body style=(style) {},
        }
    }
}

/// The further it reaches, the wider it swings.
fn arc(from: usize, to: usize) -> String {
    let [start, end] = [from, to].map(|row| row * ROW + ROW / 2);
    let swing = at(GUTTER - (GUTTER * 1.3) * (1.0 - (-((to - from) as f64).sqrt() / 5.0).exp()));
    format!("M{GUTTER} {start}C{swing} {start} {swing} {end} {GUTTER} {end}")
}
