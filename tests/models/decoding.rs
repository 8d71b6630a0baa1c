//! Decoding from a cache.

use super::{VOCABULARY, assert_close, assert_refused, device, generate, logits, model, prompt};
use gradloom::models::{Decoder, Generation, Model};
use gradloom::{Backend, DType, Numerics, Result, Tensor};

pub fn decoder(model: &Model, backend: Backend) -> Decoder {
    model.decoder(&device(backend), Numerics::default()).unwrap()
}

/// Each token must come from the logits that one pass over the whole sequence gives.
#[track_caller]
pub fn assert_matches_a_full_pass(
    model: &Model,
    decoder: &mut Decoder,
    length: usize,
    count: usize,
) {
    let (mut tokens, mut cached) = (prompt(length), Vec::new());
    // Random tokens, as the likeliest soon repeat themselves.
    let mut continuation =
        decoder.generate(&tokens, &Generation::new(count).temperature(2.0).keep_logits()).unwrap();
    while let Some(token) = continuation.next() {
        tokens.push(token.unwrap());
        cached.extend(continuation.logits().unwrap().to_vec::<f32>().unwrap());
    }
    assert_eq!(tokens.len(), length + count);
    let whole = logits(model, &tokens[..tokens.len() - 1]);
    assert_close(
        &cached,
        &whole[(length - 1) * VOCABULARY..],
        &format!("{count} tokens after {length}"),
    );
}

#[test]
fn every_architecture_matches_its_full_pass_and_forgets_the_last_sequence() {
    for name in ["gpt2_int4", "llama", "qwen2", "qwen3", "qwen3_5", "qwen3_5_int4"] {
        let model = model(name);
        let mut decoder = decoder(&model, Backend::Cpu);
        // Padded, shorter than a recurrent layer's filter, and not padded.
        for length in [11, 1, 16] {
            assert_matches_a_full_pass(&model, &mut decoder, length, 6);
        }
    }
}

#[test]
fn families_with_windows_match_their_full_pass_within_and_past_them() {
    for name in ["mistral", "qwen3_sliding", "gemma3_text", "gemma3", "qwen3_moe"] {
        let model = model(name);
        let mut decoder = decoder(&model, Backend::Cpu);
        for length in [13, 4] {
            assert_matches_a_full_pass(&model, &mut decoder, length, 7);
        }
    }
}

/// A window of 8 has a ring of 640 slots.
#[test]
fn a_window_keeps_a_ring_of_keys_that_pieces_and_steps_go_round() -> Result<()> {
    let model = model("mistral");
    assert_eq!(model.cache_bytes(2000)?, 640 * 2 * 2 * 2 * 6 * 4);
    let mut decoder = decoder(&model, Backend::Cpu);
    // The first prompt's padding wraps round, and the second's steps do.
    for length in [800, 636] {
        assert_matches_a_full_pass(&model, &mut decoder, length, 8);
    }
    Ok(())
}

/// Every token's keys change once the sequence is longer than 18.
#[test]
fn longrope_reads_the_sequence_again_as_it_outgrows_the_short_context() -> Result<()> {
    let model = model("phi3");
    let mut decoder = decoder(&model, Backend::Cpu);
    let mut continuation = decoder.generate(&prompt(17), &Generation::new(4).keep_logits())?;
    for length in 17..21 {
        continuation.next().unwrap()?;
        let whole = logits(&model, &continuation.tokens()[..length]);
        let cached = continuation.logits().unwrap().to_vec()?;
        assert_close(&cached, &whole[(length - 1) * VOCABULARY..], &format!("after {length}"));
    }
    assert_matches_a_full_pass(&model, &mut decoder, 9, 4);
    Ok(())
}

#[test]
fn the_gpu_matches_a_full_pass() {
    for name in ["gpt2_int4", "qwen3_5", "qwen3_moe"] {
        let model = model(name);
        let mut decoder = decoder(&model, Backend::Gpu);
        // This leaves a step in the queue that nobody asked for.
        decoder
            .generate(&prompt(3), &Generation::new(9).temperature(1.0).keep_logits())
            .unwrap()
            .nth(2)
            .unwrap()
            .unwrap();
        assert_matches_a_full_pass(&model, &mut decoder, 11, 6);
    }
}

#[test]
fn a_long_prompt_goes_in_pieces() {
    let model = model("qwen3_5");
    assert_matches_a_full_pass(&model, &mut decoder(&model, Backend::Cpu), 514, 3);
}

#[test]
fn a_cache_that_fills_up_grows() {
    let config = concat!(
        r#"{"model_type": "gpt2", "vocab_size": 40, "n_embd": 8, "#,
        r#""n_head": 1, "n_layer": 1, "n_positions": 2100}"#,
    );
    let model = Model::seeded(config, 0).unwrap();
    assert_matches_a_full_pass(&model, &mut decoder(&model, Backend::Cpu), 1000, 1060);
}

#[test]
fn a_step_on_the_gpu_compiles_nothing_and_uploads_nothing() {
    let gpu = device(Backend::Gpu);
    let mut decoder = model("llama").decoder(&gpu, Numerics::default()).unwrap();
    let mut continuation = decoder.generate(&prompt(5), &Generation::new(20)).unwrap();
    let mut tokens: Vec<u32> = continuation.by_ref().take(4).collect::<Result<_>>().unwrap();
    let before = gpu.counters();
    tokens.extend(continuation.map(Result::unwrap));
    let after = gpu.counters();
    assert_eq!(
        (after.compilations, after.uploaded_bytes),
        (before.compilations, before.uploaded_bytes)
    );
    assert_eq!(tokens, generate(&model("llama"), &prompt(5), &Generation::new(20)).unwrap());
}

#[test]
fn it_ends_at_a_stop_token_or_at_the_end_of_the_context() {
    let (model, options) = (model("gpt2_int4"), Generation::new(usize::MAX).temperature(3.0));
    let mut decoder = decoder(&model, Backend::Cpu);
    assert_matches_a_full_pass(&model, &mut decoder, 140, 10);
    let tokens = generate(&model, &prompt(140), &options).unwrap();
    assert_eq!(tokens.len(), 10);

    let first = tokens.iter().position(|&token| token == tokens[6]).unwrap();
    let mut continuation = decoder.generate(&prompt(140), &options.stop_at([tokens[6]])).unwrap();
    assert_eq!(Vec::from_iter(continuation.by_ref().map(Result::unwrap)), tokens[..first]);
    assert!(continuation.has_stopped() && continuation.next().is_none());
    assert_eq!(generate(&model, &prompt(3), &Generation::new(0)).unwrap(), [0; 0]);
}

#[test]
fn what_cannot_be_continued_is_refused() {
    let (gpt2, options) = (model("gpt2_int4"), Generation::new(1));
    assert_refused(generate(&gpt2, &[], &options), "no tokens");
    assert_refused(generate(&gpt2, &[40], &options), "has token 40");
    assert_refused(
        generate(&gpt2, &prompt(150), &options),
        "no room in the model's context of 150",
    );
    assert_refused(generate(&model("gliner"), &[1], &options), "is an encoder");
}

#[test]
fn logits_that_are_not_finite_are_an_error_and_spoil_no_later_sequence() -> Result<()> {
    let (model, options) = (model("llama"), Generation::new(3));
    let (mut decoder, bias) = (
        decoder(&model, Backend::Cpu),
        model.weights().get("model.layers.0.self_attn.v_proj.bias")?,
    );
    let sound = bias.get()?;
    bias.set(Tensor::full(DType::F32, bias.shape(), f64::NAN)?)?;
    let [only] = Vec::from_iter(decoder.generate(&prompt(30), &options)?).try_into().unwrap();
    assert_refused(only, "not finite");
    bias.set(sound)?;
    assert_matches_a_full_pass(&model, &mut decoder, 2, 3);
    Ok(())
}

#[test]
fn the_size_of_a_cache_is_known_beforehand() -> Result<()> {
    // Two layers of keys and values, each in two groups of eight f32s.
    assert_eq!(model("llama").cache_bytes(200)?, 256 * 2 * 2 * 2 * 8 * 4);
    // One layer of attention, and one with four 8 x 12 states and three earlier rows of 80.
    assert_eq!(model("qwen3_5").cache_bytes(1)?, (128 * 2 * 2 * 16 + 4 * 8 * 12 + 3 * 80) * 4);
    assert_eq!(model("gliner").cache_bytes(200)?, 0);
    Ok(())
}
