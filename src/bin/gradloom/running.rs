//! `run` and `grad`.

use crate::Outcome;
use crate::arguments::{Job, Options};
use crate::inputs::{Inputs, named};
use crate::model::Model;
use crate::sparing::real_path;
use crate::tensors::{self, Given};
use gradloom::{Device, Error, Graph, Outputs, Value, trace};
use indexmap::{IndexMap, IndexSet};

pub fn run(job: &Job, options: &Options) -> Outcome {
    let given = Given::read(&job.input)?;
    let (device, (graph, inputs, model)) = options.device_during(|| {
        let mut model = open(job)?;
        adapt(&mut model, job)?;
        let inputs = given.fitted(&model.required_inputs())?;
        Ok((model.graph(&inputs)?, inputs, model))
    })?;
    match (graph, model) {
        #[cfg(feature = "onnx")]
        (Err(_), Model::Onnx(onnx)) => {
            let function = onnx.function(&device, options.numerics);
            write_outputs(job, || function.run(named(&inputs)), || Ok(()))
        }
        (graph, model) => {
            drop(model);
            execute(&graph?, &inputs, job, &device, options)
        }
    }
}

pub fn grad(job: &Job, wrt: &[String], options: &Options) -> Outcome {
    let given = Given::read(&job.input)?;
    let (device, (graph, inputs)) = options.device_during(|| {
        let mut model = open(job)?;
        let inputs = given.fitted(&model.required_inputs())?;
        model.make_trainable(wrt)?;
        adapt(&mut model, job)?;
        let pass = model.graph(&inputs)?.or_else(|_| model.graph_of_one_run(&inputs, options))?;
        Ok((gradients(&pass, wrt)?, inputs))
    })?;
    execute(&graph, &inputs, job, &device, options)
}

fn open(job: &Job) -> Outcome<Model> {
    Model::open_sparing(&job.model, &job.input, Some(&job.output))
}

/// Puts any adapter on the model, unless the output would replace it.
fn adapt(model: &mut Model, job: &Job) -> Outcome {
    let Some(saved) = job.adaptation.open()? else { return Ok(()) };
    let Model::Checkpoint(model, ..) = model else {
        return Err(format!("{}: --lora needs a checkpoint", job.model.display()).into());
    };
    if saved.files().iter().any(|file| real_path(file) == real_path(&job.output)) {
        let output = job.output.display();
        return Err(format!("{output}: this is one of the adapter's files; choose another").into());
    }
    *model = model.with_adapter(&saved)?;
    Ok(())
}

fn execute(
    graph: &Graph,
    inputs: &Inputs,
    job: &Job,
    device: &Device,
    options: &Options,
) -> Outcome {
    tensors::check_room(&job.output, graph.outputs().count())?;
    let program = graph.compile(device, options.numerics)?;
    let first_values =
        graph.parameters().map(|parameter| parameter.get()).collect::<Result<Vec<_>, _>>()?;
    let restore =
        || graph.parameters().zip(first_values).try_for_each(|(own, value)| own.set(value));
    write_outputs(job, || program.run(named(inputs)), restore)
}

/// Writes what `run` gives. `restore` undoes its updates, should it have to run again.
fn write_outputs(
    job: &Job,
    run: impl Fn() -> gradloom::Result<Outputs>,
    restore: impl FnOnce() -> gradloom::Result<()>,
) -> Outcome {
    let download = || run().and_then(|outputs| outputs.download().cloned());
    let outputs = match download() {
        // The GPU took the results with it, but the host has all that they were made from.
        Err(Error::Lost(_)) => {
            restore()?;
            download()?
        }
        outputs => outputs?,
    };
    tensors::write(&job.output, &outputs)
}

/// The graph of the gradients of the sum of `graph`'s first output, each under the name of its
/// input or parameter.
fn gradients(graph: &Graph, wrt: &[String]) -> Outcome<Graph> {
    let (first, dtype, _) = graph.outputs().next().ok_or("the model has no output")?;
    if !dtype.is_float() {
        return Err(
            format!("the first output, {first:?}, is {dtype}, which has no gradient").into()
        );
    }
    let parameters = graph.parameters().map(|parameter| (parameter.name(), parameter.dtype()));
    let leaves: IndexMap<&str, _> =
        parameters.chain(graph.inputs().map(|(name, dtype, _)| (name, dtype))).collect();
    let wrt: IndexSet<&str> = wrt.iter().map(|name| &**name).collect();
    for name in &wrt {
        match leaves.get(name) {
            Some(dtype) if dtype.is_float() => {}
            Some(dtype) => return Err(format!("{name:?} is {dtype}, which has no gradient").into()),
            None => return Err(format!("the model has no input or weight called {name:?}").into()),
        }
    }
    Ok(trace(|t| {
        let inputs: Vec<_> = graph
            .inputs()
            .map(|(name, dtype, shape)| (name, t.input(name, dtype, shape)))
            .collect();
        let weights =
            graph.parameters().map(|parameter| (parameter.name(), t.parameter(parameter)));
        let values: IndexMap<&str, Value<'_>> = weights.chain(inputs.iter().copied()).collect();
        let sources: Vec<Value<'_>> = wrt.iter().map(|name| values[name]).collect();
        let total = t.call(graph, inputs).get(first).sum(..);
        for (name, gradient) in wrt.iter().zip(gradloom::grad(total, &sources)) {
            t.output(name, gradient);
        }
    })?)
}
