//! `bench`: timing a model, or rows of the suite.

use crate::ablation::{Ablation, ablate};
use crate::arguments::{Bench, Options};
use crate::inputs::{Inputs, named};
use crate::model::Model;
use crate::{Outcome, note, say};
use gradloom::suite::{Compared, Lengths, Memory, ROWS, Timing, block, measurements, time_runs};
use gradloom::{Plan, Processor, Profile};
use serde::Serialize;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// What can be timed.
#[derive(Clone, PartialEq)]
pub enum Subject {
    Row(&'static str),
    /// One model at every length, which is timed only if it is named.
    Lengths,
    Model(PathBuf),
}

impl Subject {
    /// A row's name wins over a file's, which can be written `./NAME`.
    pub fn parse(word: &str) -> Result<Subject, String> {
        if let Some(row) = ROWS.iter().find(|row| row.name == word) {
            Ok(Subject::Row(row.name))
        } else if word == Lengths::NAME {
            Ok(Subject::Lengths)
        } else if word.contains(['/', '.']) || Path::new(word).exists() {
            Ok(Subject::Model(word.into()))
        } else {
            Err(format!("there is no such row, file or folder\n\n{}", list_of_rows()))
        }
    }
}

pub fn list_of_rows() -> String {
    let rows = Vec::from_iter(ROWS.iter().map(|row| row.name)).join(", ");
    format!("Rows: {rows}\n\nAlone: {}", Lengths::NAME)
}

pub fn bench(request: &Bench, options: &Options) -> Outcome {
    match &request.subjects[..] {
        [Subject::Model(path)] => model(path, request, options),
        [Subject::Lengths] => lengths(request, options),
        _ => rows(request, options),
    }
}

#[derive(Serialize)]
struct ModelTiming {
    name: String,
    median_ms: f64,
    runs: usize,
    /// From opening the device and the model until the first run's results are on the host.
    first_ms: f64,
    kernels: usize,
    host_kernels: usize,
    dispatches: usize,
    planned_bytes: usize,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "measurements")]
    profile: Option<Profile>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ablations: Vec<Ablation>,
}

fn model(path: &Path, request: &Bench, options: &Options) -> Outcome {
    let Bench { sample, output, .. } = request;
    let began = Instant::now();
    let (device, (graph, inputs)) = options.device_during(|| {
        let mut model = Model::open_sparing(path, &sample.input, output.as_deref())?;
        tracing::debug!("opened the model in {:.2?}", began.elapsed());
        let traced = model.pass_or_step(sample, request.train, options)?;
        tracing::debug!("traced it after {:.2?}", began.elapsed());
        Ok(traced)
    })?;
    note(format!("timing {device}"));
    let program = graph.compile(&device, options.numerics)?;
    tracing::debug!("compiled it after {:.2?}", began.elapsed());
    let inputs = (inputs.into_iter())
        .map(|(name, tensor)| Ok((name, device.upload(&tensor)?)))
        .collect::<Outcome<Inputs>>()?;
    let outputs = program.run(named(&inputs))?;
    outputs.download()?;
    let first_ms = began.elapsed().as_secs_f64() * 1e3;
    tracing::debug!("had the first result after {first_ms:.0}ms");
    if let Some(file) = output {
        crate::tensors::write(file, &outputs)?;
    }
    drop(outputs);

    let steady = block(time_runs(&program, &inputs))?;
    let profile = request.profile.then(|| program.profile(named(&inputs))).transpose()?;
    profile.iter().for_each(note);
    let plan = program.plan();
    let ablations = match request.ablate {
        true => ablate(&graph, program, &inputs, &device, options.numerics)?,
        false => Vec::new(),
    };
    let timing = ModelTiming {
        name: path.display().to_string(),
        median_ms: steady.median_ms,
        runs: steady.runs,
        first_ms,
        kernels: plan.kernels().len(),
        host_kernels: host_kernels(&plan),
        dispatches: steady.dispatches,
        planned_bytes: plan.peak_bytes(),
        profile,
        ablations,
    };
    if request.json {
        return say(serde_json::to_string_pretty(&[timing])?);
    }
    let work = if request.train { "steps" } else { "runs" };
    say(format!("median        {:.3} ms, of {} {work}", timing.median_ms, timing.runs))?;
    say(format!("first result  {:.2} s", first_ms / 1e3))?;
    say(format!("kernels       {}, with {} on the host", timing.kernels, timing.host_kernels))?;
    say(format!("peak memory   {:.1} MiB", mebibytes(timing.planned_bytes)))?;
    timing.ablations.iter().try_for_each(|&Ablation { without, slowdown, planned_bytes }| {
        let memory = mebibytes(planned_bytes);
        say(format!("without {without:13}{slowdown:.2} times as long, in {memory:.1} MiB"))
    })
}

fn lengths(request: &Bench, options: &Options) -> Outcome {
    let lengths = Lengths::measure(&Lengths::minilm(), || options.device(), options.numerics)?;
    if request.json {
        return say(serde_json::to_string_pretty(&[lengths])?);
    }
    let Lengths { longest, shaders, pass_seconds, peak, alone, in_the_end, compared } = lengths;
    say(format!("shaders       {shaders}, for the lengths from 1 to {longest}"))?;
    for (number, seconds) in (1..).zip(pass_seconds) {
        say(format!("pass {number}        {seconds:.2} s"))?;
    }
    let sides =
        |memory: Memory| [memory.gpu, memory.host].map(|bytes| Some(mebibytes(bytes? as usize)));
    let [peak, alone, in_the_end] = [peak, alone, in_the_end].map(sides);
    for (side, name) in ["GPU memory", "host memory"].into_iter().enumerate() {
        if let [Some(peak), Some(alone), Some(end)] = [peak[side], alone[side], in_the_end[side]] {
            say(format!(
                "{name:14}{peak:.0} MiB in pass 1, {:.2} times the longest alone; {end:.0} MiB in the end",
                peak / alone
            ))?;
        }
    }
    compared.iter().try_for_each(|&Compared { length, shared_ms, own_ms }| {
        say(format!(
            "length {length:<7}{shared_ms:.3} ms shared, {own_ms:.3} ms with its own shaders"
        ))
    })
}

fn mebibytes(bytes: usize) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

pub fn host_kernels(plan: &Plan) -> usize {
    plan.kernels().iter().filter(|kernel| kernel.processor() != Processor::Gpu).count()
}

fn rows(request: &Bench, options: &Options) -> Outcome {
    let &Bench { ref subjects, json: as_json, profile: profiles, .. } = request;
    let device = options.device()?;
    let checker = options.without_thresholds(&device)?;
    note(format!("timing {device}"));
    let mut timings = Vec::new();
    let mut failures = Vec::new();
    for row in
        ROWS.iter().filter(|row| subjects.is_empty() || subjects.contains(&Subject::Row(row.name)))
    {
        match block(row.time(&device, &checker, options.numerics, profiles)) {
            Ok(timing) => {
                let line = line(&timing, timings.first());
                if as_json {
                    note(line)
                } else {
                    say(line)?
                }
                timing.profile.iter().for_each(|profile| note(format!("{profile}\n")));
                timings.push(timing);
            }
            // The other rows may still be worth their time.
            Err(cause) => {
                note(format!("{}: {cause}", row.name));
                failures.push(row.name);
            }
        }
    }
    if as_json {
        say(serde_json::to_string_pretty(&timings)?)?;
    }
    if failures.is_empty() {
        Ok(())
    } else {
        Err(format!("these rows failed: {}", failures.join(", ")).into())
    }
}

/// A rate of bytes is also given as a share of `copy`'s, if that was the first row.
fn line(timing: &Timing, first: Option<&Timing>) -> String {
    let Timing { name, median_ms, rate, unit, dispatches, stages_ms, .. } = timing;
    let copy = first.filter(|first| first.name == "copy" && first.unit == *unit);
    let share = copy.map(|copy| format!("{:5.0}% of copy", 100.0 * rate / copy.rate));
    let stages = stages_ms.map(|[up, run, down]| {
        format!("  upload {up:.3}, compute {run:.3}, readback {down:.3} ms")
    });
    let more = share.or(stages).unwrap_or_default();
    format!("{name:34}{median_ms:10.3} ms {rate:11.2} {unit:8}{dispatches:5} dispatches{more}")
}
