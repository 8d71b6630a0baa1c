//! What is trained in PyTorch's exports, which `scripts/onnx_fixtures.py` stored.

use super::{assert_refused, bits, device, fixture};
use crate::language::onnx::model::Model;
use gradloom::DType::{F16, F32};
use gradloom::files::read_tensors;
use gradloom::import::Onnx;
use gradloom::nn::Weights;
use gradloom::optim::Optimiser;
use gradloom::{Backend, Numerics, Parameter, Result, Tensor, trace};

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

/// The greatest distance from PyTorch's output, after a step of SGD in each.
fn distance_after_a_step(onnx: &Onnx, exporter: &str) -> Result<f32> {
    let x = stored(exporter, "x")?;
    let optimiser = Optimiser::sgd(0.1).build(onnx.weights())?;
    let step = trace(|t| {
        let y = onnx.call(t, [("x", t.constant(&x))]).get("y");
        optimiser.minimise((y * y).mean(..));
        t.output("y", y);
    })?;
    let step = step.compile(&device(Backend::Cpu), Numerics::default())?;
    step.run([])?;
    let got = step.run([])?.get("y")?.to_vec::<f32>()?;
    let wanted = stored(exporter, "y")?.to_vec::<f32>()?;
    Ok(got
        .iter()
        .zip(wanted)
        .map(|(got, wanted)| (got - wanted).abs())
        .max_by(f32::total_cmp)
        .unwrap())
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
