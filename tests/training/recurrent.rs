//! `Lstm` and `Gru`, against what `scripts/recurrent_fixtures.py` stored of PyTorch's.

use super::pytorch::Case;
use super::{assert_refused, device, fixture, values};
use gradloom::DType::{F32, I32};
use gradloom::nn::{Gru, Lstm, Recurrence, Weights};
use gradloom::{Backend, Device, Function, Numerics, Result, Tensor, Value, grad, trace};

const INPUTS: usize = 2;
const HIDDEN: usize = 3;

/// The script's four layers, with its weights.
struct Layers {
    weights: Weights,
    plain_lstm: Lstm,
    stacked_lstm: Lstm,
    plain_gru: Gru,
    stacked_gru: Gru,
}

impl Layers {
    fn load() -> Result<Layers> {
        let weights = Weights::seeded(0);
        let plain = Recurrence::new().without_bias();
        let stacked = Recurrence::new().layers(2).bidirectional();
        let layers = Layers {
            plain_lstm: Lstm::new(&weights.at("plain_lstm"), INPUTS, HIDDEN, plain)?,
            stacked_lstm: Lstm::new(&weights.at("stacked_lstm"), INPUTS, HIDDEN, stacked)?,
            plain_gru: Gru::new(&weights.at("plain_gru"), INPUTS, HIDDEN, plain)?,
            stacked_gru: Gru::new(&weights.at("stacked_gru"), INPUTS, HIDDEN, stacked)?,
            weights,
        };
        layers.weights.load(fixture("recurrent"))?;
        Ok(layers)
    }

    /// The outputs, and then each part of the last state.
    fn forward<'t>(&self, name: &str, input: impl Fn(&str) -> Value<'t>) -> Vec<Value<'t>> {
        let of_lstm = |(outputs, [hidden, cell]): (_, [_; 2])| vec![outputs, hidden, cell];
        let of_gru = |(outputs, hidden)| vec![outputs, hidden];
        let x = input("x");
        match name {
            "plain_lstm" => of_lstm(self.plain_lstm.forward(x, None)),
            "plain_gru" => of_gru(self.plain_gru.forward(x, None)),
            "stacked_lstm" => {
                let start = [input("first_hidden"), input("first_cell")];
                of_lstm(self.stacked_lstm.forward_from(x, Some(input("lengths")), start))
            }
            _ => {
                let start = input("first_hidden");
                of_gru(self.stacked_gru.forward_from(x, Some(input("lengths")), start))
            }
        }
    }

    /// Asserts that the layer called `name` gives every result and gradient of `case`.
    fn assert_follows(&self, name: &str, case: &Case, device: &Device) -> Result<()> {
        let names = ["x", "first_hidden", "first_cell", "lengths"];
        let inputs = Vec::from_iter(names.iter().filter_map(|&own| Some((own, case.0.get(own)?))));
        let function = Function::new(device, Numerics::default(), |t, inputs| {
            let results = self.forward(name, |own| inputs.get(own));
            let sines = Vec::from_iter(results.iter().map(|result| result.sin().sum(..)));
            let total = t.stack(&sines, 0).sum(..);
            for (own, &result) in ["outputs", "hidden", "cell"].iter().zip(&results) {
                t.output(own, result);
            }
            let parameters = self.weights.at(name).trainable();
            let weights =
                parameters.iter().map(|one| (&one.name()[name.len() + 1..], t.parameter(one)));
            let floats = inputs.iter().filter(|(_, input)| input.dtype() == F32);
            let (names, sources): (Vec<_>, Vec<_>) = weights.chain(floats).unzip();
            for (own, gradient) in names.iter().zip(grad(total, sources)) {
                t.output(&format!("gradient/{own}"), gradient);
            }
        });
        let outputs = function.run(inputs.iter().copied())?;
        assert_eq!(inputs.len() + outputs.iter().count(), case.0.len(), "one is not compared");
        outputs.iter().try_for_each(|(own, output)| case.assert_has(own, output, device))
    }
}

#[test]
fn each_has_pytorchs_names_values_and_gradients() -> Result<()> {
    let layers = Layers::load()?;
    for name in ["plain_lstm", "stacked_lstm", "plain_gru", "stacked_gru"] {
        let case = Case::open_in("recurrent_results", name)?;
        for device in [Backend::Reference, Backend::Cpu].map(device) {
            layers.assert_follows(name, &case, &device)?;
        }
    }
    // A software driver is slow to compile, so the GPU gets the smallest.
    let case = Case::open_in("recurrent_results", "plain_gru")?;
    layers.assert_follows("plain_gru", &case, &device(Backend::Gpu))
}

#[test]
fn a_nan_in_the_padding_changes_no_value_and_no_gradient() -> Result<()> {
    let mut case = Case::open_in("recurrent_results", "stacked_lstm")?;
    let shape = case.0["x"].shape().to_vec();
    let mut x = case.0["x"].to_vec::<f32>()?;
    for (sequence, length) in
        x.chunks_mut(shape[1] * INPUTS).zip(case.0["lengths"].to_vec::<i64>()?)
    {
        sequence[length as usize * INPUTS..].fill(f32::NAN);
    }
    case.0.insert("x".into(), Tensor::new(&x, shape)?);
    Layers::load()?.assert_follows("stacked_lstm", &case, &device(Backend::Cpu))
}

#[test]
fn an_empty_sequence_keeps_its_state_and_a_length_out_of_range_fails_the_run() -> Result<()> {
    let gru = Gru::new(&Weights::seeded(0), INPUTS, HIDDEN, Recurrence::new().bidirectional())?;
    let function = Function::new(&Device::reference(), Numerics::Exact, |t, inputs| {
        let start = t.full(F32, [2, 1, HIDDEN], 0.5);
        let (outputs, last) = gru.forward_from(inputs.get("x"), Some(inputs.get("lengths")), start);
        t.output("outputs", outputs);
        t.output("last", last);
    });
    let run = |steps: usize, length: i32| {
        let x = Tensor::normal([1, steps, INPUTS], 1.0, 0)?;
        function.run([("x", &x), ("lengths", &Tensor::new(&[length], [1])?)])
    };
    for steps in [0, 2] {
        let results = run(steps, 0)?;
        assert_eq!(results.get("outputs")?.to_vec::<f32>()?, vec![0.0; steps * 2 * HIDDEN]);
        assert_eq!(results.get("last")?.to_vec::<f32>()?, [0.5; 2 * HIDDEN]);
    }
    assert_refused(run(2, 3), "a sequence's length is outside 0 to 2: found 3");
    assert_refused(run(2, -1), "found -1");
    Ok(())
}

#[test]
fn dropout_acts_only_between_layers_and_only_in_training() -> Result<()> {
    let weights = Weights::seeded(0);
    let gru = Gru::new(&weights, INPUTS, 16, Recurrence::new().layers(2).dropout(0.5))?;
    let x = Tensor::normal([2, 3, INPUTS], 1.0, 0)?;
    let graph = trace(|t| {
        let forward = || gru.forward(t.constant(&x), None);
        let ((_, inferred), (outputs, trained)) = (forward(), t.training(&weights, forward));
        t.output("change", (trained - inferred).abs().max([1, 2]));
        t.output("least", outputs.abs().min(..));
    })?;
    let results = graph.compile(&Device::reference(), Numerics::Exact)?.run([])?;
    let change_by_layer = results.get("change")?.to_vec::<f32>()?;
    assert!(change_by_layer[0] == 0.0 && change_by_layer[1] > 0.0, "{change_by_layer:?}");
    assert!(results.scalar::<f32>("least")? > 0.0);
    Ok(())
}

#[test]
fn every_parameter_starts_within_one_over_the_root_of_the_hidden_width() -> Result<()> {
    let weights = Weights::seeded(0);
    Lstm::new(&weights, 4, 64, Recurrence::new())?;
    for parameter in weights.all() {
        let largest = values(&parameter).iter().fold(0f32, |largest, one| largest.max(one.abs()));
        assert!((0.12..=0.125).contains(&largest), "{}: {largest}", parameter.name());
    }
    Ok(())
}

#[test]
fn each_mistake_names_its_cause() -> Result<()> {
    let weights = Weights::seeded(0);
    let new = |hidden: usize, options: Recurrence| Lstm::new(&weights, INPUTS, hidden, options);
    assert_refused(new(HIDDEN, Recurrence::new().layers(0)), "needs a layer and a hidden unit");
    assert_refused(new(0, Recurrence::new()), "needs a layer and a hidden unit");
    assert_refused(new(HIDDEN, Recurrence::new().dropout(1.5)), "the dropout rate 1.5 is not in");
    let lstm = new(HIDDEN, Recurrence::new())?;
    let refuses = |cause: &str, misuse: &dyn Fn(Value<'_>) -> Value<'_>| {
        let outcome = trace(|t| t.output("y", misuse(t.input("x", F32, [5, 4, INPUTS]))));
        assert_refused(outcome.clone(), cause);
        assert_refused(outcome, file!());
    };
    refuses("it takes [batch, length, 2]", &|x| lstm.forward(x.at(0, 0), None).0);
    refuses("it takes [batch, length, 2]", &|x| lstm.forward(x.transpose(1, 2), None).0);
    refuses("the state must be f32[1, 5, 3]", &|x| lstm.forward_from(x, None, [x, x]).0);
    refuses("the lengths must be i32[5]", &|x| {
        lstm.forward(x, Some(x.tracer().full(I32, [4], 1))).0
    });
    refuses("the lengths must be i32[5]", &|x| {
        lstm.forward(x, Some(x.tracer().full(F32, [5], 1))).0
    });
    Ok(())
}
