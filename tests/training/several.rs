//! Averaged weights, unfreezing, what a step reports, dropout on attention, and two optimisers at once.

use super::{assert_refused, bits, device, values};
use gradloom::DType::F32;
use gradloom::nn::{BatchNorm, Init, Linear, TransposedConvolution, Weights, dropout, loss};
use gradloom::optim::{self, Optimiser, Schedule};
use gradloom::{
    Attention, Backend, Conv, Device, Function, Graph, Numerics, Outputs, Parameter, Result,
    Tensor, Value, trace,
};

fn run(graph: &Graph) -> Result<Outputs> {
    graph.compile(&Device::reference(), Numerics::Exact)?.run([])
}

fn constant(weights: &Weights, name: &str, value: f64) -> Parameter {
    weights.parameter(name, [1], Init::Constant(value)).unwrap()
}

#[test]
fn the_average_copies_the_first_update_and_then_follows_the_others() -> Result<()> {
    let (weights, folder) = (Weights::seeded(0), tempfile::tempdir().unwrap());
    let w = constant(&weights.at("part"), "w", 100.0);
    let optimiser = Optimiser::sgd(1.0).average(0.75).accumulate(2).build(&weights.at("part"))?;
    w.set(Tensor::new(&[10f32], [1])?)?;
    let step = trace(|t| optimiser.minimise((t.parameter(&w) * 4.0).sum(..)))?;
    let read = trace(|t| {
        t.output("w", optimiser.averaged(t, || t.parameter(&w)) + &w * t.full(F32, [1], 0.0))
    })?;
    // The weight falls by four at every second run.
    for average in [10.0, 10.0, 6.0, 6.0, 5.0, 5.0, 3.25] {
        assert_eq!(run(&read)?.get("w")?.to_vec::<f32>()?, [average]);
        optimiser.save_average(folder.path().join("average"))?;
        let copy = Weights::seeded(0);
        let loaded = constant(&copy, "w", 0.0);
        copy.load(folder.path().join("average"))?;
        assert_eq!(values(&loaded), [average]);
        run(&step)?;
    }
    assert_eq!(values(&w), [-2.0]);

    let inside = trace(|t| optimiser.averaged(t, || optimiser.minimise(t.parameter(&w).sum(..))));
    assert_refused(inside, "cannot take a step inside `averaged`");
    let plain = Optimiser::sgd(1.0).build(&weights)?;
    assert_refused(trace(|t| plain.averaged(t, || ())), "it keeps no average");
    assert_refused(plain.save_average(folder.path().join("none")), "it keeps no average");
    assert_refused(Optimiser::sgd(1.0).average(1.0).build(&weights), "must be in 0..1");
    Ok(())
}

#[test]
fn a_step_gives_its_rate_and_its_norm_before_clipping() -> Result<()> {
    let weights = Weights::seeded(0);
    let [a, b] = ["a", "b"].map(|name| constant(&weights, name, 0.0));
    let optimiser = Optimiser::sgd(Schedule::linear(1.0, 0.0, 4)).clip_norm(1.0).build(&weights)?;
    let step = trace(|t| {
        let loss = (t.parameter(&a) * 3.0 + t.parameter(&b) * 4.0).sum(..);
        t.output("norm", optimiser.minimise_with_norm(loss));
        t.output("rate", optimiser.rate(t));
    })?;
    for rate in [1.0, 0.75, 0.5] {
        let outputs = run(&step)?;
        assert_eq!([outputs.scalar::<f32>("norm")?, outputs.scalar("rate")?], [5.0, rate]);
    }
    assert!((values(&a)[0] + 0.6 * 2.25).abs() < 1e-5);
    Ok(())
}

#[test]
fn an_unfrozen_parameter_trains_again_and_no_earlier_step_leaves_it_out() -> Result<()> {
    let weights = Weights::seeded(0);
    let [body, head, early] =
        ["body", "head", "early"].map(|part| constant(&weights.at(part), "w", 0.0));
    weights.at("body").buffer("count", Tensor::scalar(0f32))?;
    weights.at("early").freeze()?;
    let optimiser = Optimiser::sgd(1.0).build(&weights)?;
    let step = || trace(|t| optimiser.minimise((t.parameter(&body) + &head + &early).sum(..)));

    weights.at("body").freeze()?;
    let while_frozen = step()?;
    run(&while_frozen)?;
    weights.at("body").unfreeze()?;
    assert_refused(
        run(&while_frozen),
        "\"body.w\" was unfrozen after this optimiser's steps were traced",
    );
    let later = step()?;
    run(&later)?;
    assert_eq!([values(&body), values(&head)], [[-1.0], [-2.0]]);
    assert_eq!(weights.trainable().len(), 2, "a buffer stays one");
    assert_refused(weights.at("body").unfreeze(), "nothing that is frozen");

    weights.unfreeze()?;
    assert_refused(run(&later), "\"early.w\" was unfrozen");
    assert_refused(step(), "or was frozen then");
    Ok(())
}

#[test]
fn attention_drops_its_weights_only_in_training() -> Result<()> {
    const KEYS: usize = 64;
    let weights = Weights::seeded(0);
    let graph = trace(|t| {
        // Equal scores over an identity show each weight.
        let zeros = t.full(F32, [KEYS, 2], 0.0);
        let attend = || {
            zeros.attention(zeros, t.identity(F32, KEYS), Attention::new().causal().dropout(0.25))
        };
        t.output("inferred", attend());
        t.output("trained", t.training(&weights, attend));
    })?;
    let [first, second] = [run(&graph)?, run(&graph)?];
    let read = |outputs: &Outputs, name| outputs.get(name)?.to_vec::<f32>();
    let (whole, dropped) = (read(&first, "inferred")?, read(&first, "trained")?);
    assert!(whole == read(&second, "inferred")? && dropped != read(&second, "trained")?);
    assert!(
        whole
            .iter()
            .zip(&dropped)
            .all(|(whole, own)| *own == 0.0 || (own * 0.75 - whole).abs() < 1e-6)
    );
    let count = |weights: &[f32]| weights.iter().filter(|&&weight| weight > 0.0).count() as f64;
    assert_eq!(count(&whole), (KEYS * (KEYS + 1) / 2) as f64);
    assert!((count(&dropped) / count(&whole) - 0.75).abs() < 0.04);
    Ok(())
}

/// A generator with averaged weights and a discriminator, each with its own optimiser and step.
struct Gan {
    weights: Weights,
    optimisers: [Optimiser; 2],
    steps: [Function<'static>; 2],
    sample: Graph,
}

impl Gan {
    fn new(seed: u64) -> Result<Gan> {
        let weights = Weights::seeded(seed);
        let (maker, judge) = (weights.at("generator"), weights.at("discriminator"));
        let widen =
            TransposedConvolution::new(&maker.at("widen"), 2, 3, [2], Conv::new().stride([2]))?;
        let norm = BatchNorm::new(&maker.at("norm"), 3)?;
        let score = Linear::new(&judge, 12, 1)?;
        let of_maker = Optimiser::adam(0.02).betas(0.5, 0.999).average(0.9).build(&maker)?;
        let of_judge = Optimiser::sgd(0.05).momentum(0.9).accumulate(2).build(&judge)?;

        let noise = |t: &gradloom::Tracer| {
            Tensor::normal([8, 2, 2], 1.0, u64::from(t.is_training())).unwrap()
        };
        let sample = trace(|t| {
            t.output("y", of_maker.averaged(t, || widen.forward(t.constant(&noise(t)))))
        })?;
        let step = |optimiser: &Optimiser, target_of_fakes: f64| {
            let (weights, optimiser) = (weights.clone(), optimiser.clone());
            let (widen, norm, score) = (widen.clone(), norm.clone(), score.clone());
            Function::new(&device(Backend::Cpu), Numerics::Exact, move |t, inputs| {
                let loss = t.training(&weights, || {
                    let fakes = norm
                        .forward(widen.forward(t.random_key().random_normal([8, 2, 2])))
                        .flatten(1);
                    let [fake, real] = [(fakes, target_of_fakes), (inputs.get("x"), 1.0)].map(
                        |(x, target): (Value<'_>, f64)| {
                            loss::binary_cross_entropy_with_logits(
                                score.forward(dropout(x, 0.1)),
                                t.full(F32, [8, 1], target),
                            )
                        },
                    );
                    fake + real
                });
                optimiser.minimise(loss);
            })
        };
        let steps = [step(&of_maker, 1.0), step(&of_judge, 0.0)];
        Ok(Gan { weights, optimisers: [of_maker, of_judge], steps, sample })
    }

    fn train_until(&self, end: usize) -> Result<()> {
        for number in self.optimisers[0].steps()?..end {
            let x = Tensor::normal([8, 12], 0.5, number as u64)?;
            self.steps.iter().try_for_each(|step| step.run([("x", &x)]).map(drop))?;
        }
        Ok(())
    }

    fn sample(&self) -> Result<Vec<u8>> {
        run(&self.sample)?.get("y")?.to_bytes()
    }
}

#[test]
fn a_gan_with_averaged_weights_resumes_from_one_file_to_the_same_bits() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    let (stopped, resumed, undisturbed) = (Gan::new(0)?, Gan::new(1)?, Gan::new(0)?);
    stopped.train_until(7)?;
    optim::save_checkpoint(&stopped.optimisers.each_ref(), &path)?;

    let [maker, judge] = &resumed.optimisers;
    assert_refused(maker.load_checkpoint(&path), "the number of its optimisers is 2, not 1");
    optim::load_checkpoint(&[judge, maker], &path)?;
    resumed.train_until(16)?;
    undisturbed.train_until(16)?;
    assert!(bits(&resumed.weights) == bits(&undisturbed.weights));
    assert!(resumed.sample()? == undisturbed.sample()? && resumed.sample()? != stopped.sample()?);

    assert_refused(optim::save_checkpoint(&[maker, maker], &path), "twice");
    assert_refused(
        optim::save_checkpoint(&[maker, &stopped.optimisers[1]], &path),
        "holds one model",
    );
    assert_refused(optim::save_checkpoint(&[], &path), "needs an optimiser");
    Ok(())
}
