//! A graph as a column of steps in the order in which they run, with arcs for the values between
//! them.

use super::fold::Folded;
use super::kernels::Kinds;
use super::{at, category, class};
use crate::Plan;
use gradloom_ir::{Formula, Graph, Id, Op};
use indexmap::IndexSet;
use maud::{Markup, html};
use std::collections::HashMap;

/// In pixels, which the style sheet has too.
const ROW: usize = 22;
const GUTTER: f64 = 64.0;

/// What comes before a step for each loop or branch that holds it.
const NESTED: &str = "│ ";

pub(super) struct Flow(Vec<Step>);

/// The step that makes a value's elements, or the name of the leaf that holds them.
type Maker<'g> = (Option<usize>, Option<&'g str>);

struct Step {
    text: String,
    /// Steps are alike if they have the same text and the same of this.
    likeness: String,
    class: &'static str,
    /// Shown beside it.
    note: String,
    tooltip: String,
    anchor: Option<String>,
    /// The earlier steps that it reads.
    sources: Vec<usize>,
}

impl Flow {
    pub fn of_ops(graph: &Graph) -> Flow {
        let mut flow = Flow(Vec::new());
        flow.add_ops(graph, &[], 0);
        flow
    }

    /// Adds the ops of a graph, or of a body so many deep with `inputs`. It gives the outputs'
    /// makers.
    fn add_ops<'g>(
        &mut self,
        graph: &'g Graph,
        inputs: &[Maker<'g>],
        depth: usize,
    ) -> Vec<Maker<'g>> {
        let mut inputs = inputs.iter().copied();
        let mut makers = Vec::<Maker<'g>>::new();
        let mut results = HashMap::<Id, Vec<Maker<'g>>>::new();
        for (id, node) in graph.iter() {
            let owner = graph.owner(node);
            let operands = Vec::from_iter(owner.args.iter().map(|arg| makers[arg.index()]));
            let maker = match &owner.op {
                Op::Input(name, _) | Op::Parameter(name, _) => {
                    inputs.next().unwrap_or((None, Some(&**name)))
                }
                Op::Control(control) => {
                    for body in control.bodies() {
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
                    let name = graph.name_of(node);
                    self.0.push(Step {
                        text: format!("{}{name} {}", NESTED.repeat(depth), node.ty),
                        likeness: format!("{:?}", graph.operand_types(owner)),
                        class: category(Formula::of(graph, node)).0,
                        note: Vec::from_iter(operands.iter().filter_map(|&(_, leaf)| leaf))
                            .join(", "),
                        tooltip: format!("from {}", node.origin),
                        anchor: None,
                        sources: operands.iter().filter_map(|&(step, _)| step).collect(),
                    });
                    (Some(self.0.len() - 1), None)
                }
            };
            makers.push(maker);
        }
        graph.outputs.iter().map(|output| makers[output.value.index()]).collect()
    }

    pub fn of_kernels(plan: &Plan, kinds: &Kinds) -> Flow {
        let mut steps = Vec::new();
        let mut makers = HashMap::<Id, usize>::new();
        for (step, kernel) in plan.kernels.iter().enumerate() {
            let within = plan.within(step);
            steps.push(Step {
                text: NESTED.repeat(within.len()) + &kernel.name(),
                likeness: format!("{} {}", kernel.link(), kernel.flops()),
                class: class(kernel),
                note: [&[kernel.link().into()], &within[..]].concat().join(", "),
                tooltip: format!("step {step}"),
                anchor: Some(kinds.link(step)),
                sources: plan
                    .schedule
                    .reads(step, &kernel.region)
                    .filter_map(|id| makers.get(&id).copied())
                    .collect(),
            });
            makers.extend(plan.schedule.writes(step, &kernel.region).map(|id| (id, step)));
        }
        Flow(steps)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn draw(&self) -> Markup {
        let mut texts = IndexSet::new();
        let folded = Folded::new(&Vec::from_iter(
            self.0.iter().map(|step| texts.insert_full((&step.text, &step.likeness)).0),
        ));
        let Folded { shown, rows, repeats } = &folded;
        let reads = |(step, &row): (&Step, &usize)| {
            Vec::from_iter(step.sources.iter().map(|&source| (rows[source], row)))
        };
        // What one layer hands to the next would point upwards.
        let arcs: IndexSet<_> =
            self.0.iter().zip(rows).flat_map(reads).filter(|(from, to)| from < to).collect();
        html! {
            div.flow { div {
                svg width=(GUTTER) height=(shown.len() * ROW) {
                    @for &(from, to) in &arcs { path d=(arc(from, to)) {} }
                }
                @for repeat in repeats {
                    @let top = repeat.rows.start * ROW;
                    @let height = repeat.rows.len() * ROW;
                    @let inset = repeat.depth;
                    div.repeat style={ "top:" (top) "px;height:" (height) "px;--depth:" (inset) } {
                        b { "×" (repeat.times) }
                    }
                }
                @for step in shown.iter().map(|&position| &self.0[position]) {
                    a.step href=[&step.anchor]
                        title={ (step.text) "\n" (step.note) "\n" (step.tooltip) } {
                        i.(step.class) {} code { (step.text) } small { (step.note) }
                    }
                }
            } }
        }
    }
}

/// The further it reaches, the wider it swings.
fn arc(from: usize, to: usize) -> String {
    let [start, end] = [from, to].map(|row| row * ROW + ROW / 2);
    let swing = at(GUTTER - (GUTTER * 1.3) * (1.0 - (-((to - from) as f64).sqrt() / 5.0).exp()));
    format!("M{GUTTER} {start}C{swing} {start} {swing} {end} {GUTTER} {end}")
}
