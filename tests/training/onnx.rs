//! What is trained in PyTorch's exports, which `scripts/onnx_fixtures.py` stored.

use super::{assert_refused, bits, device, fixture};
use crate::language::onnx::model::Model;
use gradloom::DType::{F16, F32};
use gradloom::files::read_tensors;
use gradloom::import::Onnx;
use gradloom::nn::Weights;
use gradloom::optim::Optimiser;
use gradloom::{Backend, Numerics, Parameter, Program, Result, Tensor, trace};

const TOLERANCE: f32 = 2e-6;

fn export(exporter: &str) -> Result<Onnx> {
    Onnx::open(fixture(exporter).with_extension("onnx"))
}

fn stored(exporter: &str, name: &str) -> Result<Tensor> {
    Ok(read_tensors(fixture("onnx"))?[&format!("{exporter}/{name}")].clone())
}

fn names(parameters: Vec<Parameter>) -> Vec<String> {
    parameters.iter().map(|parameter| parameter.name().into()).collect()
}

fn step_of_sgd(onnx: &Onnx, exporter: &str) -> Result<Program> {
    let x = stored(exporter, "x")?;
    let optimiser = Optimiser::sgd(0.1).build(onnx.weights())?;
    let step = trace(|t| {
        let y = onnx.call(t, [("x", t.constant(&x))]).get("y");
        optimiser.minimise((y * y).mean(..));
        t.output("y", y);
    })?;
    step.compile(&device(Backend::Cpu), Numerics::default())
}

fn greatest_distance(got: &[f32], wanted: &[f32]) -> f32 {
    assert_eq!(got.len(), wanted.len());
    got.iter().zip(wanted).map(|(got, wanted)| (got - wanted).abs()).max_by(f32::total_cmp).unwrap()
}

/// The greatest distance from PyTorch's output, after a step of SGD in each.
fn distance_after_a_step(onnx: &Onnx, exporter: &str) -> Result<f32> {
    let step = step_of_sgd(onnx, exporter)?;
    step.run([])?;
    let got = step.run([])?.get("y")?.to_vec::<f32>()?;
    Ok(greatest_distance(&got, &stored(exporter, "y")?.to_vec::<f32>()?))
}

#[test]
fn a_step_on_either_exporters_file_is_pytorchs() -> Result<()> {
    for exporter in ["dynamo", "torchscript", "dynamo_norms", "torchscript_norms"] {
        let distance = distance_after_a_step(&export(exporter)?, exporter)?;
        assert!(distance < TOLERANCE, "{exporter} is off by {distance}");
    }
    Ok(())
}

#[test]
fn parameters_that_dynamo_merged_or_dropped_get_their_names_and_pytorchs_step() -> Result<()> {
    let onnx = export("dynamo_equals")?;
    let distance = distance_after_a_step(&onnx, "dynamo_equals")?;
    assert!(distance < TOLERANCE, "it is off by {distance}");

    let onnx = export("dynamo_equals")?;
    let step = step_of_sgd(&onnx, "dynamo_equals")?;
    step.run([])?;
    let trained = names(onnx.weights().trainable());
    for name in [
        "encoder.layers.1.norm2.weight",
        "encoder.layers.1.linear1.bias",
        "encoder.layers.0.self_attn.out_proj.bias",
        "encoder.layers.1.self_attn.out_proj.weight",
        "tied.weight",
        "tied.bias",
        "twice.bias",
        "rms.weight",
        "convolution.bias",
        "second",
        "ones",
        "batch.running_var",
    ] {
        let got = onnx.weights().get(name)?.get()?.to_vec::<f32>()?;
        let wanted = stored("dynamo_equals", name)?.to_vec::<f32>()?;
        assert!(greatest_distance(&got, &wanted) < TOLERANCE, "{name}: {got:?}, not {wanted:?}");
        assert_eq!(trained.contains(&name.into()), !["ones", "batch.running_var"].contains(&name));
    }
    assert!(onnx.weights().get("twice.weight").is_err());
    Ok(())
}

#[test]
fn what_the_file_cannot_tell_apart_is_trained_only_on_request() -> Result<()> {
    let mut onnx = export("dynamo_doubtful")?;
    for cause in [
        "two layers on one input have become one",
        "does not show that all its readers shared it",
        "copy of \"head.weight\"",
    ] {
        let error = Optimiser::sgd(0.1).build(onnx.weights()).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("optimize=False"), "{error}");
        let name = error.split('"').nth(1).unwrap();
        match name {
            "left.weight" => onnx.weights().at("left").freeze()?,
            _ => onnx.make_trainable([name])?,
        }
    }
    Optimiser::sgd(0.1).build(onnx.weights()).map(drop)
}

#[test]
fn a_checkpoint_of_just_the_files_initializers_loads() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint.safetensors");
    let onnx = export("dynamo_equals")?;
    let file = std::fs::read(fixture("dynamo_equals").with_extension("onnx")).unwrap();
    // A tensor's name is its field 8, after its length.
    let is_stored = |one: &&Parameter| {
        let field = [&[8 << 3 | 2, one.name().len() as u8], one.name().as_bytes()].concat();
        !one.shape().is_empty() && file.windows(field.len()).any(|bytes| bytes == field)
    };
    let earlier = Weights::seeded(0);
    earlier.adopt(export("dynamo_equals")?.weights().all().iter().filter(is_stored))?;
    assert!(earlier.get("rms.weight").is_err() && earlier.get("convolution.bias").is_err());
    earlier.get("encoder.layers.0.norm1.weight")?.set(Tensor::full(F32, [8], 3.0)?)?;
    Optimiser::adamw(0.1).build(&earlier)?.save_checkpoint(&path)?;

    Optimiser::adamw(0.1).build(onnx.weights())?.load_checkpoint(&path)?;
    assert_eq!(onnx.weights().get("rms.weight")?.get()?.to_vec::<f32>()?, [3.0; 8]);
    Ok(())
}

#[test]
fn a_buffer_is_among_the_weights_and_is_trained_on_request() -> Result<()> {
    let mut onnx = export("dynamo")?;
    let mean = onnx.weights().get("mean")?;
    let before = mean.get()?.to_vec::<f32>()?;
    onnx.make_trainable(["mean"])?;
    assert!(distance_after_a_step(&onnx, "dynamo")? > TOLERANCE);
    assert_ne!(mean.get()?.to_vec::<f32>()?, before);
    Ok(())
}

#[test]
fn without_notes_only_names_and_masks_tell() -> Result<()> {
    let ones = Tensor::full(F32, [2], 1.0)?;
    let onnx = Model::new(17)
        .input("x", F32, "2")
        .initializer("onnx::Add_7", &Tensor::new(&[0.0, -100f32], [2])?)
        .initializer("onnx::Add_8", &Tensor::new(&[0.0, f32::MIN], [2])?)
        .initializer("half_mask", &Tensor::new(&[0.0, -65504f32], [2])?.cast(F16)?)
        .initializer("/block/Constant_3_output_0", &ones)
        .initializer("/block/Expand_output_0", &ones)
        .initializer("norm.running_var", &ones)
        .node("biased = Add(x, onnx::Add_7)", &[])
        .node("y = Add(biased, onnx::Add_8)", &[])
        .node("twice = Add(half_mask, half_mask)", &[])
        .output("y")
        .open()?;
    assert_eq!(names(onnx.weights().trainable()), ["onnx::Add_7", "/block/Expand_output_0"]);
    assert_eq!(onnx.weights().all().len(), 6);
    Ok(())
}

#[test]
fn a_checkpoint_in_which_all_with_an_axis_was_trained_opens() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint.safetensors");
    let earlier = Weights::seeded(0);
    earlier
        .adopt(export("dynamo")?.weights().all().iter().filter(|one| !one.shape().is_empty()))?;
    earlier.get("gain")?.set(Tensor::full(F32, [1], 3.0)?)?;
    Optimiser::adamw(0.1).accumulate(2).build(&earlier)?.save_checkpoint(&path)?;

    let onnx = export("dynamo")?;
    let mut wanted = bits(onnx.weights());
    wanted.extend(bits(&earlier));
    assert!(names(onnx.weights().trainable()).contains(&"temperature".into()));
    Optimiser::adamw(0.1).accumulate(2).build(onnx.weights())?.load_checkpoint(&path)?;
    assert_eq!(bits(onnx.weights()), wanted);
    onnx.weights().load(&path)?;

    // The state of any other parameter is still refused.
    onnx.weights().freeze_where(|one| one.name() == "gain")?;
    let frozen = Optimiser::adamw(0.1).accumulate(2).build(onnx.weights())?;
    assert_refused(frozen.load_checkpoint(&path), "/gain\" is in the file, but not in the model");
    Ok(())
}

#[test]
fn a_checkpoint_of_merged_initializers_sets_each_of_their_parts() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint.safetensors");
    let scale = Tensor::full(F32, [3], 3.0)?;
    for (exporter, parts) in [
        ("torchscript_norms", &["0.running_var", "2.weight"][..]),
        ("dynamo_norms", &["0.weight#statistic1"]),
    ] {
        let is_stored = |one: &&Parameter| {
            let name = one.name();
            name.starts_with(['1', 'o', 'v']) || ["0.weight", "0.bias"].contains(&name)
        };
        let earlier = Weights::seeded(0);
        earlier.adopt(export(exporter)?.weights().all().iter().filter(is_stored))?;
        earlier.get("0.weight")?.set(scale.clone())?;
        if exporter == "dynamo_norms" {
            earlier.freeze_where(|one| one.name().starts_with('0'))?;
        }
        Optimiser::adamw(0.1).build(&earlier)?.save_checkpoint(&path)?;

        let onnx = export(exporter)?;
        Optimiser::adamw(0.1).build(onnx.weights())?.load_checkpoint(&path)?;
        for name in parts {
            assert_eq!(onnx.weights().get(name)?.get()?.to_vec::<f32>()?, [3.0; 3], "{name}");
        }
    }
    Ok(())
}
