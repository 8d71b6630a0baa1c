//! Many sequences at once, and one that goes on from the last.

use super::decoding::{assert_matches_a_full_pass, decoder};
use super::{assert_refused, device, model, prompt};
use gradloom::models::{Decoder, Generation};
use gradloom::{Backend, Numerics, Result, Tensor};

const FAMILIES: [&str; 10] = [
    "gpt2_int4",
    "llama",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "mistral",
    "phi3",
    "qwen3_sliding",
    "gemma3_text",
    "qwen3_moe",
];

/// Random tokens, as the likeliest soon repeat themselves.
fn random(count: usize, seed: u64) -> Generation {
    Generation::new(count).temperature(2.0).seed(seed)
}

fn alone(decoder: &mut Decoder, prompt: &[u32], generation: &Generation) -> Vec<u32> {
    decoder.generate(prompt, generation).unwrap().collect::<Result<_>>().unwrap()
}

/// More sequences than lanes, of different lengths. Phi-3's longest outgrows its short context.
fn assert_batch_is_as_alone(name: &str, backend: Backend, numerics: Numerics) -> Result<()> {
    let mut decoder = model(name).decoder(&device(backend), numerics)?;
    let mut requests = Vec::from_iter(
        [(3, 7), (15, 6), (1, 2), (9, 0), (6, 5)]
            .map(|(length, count)| (prompt(length), random(count, length as u64))),
    );
    let fourth = alone(&mut decoder, &requests[0].0, &requests[0].1)[3];
    requests[0].1 = requests[0].1.clone().stop_at([fourth]);
    let expected =
        Vec::from_iter(requests.iter().map(|(prompt, own)| alone(&mut decoder, prompt, own)));
    assert!(expected[0].len() <= 3 && expected[1].len() == 6);

    let batch = decoder.generate_batch(requests.iter().map(|(prompt, own)| (prompt, own)))?;
    let mut batch = batch.at_once(3);
    assert_eq!(batch.finish()?, expected, "{name}");
    assert!(batch.has_stopped(0) && !batch.has_stopped(1));

    let mut idle = decoder.generate_batch([(&requests[0].0, &requests[0].1)])?.at_once(0);
    assert!(idle.next().unwrap().unwrap_err().to_string().contains("at least one sequence"));
    assert!(idle.next().is_none());
    Ok(())
}

#[test]
fn each_sequence_of_a_batch_gets_the_tokens_that_it_gets_alone() -> Result<()> {
    FAMILIES
        .iter()
        .try_for_each(|name| assert_batch_is_as_alone(name, Backend::Cpu, Numerics::Exact))
}

#[test]
fn so_it_does_on_the_gpu() -> Result<()> {
    assert_batch_is_as_alone("llama", Backend::Gpu, Numerics::default())
}

#[test]
fn sequences_with_other_rules_take_turns_and_tokens_come_as_they_are_chosen() -> Result<()> {
    let mut decoder = model("llama").decoder(&device(Backend::Cpu), Numerics::Exact)?;
    let options = [Generation::new(3), random(3, 1).top_k(5), Generation::new(2)];
    let mut streamed = vec![Vec::new(); options.len()];
    for token in decoder.generate_batch(options.iter().map(|own| (prompt(4), own)))? {
        let (sequence, token) = token?;
        streamed[sequence].push(token);
    }
    assert_eq!(streamed, options.map(|own| alone(&mut decoder, &prompt(4), &own)));
    let refused =
        decoder.generate_batch([(vec![1], &Generation::new(1)), (vec![], &Generation::new(1))]);
    assert_refused(refused, "sequence 1: the prompt has no tokens");
    Ok(())
}

/// The tokens of the cache that a second prompt reuses, which shares `shared` with the first
/// sequence of
/// 12. Its reply must be that of a new decoder.
fn reused(name: &str, shared: usize, between: impl Fn(&gradloom::models::Model)) -> Result<usize> {
    let model = model(name);
    let new = || model.decoder(&device(Backend::Cpu), Numerics::Exact);
    let mut decoder = new()?;
    let mut next = prompt(8);
    next.extend(alone(&mut decoder, &next, &random(4, 0)));
    next.truncate(shared);
    next.extend([next[0] + 1, 2]);
    between(&model);
    let mut reply = decoder.generate(&next, &random(3, 1))?;
    let tokens = reply.by_ref().collect::<Result<Vec<_>>>()?;
    assert_eq!(tokens, alone(&mut new()?, &next, &random(3, 1)), "{name}");
    Ok(reply.reused_tokens())
}

#[test]
fn the_next_turn_reuses_the_cache() -> Result<()> {
    // The last token of a reply is chosen, but not yet read.
    for name in ["gpt2_int4", "llama", "qwen3_5"] {
        assert_eq!(reused(name, 12, |_| {})?, 11, "{name}");
    }
    // A recurrent layer cannot go back.
    assert_eq!([reused("llama", 5, |_| {})?, reused("qwen3_5", 5, |_| {})?], [5, 0]);
    Ok(())
}

#[test]
fn a_cache_from_other_weights_is_not_reused() -> Result<()> {
    let change = |model: &gradloom::models::Model| {
        let weight = model.weights().get("model.layers.0.self_attn.k_proj.weight").unwrap();
        let values = Tensor::normal(weight.shape(), 0.5, 9).unwrap();
        weight.set(values.cast(weight.dtype()).unwrap()).unwrap();
    };
    assert_eq!(reused("llama", 12, change)?, 0);
    Ok(())
}

#[test]
fn a_mostly_empty_cache_gives_the_same_logits() {
    let model = model("qwen3_5");
    for backend in [Backend::Cpu, Backend::Gpu] {
        let mut decoder = decoder(&model, backend);
        decoder.generate(&[1], &Generation::new(500)).unwrap().next().unwrap().unwrap();
        assert_matches_a_full_pass(&model, &mut decoder, 13, 3);
    }
}

#[test]
fn a_relaxed_cache_is_in_halves_and_stays_close() -> Result<()> {
    let model = model("llama");
    let options = Generation::new(4).keep_logits();
    let last_logits = |backend, numerics| {
        let mut decoder = model.decoder(&device(backend), numerics)?;
        let mut tokens = decoder.generate(&prompt(9), &options)?;
        tokens.by_ref().try_for_each(|token| token.map(drop))?;
        let logits = tokens.logits().unwrap().to_vec::<f32>()?;
        Result::Ok((logits, tokens.program()?.plan().to_ir()))
    };
    let (expected, _) = last_logits(Backend::Cpu, Numerics::Exact)?;
    let greatest = expected.iter().fold(0.0, |most: f32, x| most.max(x.abs()));
    for backend in [Backend::Cpu, Backend::Gpu] {
        let (logits, ir) = last_logits(backend, Numerics::RELAXED)?;
        assert!(ir.contains("name=\"cache/0.keys\" : f16"), "{ir}");
        assert!(logits.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-2 * greatest));
    }
    Ok(())
}
