//! Every kernel family against the reference interpreter.

mod cpu_stages;
mod families;
mod functions;
mod indexing;
mod layers;
mod loops;
mod operands;
mod scientific;
mod words;

pub use functions::{Coverage, Tally, check_functions};

use super::inputs::Inputs;
use super::{Outcome, named};
use crate::report::Extent;
use crate::{Device, Graph, Numerics, Program};
use families::{FAMILIES, Family};
use indexmap::IndexSet;
use layers::{LAYERS, Layer};
use operands::Operands;
use serde::Serialize;

/// A graph to compile and hold to its bounds.
#[derive(Clone, Copy)]
pub enum Trial {
    Family(&'static Family),
    Layer(&'static Layer),
}

/// A trial that kept its bounds.
#[derive(Serialize)]
pub struct Passed {
    /// The links that its kernels ran on.
    pub links: String,
    /// The largest error in an output on ordinary operands, as a share of that output's largest
    /// value.
    pub error: f64,
    /// The most that any element used of its bound.
    pub share_of_bound: f64,
}

impl Trial {
    /// Each family's graphs, and then whole layers, if their names contain `only`.
    pub fn all(only: &str, numerics: Numerics) -> Outcome<Vec<Trial>> {
        let layers = LAYERS.iter().filter(|_| layers::apply_to(numerics)).map(Trial::Layer);
        let all = FAMILIES
            .iter()
            .chain(indexing::FAMILIES)
            .chain(scientific::FAMILIES)
            .chain(cpu_stages::FAMILIES)
            .chain(loops::FAMILIES)
            .map(Trial::Family)
            .chain(layers);
        let trials = Vec::from_iter(all.filter(|trial| trial.name().contains(only)));
        if trials.is_empty() {
            Err(format!("no kernel family's name contains {only:?}").into())
        } else {
            Ok(trials)
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Trial::Family(family) => family.name,
            Trial::Layer(layer) => layer.name,
        }
    }

    pub async fn run(self, device: &Device, numerics: Numerics) -> Outcome<Passed> {
        match self {
            Trial::Family(family) => on_every_link(family, device, numerics).await,
            Trial::Layer(layer) => layer.check(device, numerics).await,
        }
    }
}

/// The products of these graphs are small. Those that get sliced tiles for that reason are checked
/// again on the links that larger ones get.
async fn on_every_link(family: &Family, device: &Device, numerics: Numerics) -> Outcome<Passed> {
    const SLICED: &str = "gpu sliced tiles";
    let graph = family.graph()?;
    let cases = Operands::under(numerics).into_iter().map(|kind| Ok((kind, kind.inputs(&graph)?)));
    let cases: Vec<(Operands, Inputs)> = cases.collect::<Outcome<_>>()?;
    let first = on_every_operand(&graph, &cases, device, numerics).await?;
    if !first.links.contains(SLICED) {
        return Ok(first);
    }
    let second = on_every_operand(&graph, &cases, &device.without(SLICED)?, numerics).await?;
    let links = [&first, &second].into_iter().flat_map(|passed| passed.links.split(", "));
    Ok(Passed {
        links: Vec::from_iter(IndexSet::<&str>::from_iter(links)).join(", "),
        error: first.error.max(second.error),
        share_of_bound: first.share_of_bound.max(second.share_of_bound),
    })
}

async fn on_every_operand(
    graph: &Graph,
    cases: &[(Operands, Inputs)],
    device: &Device,
    numerics: Numerics,
) -> Outcome<Passed> {
    let program = graph.compile_async(device, numerics).await?;
    let mut error = 0f64;
    let mut share_of_bound = 0f64;
    for (operands, inputs) in cases {
        let extent =
            if let Operands::Normal = operands { Extent::Outputs } else { Extent::Kernels };
        let check = program.check_as_far_as(extent, named(inputs)).await?;
        if !check.passed() {
            return Err(format!("on {operands:?} operands\n{check}").into());
        }
        share_of_bound = share_of_bound.max(check.share_of_bound());
        let errors = check.outputs().iter().map(|output| output.absolute / output.magnitude);
        error = errors.fold(error, f64::max);
    }
    Ok(Passed::new(&program, error, share_of_bound))
}

impl Passed {
    fn new(program: &Program, error: f64, share_of_bound: f64) -> Passed {
        Passed { links: links(program), error, share_of_bound }
    }
}

/// The links that a program's kernels run on.
fn links(program: &Program) -> String {
    let plan = program.plan();
    let links: IndexSet<&str> = plan.kernels().iter().map(|kernel| kernel.link()).collect();
    Vec::from_iter(links).join(", ")
}
