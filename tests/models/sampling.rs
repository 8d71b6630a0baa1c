//! How a token is chosen.

use super::{assert_refused, device, generate};
use gradloom::models::{Generation, Model};
use gradloom::{Backend, Numerics, Result, Tensor};
use std::collections::BTreeSet;

const SHARES: [f32; 5] = [0.15, 0.4, 0.05, 0.3, 0.1];
const DRAWS: usize = 2000;

/// Whatever came before, it gives each token its share.
fn dice() -> Model {
    let config = concat!(
        r#"{"model_type": "gpt2", "vocab_size": 5, "n_embd": 1, "#,
        r#""n_head": 1, "n_layer": 0, "n_positions": 4000}"#,
    );
    let model = Model::seeded(config, 0).unwrap();
    let set = |name, tensor: Result<Tensor>| {
        model.weights().get(name).unwrap().set(tensor.unwrap()).unwrap()
    };
    set("transformer.wte.weight", Tensor::new(&SHARES.map(f32::ln), [5, 1]));
    set("transformer.ln_f.bias", Tensor::new(&[1f32], [1]));
    model
}

/// Each count must be within four deviations of what these weights lead one to expect.
#[track_caller]
fn assert_draws(options: Generation, weights: [f32; 5]) {
    assert_shares(&generate(&dice(), &[0], &options).unwrap(), weights);
}

#[track_caller]
fn assert_shares(tokens: &[u32], weights: [f32; 5]) {
    for (token, weight) in (0..).zip(weights) {
        let (share, count) = (
            weight / weights.iter().sum::<f32>(),
            tokens.iter().filter(|&&own| own == token).count(),
        );
        let (mean, deviation) =
            (DRAWS as f32 * share, (DRAWS as f32 * share * (1.0 - share)).sqrt());
        assert!(
            (count as f32 - mean).abs() <= 4.0 * deviation,
            "token {token} came {count} times, not about {mean}"
        );
    }
}

fn warm() -> Generation {
    Generation::new(DRAWS).temperature(1.0)
}

#[test]
fn draws_follow_the_softmax_at_their_temperature() {
    assert_draws(warm(), SHARES);
    assert_draws(warm().temperature(0.5), SHARES.map(|share| share * share));
    assert_draws(warm().temperature(0.0), [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_draws(warm().temperature(1e-37), [0.0, 1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn neighbouring_seeds_draw_apart() {
    let mut decoder = dice().decoder(&device(Backend::Cpu), Numerics::default()).unwrap();
    let first = |seed| decoder.generate(&[0], &warm().seed(seed)).unwrap().next().unwrap().unwrap();
    assert_shares(&Vec::from_iter((0..DRAWS as u64).map(first)), SHARES);
}

#[test]
fn top_k_and_then_top_p_cut_the_tail_off() {
    assert_draws(warm().top_k(3), [0.15, 0.4, 0.0, 0.3, 0.0]);
    assert_draws(warm().top_k(99), SHARES);
    assert_draws(warm().top_p(0.8), [0.15, 0.4, 0.0, 0.3, 0.0]);
    assert_draws(warm().top_k(3).top_p(0.8), [0.0, 0.4, 0.0, 0.3, 0.0]);
    assert_draws(warm().top_p(1e-60), [0.0, 1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn top_k_draws_from_just_the_likeliest_of_a_large_vocabulary() {
    let config = concat!(
        r#"{"model_type": "gpt2", "vocab_size": 1000, "n_embd": 1, "#,
        r#""n_head": 1, "n_layer": 0, "n_positions": 4000}"#,
    );
    let model = Model::seeded(config, 0).unwrap();
    let set = |name, tensor: Result<Tensor>| {
        model.weights().get(name).unwrap().set(tensor.unwrap()).unwrap()
    };
    // All are about as likely, but a later token always a little more so.
    let logits = Vec::from_iter((0..1000u16).map(|token| f32::from(token) * 1e-4));
    set("transformer.wte.weight", Tensor::new(&logits, [1000, 1]));
    set("transformer.ln_f.bias", Tensor::new(&[1f32], [1]));
    for count in [3, 64, 65] {
        let drawn = BTreeSet::from_iter(generate(&model, &[0], &warm().top_k(count)).unwrap());
        assert_eq!(drawn, BTreeSet::from_iter(1000 - count as u32..1000));
    }
}

#[test]
fn a_seed_gives_the_same_tokens_on_every_backend_and_another_gives_others() {
    let options = Generation::new(30).temperature(1.5).top_k(4).top_p(0.9).seed(7 << 32);
    let tokens = generate(&dice(), &[0], &options).unwrap();
    for backend in [Backend::Reference, Backend::Gpu] {
        let mut decoder = dice().decoder(&device(backend), Numerics::default()).unwrap();
        let mut draw =
            |options| Vec::from_iter(decoder.generate(&[0], options).unwrap().map(Result::unwrap));
        let other = options.clone().seed(8 << 32);
        assert_ne!(draw(&other), tokens);
        assert_eq!(draw(&options), tokens, "{backend:?}");
    }
}

#[test]
fn options_that_mean_nothing_are_refused() {
    for temperature in [-1.0, f64::NAN, 1e300] {
        assert_refused(generate(&dice(), &[0], &warm().temperature(temperature)), "temperature");
    }
    for share in [0.0, 1.1, f64::NAN] {
        assert_refused(generate(&dice(), &[0], &warm().top_p(share)), "top-p");
    }
    assert_refused(generate(&dice(), &[0], &warm().top_k(0)), "top-k");
    assert_refused(generate(&dice(), &[0], &Generation::new(1).top_p(0.5)), "need a temperature");
}
