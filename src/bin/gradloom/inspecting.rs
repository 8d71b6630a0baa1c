//! `explain`, `emit`, `profile` and `devices`.

use crate::arguments::{Code, Options, Report, Sample, Times};
use crate::inputs::named;
use crate::memory::Memory;
use crate::model::Model;
use crate::{Outcome, say};
use gradloom::files::write_tensors;
use gradloom::{Device, Target};
use std::path::Path;

pub fn explain(
    model: &Path,
    sample: &Sample,
    trains: bool,
    format: Report,
    options: &Options,
) -> Outcome {
    let mut opened = Model::open(model)?.0;
    let (graph, _) = opened.pass_or_step(sample, trains, options)?;
    let plan = match options.target() {
        Some(target) => graph.plan(target, options.numerics)?,
        None => options.device()?.plan(&graph, options.numerics)?,
    };
    let memory = Memory::of(&opened, &graph, &plan)?;
    say(match format {
        Report::Text => {
            memory.map_or(String::new(), |memory| format!("{memory}\n")) + &plan.to_string()
        }
        Report::Json => {
            let mut report: serde_json::Value = serde_json::from_str(&plan.to_json())?;
            memory.into_iter().for_each(|memory| report["memory"] = serde_json::json!(memory));
            format!("{report:#}")
        }
        Report::Dot => plan.to_dot(),
        Report::Html => plan.to_html(&model.to_string_lossy()),
    })
}

pub fn emit(
    model: &Path,
    sample: &Sample,
    format: Code,
    weights: Option<&Path>,
    options: &Options,
) -> Outcome {
    let graph = Model::open_sparing(model, &sample.input, weights)?.exported(sample)?;
    let plan = || graph.plan(options.target().unwrap_or(Target::WebGpu), options.numerics);
    let code = match format {
        Code::Wgsl => plan()?.to_wgsl(),
        Code::Ir => plan()?.to_ir(),
        Code::Stablehlo => graph.to_stablehlo()?,
    };
    if let Some(file) = weights {
        write_tensors(file, graph.weights()?.iter().map(|(name, tensor)| (&**name, tensor)))?;
    }
    say(code)
}

pub fn profile(
    model: &Path,
    sample: &Sample,
    trains: bool,
    format: Times,
    options: &Options,
) -> Outcome {
    let (graph, inputs) = Model::open(model)?.0.pass_or_step(sample, trains, options)?;
    let profile = graph.compile(&options.device()?, options.numerics)?.profile(named(&inputs))?;
    say(match format {
        Times::Text => profile.to_string(),
        Times::Json => profile.to_json(),
        Times::Html => profile.to_html(&model.to_string_lossy()),
        Times::Perfetto => profile.to_perfetto(),
    })
}

pub fn devices(options: &Options) -> Outcome {
    let adapters = Device::adapters();
    if adapters.is_empty() {
        say("no GPU adapter")?;
    }
    for (number, adapter) in adapters.iter().enumerate() {
        say(format!("adapter {number}: {adapter}"))?;
        let opened = options.builder().backend(options.backend()).adapter(number).open();
        let lines = opened.map_or_else(|error| vec![error.to_string()], |own| own.findings());
        lines.iter().try_for_each(|line| say(format!("  {line}")))?;
    }
    say(format!("links: {}", Device::links().join(", ")))?;
    let device = options.device()?;
    say(format!("in use: {device}"))?;
    device.profile_lines().iter().try_for_each(|line| say(format!("  {line}")))
}
