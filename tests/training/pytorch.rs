//! Agreement with PyTorch, whose weights, inputs and results `scripts/pytorch_fixtures.py` stored.

use super::{device, fixture};
use gradloom::files::read_tensors;
use gradloom::models::{Model, Tokens};
use gradloom::nn::{self, BatchNorm, Convolution, Linear, Rotary, TransformerBlock, Weights, loss};
use gradloom::optim::{Optimiser, Schedule};
use gradloom::{
    Attention, Backend, Conv, DType, Device, Function, Numerics, Pool, Result, Tensor, Value, grad,
    trace,
};
use std::collections::BTreeMap;

const BACKENDS: [Backend; 3] = [Backend::Reference, Backend::Cpu, Backend::Gpu];
const STEPS: usize = 20;

/// The tensors of one of the script's cases.
pub struct Case(pub BTreeMap<String, Tensor>);

impl Case {
    fn open(case: &str) -> Result<Case> {
        Case::open_in("results", case)
    }

    pub fn open_in(file: &str, case: &str) -> Result<Case> {
        let (all, prefix) = (read_tensors(fixture(file))?, format!("{case}/"));
        Ok(Case(
            all.into_iter()
                .filter_map(|(name, tensor)| Some((name.strip_prefix(&prefix)?.into(), tensor)))
                .collect(),
        ))
    }

    /// Trains on the batches of `x` and `y` in turn, and asserts that each loss is PyTorch's to
    /// 1e-4 of itself.
    fn follow(
        &self,
        losses: &str,
        device: &Device,
        optimiser: &Optimiser,
        loss: impl for<'t> FnOnce(Value<'t>, Value<'t>) -> Value<'t>,
    ) -> Result<()> {
        let graph = trace(|t| {
            let number = t.input("batch", DType::I32, []);
            let [x, y] = ["x", "y"].map(|name| t.constant(&self.0[name]).take(0, number));
            let loss = loss(x, y);
            optimiser.minimise(loss);
            t.output("loss", loss);
        })?;
        let (program, wanted) =
            (graph.compile(device, Numerics::default())?, self.0[losses].to_vec::<f32>()?);
        assert_eq!(wanted.len(), STEPS);
        for (step, wanted) in wanted.into_iter().enumerate() {
            let batch = Tensor::scalar((step % self.0["x"].shape()[0]) as i32);
            let got: f32 = program.run([("batch", &batch)])?.scalar("loss")?;
            assert!(
                (got / wanted - 1.0).abs() <= 1e-4,
                "{losses} on {device}: step {step} gives {got}, not {wanted}"
            );
        }
        Ok(())
    }

    /// Asserts that each element is PyTorch's to 2e-5 of the largest.
    pub fn assert_has(&self, name: &str, got: &Tensor, device: &Device) -> Result<()> {
        let wanted = &self.0[name];
        assert_eq!((got.dtype(), got.shape()), (wanted.dtype(), wanted.shape()), "{name}");
        let (got, wanted) =
            (got.cast(DType::F32)?.to_vec::<f32>()?, wanted.cast(DType::F32)?.to_vec::<f32>()?);
        let allowed = 2e-5 * wanted.iter().fold(0.0, |largest, value| value.abs().max(largest));
        let agree = got.iter().zip(&wanted).all(|(got, wanted)| (got - wanted).abs() <= allowed);
        assert!(agree, "{name} on {device} is\n{got:?}, not\n{wanted:?}");
        Ok(())
    }
}

#[test]
fn twenty_steps_of_gpt2_follow_pytorch() -> Result<()> {
    let config = concat!(
        r#"{"model_type": "gpt2", "vocab_size": 32, "n_positions": 12, "n_embd": 16, "#,
        r#""n_layer": 2, "n_head": 2}"#,
    );
    for device in BACKENDS.map(device) {
        let model = Model::seeded(config, 0)?;
        // PyTorch stored the table of tokens under the name of the head that is tied to it.
        model.weights().load(fixture("gpt2"))?;
        let optimiser = Optimiser::adamw(1e-2).weight_decay(0.1).build(model.weights())?;
        Case::open("gpt2")?.follow("losses", &device, &optimiser, |x, y| {
            loss::cross_entropy(model.forward(Tokens::new(x)), y)
        })?;
    }
    Ok(())
}

struct Cnn {
    convolutions: [Convolution; 2],
    norms: [BatchNorm; 2],
    head: Linear,
}

impl Cnn {
    fn new(weights: &Weights) -> Result<Cnn> {
        let convolution = |number: usize, inputs| {
            Convolution::without_bias(
                &weights.at(number),
                inputs,
                2 * inputs,
                [3, 3],
                Conv::new().padding([1]),
            )
        };
        Ok(Cnn {
            convolutions: [convolution(0, 2)?, convolution(4, 4)?],
            norms: [BatchNorm::new(&weights.at(1), 4)?, BatchNorm::new(&weights.at(5), 8)?],
            head: Linear::new(&weights.at(9), 32, 5)?,
        })
    }

    fn forward<'t>(&self, x: Value<'t>) -> Value<'t> {
        let stage = |number: usize, x| {
            self.norms[number].forward(self.convolutions[number].forward(x)).relu()
        };
        let pool = || Pool::new([2, 2]);
        self.head.forward(stage(1, stage(0, x).max_pool(pool())).average_pool(pool()).flatten(1))
    }
}

#[test]
fn twenty_steps_of_a_cnn_with_batch_norm_follow_pytorch_and_then_infer_as_it_does() -> Result<()> {
    let case = Case::open("cnn")?;
    for device in BACKENDS.map(device) {
        let weights = Weights::seeded(0);
        let cnn = Cnn::new(&weights)?;
        weights.load(fixture("cnn"))?;
        case.follow("losses", &device, &Optimiser::adamw(1e-2).build(&weights)?, |x, y| {
            loss::cross_entropy(x.tracer().training(&weights, || cnn.forward(x)), y)
        })?;
        let infer = Function::new(&device, Numerics::default(), |t, inputs| {
            t.output("logits", cnn.forward(inputs.get("x").at(0, 0)));
        });
        case.assert_has("inference", infer.run([("x", &case.0["x"])])?.get("logits")?, &device)?;
    }
    Ok(())
}

#[test]
fn a_saved_state_dict_has_pytorchs_names_types_and_bytes() -> Result<()> {
    let (weights, folder) = (Weights::seeded(0).at("backbone"), tempfile::tempdir().unwrap());
    Cnn::new(&weights)?;
    weights.load(fixture("cnn"))?;
    weights.save(folder.path().join("saved"))?;
    let [saved, original] = [folder.path().join("saved"), fixture("cnn")].map(|path| {
        let parts = |(name, tensor): (_, Tensor)| {
            (name, tensor.dtype(), tensor.shape().to_vec(), tensor.to_bytes().unwrap())
        };
        Vec::from_iter(read_tensors(path).unwrap().into_iter().map(parts))
    });
    assert_eq!(saved, original);
    Ok(())
}

#[test]
fn each_optimiser_and_schedule_follows_pytorch() -> Result<()> {
    let optimisers = [
        ("sgd", Optimiser::sgd(0.1)),
        ("momentum", Optimiser::sgd(0.1).momentum(0.9).weight_decay(0.1)),
        ("nesterov", Optimiser::sgd(0.1).momentum(0.8).nesterov()),
        ("adam", Optimiser::adam(0.05).betas(0.8, 0.95).epsilon(1e-2).weight_decay(0.1)),
        (
            "decay_where",
            Optimiser::adamw(0.05).weight_decay(0.5).decay_where(|one| one.name() == "weight"),
        ),
        ("clip", Optimiser::sgd(0.1).clip_norm(1.0)),
        ("linear", Optimiser::sgd(Schedule::linear(0.2, 0.02, 12))),
        ("warm_cosine", Optimiser::sgd(Schedule::cosine(0.2, 0.01, STEPS - 4).warm_up(4))),
        (
            "accumulate",
            Optimiser::adamw(Schedule::stairs(0.1, 0.5, 3)).clip_norm(0.5).accumulate(2),
        ),
    ];
    let case = Case::open("optimisers")?;
    for device in BACKENDS.map(device) {
        for (name, options) in optimisers.clone() {
            let weights = Weights::seeded(0);
            let linear = Linear::new(&weights, 4, 3)?;
            weights.load(fixture("linear"))?;
            case.follow(&format!("{name}/losses"), &device, &options.build(&weights)?, |x, y| {
                loss::squared_error(linear.forward(x), y)
            })?;
            for parameter in weights.all() {
                case.assert_has(
                    &format!("{name}/{}", parameter.name()),
                    &parameter.get()?,
                    &device,
                )?;
            }
        }
    }
    Ok(())
}

#[test]
fn each_layer_and_loss_has_pytorchs_values_and_gradients() -> Result<()> {
    let (case, weights) = (Case::open("layers")?, Weights::seeded(0));
    let linear = Linear::new(&weights.at("linear"), 8, 3)?;
    let embedding = nn::Embedding::new(&weights.at("embedding"), 8, 4)?;
    let convolution_1d =
        Convolution::new(&weights.at("convolution_1d"), 5, 2, [3], Conv::new().dilation([2]))?;
    let options = Conv::new().stride([2]).padding([1]).groups(2);
    let convolution_2d = Convolution::new(&weights.at("convolution_2d"), 4, 6, [3, 2], options)?;
    let layer_norm = nn::LayerNorm::new(&weights.at("layer_norm"), 8)?.epsilon(0.1);
    let rms_norm = nn::RmsNorm::new(&weights.at("rms_norm"), 8)?;
    let group_norm = nn::GroupNorm::new(&weights.at("group_norm"), 2, 4)?;
    let batch_norm = BatchNorm::new(&weights.at("batch_norm"), 5)?.momentum(0.3);
    let attention = nn::MultiHeadAttention::new(&weights.at("attention"), 8, 2)?;
    let block = TransformerBlock::new(&weights.at("block"), 8, 2, 12)?;
    let norms_last = TransformerBlock::new(&weights.at("norms_last"), 8, 2, 12)?
        .norms_last()
        .activation(|x| x.relu());

    let inputs = ["x", "images", "memory", "targets", "ids"].map(|name| (name, &case.0[name]));
    let graph = trace(|t| {
        let [x, images, memory, targets, ids] =
            inputs.map(|(name, one)| t.input(name, one.dtype(), one.shape()));
        let (all, causal) = (Attention::new(), Attention::new().causal());
        let results = [
            ("linear", linear.forward(x)),
            ("embedding", embedding.forward(ids)),
            ("convolution_1d", convolution_1d.forward(x)),
            ("convolution_2d", convolution_2d.forward(images)),
            ("layer_norm", layer_norm.forward(x)),
            ("rms_norm", rms_norm.forward(x)),
            ("group_norm", group_norm.forward(images)),
            (
                "batch_norm",
                t.training(&weights, || batch_norm.forward(x) + batch_norm.forward(targets)),
            ),
            ("attention", attention.forward(x, causal)),
            ("across", attention.across(x, memory, all)),
            ("rotary_attention", attention.clone().rotary(Rotary::new(4, 100.0)).forward(x, all)),
            ("rotary", Rotary::new(6, 100.0).forward(x, t.arange(5) + 7)),
            ("block", block.forward(x, causal)),
            ("norms_last", norms_last.forward(x, all)),
            ("cross_entropy", loss::cross_entropy(x, ids.greater(2).select(ids, -100))),
            ("binary_cross_entropy", loss::binary_cross_entropy_with_logits(x, targets)),
            ("squared_error", loss::squared_error(x, targets)),
            ("absolute_error", loss::absolute_error(x, targets)),
            ("huber", loss::huber(x, targets, 0.7)),
        ];
        let total = t.stack(&results.map(|(_, result)| result.sin().sum(..)), 0).sum(..);
        let trainable = weights.trainable();
        let sources = trainable
            .iter()
            .map(|one| (one.name(), t.parameter(one)))
            .chain([("x", x), ("images", images)]);
        let (names, sources): (Vec<_>, Vec<_>) = sources.unzip();
        results.into_iter().for_each(|(name, result)| t.output(name, result));
        names
            .iter()
            .zip(grad(total, sources))
            .for_each(|(name, slope)| t.output(&format!("gradient/{name}"), slope));
    })?;

    let buffers = ["running_mean", "running_var", "num_batches_tracked"]
        .map(|name| format!("batch_norm.{name}"));
    assert_eq!(
        inputs.len() + graph.outputs().count() + buffers.len(),
        case.0.len(),
        "a result is not compared"
    );
    // The ops have tests of their own on the GPU, where a software driver needs half a minute to
    // compile these.
    for device in [Backend::Reference, Backend::Cpu].map(device) {
        weights.load(fixture("layers"))?;
        for (name, output) in graph.compile(&device, Numerics::default())?.run(inputs)?.iter() {
            case.assert_has(name, output, &device)?;
        }
        for name in &buffers {
            case.assert_has(name, &weights.get(name)?.get()?, &device)?;
        }
    }
    Ok(())
}
