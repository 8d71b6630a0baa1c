//! Each family and type against transformers, which was given the decoded weights.

use super::{SPLITS, VOCABULARY, answer, assert_close, file, fixture, load, logits, logits_of};
use crate::training::{assert_refused, device};
use gradloom::Backend::{self, Cpu, Gpu, Reference};
use gradloom::models::{Checkpoint, Generation, Model};
use gradloom::{DType, Numerics, Result, Target, Tensor};

/// In one pass on each of `backends`, and from a cache on the CPU.
fn agrees(name: &str, backends: &[Backend]) -> Result<()> {
    /// Past Phi-3's short context, so that no later token changes its logits.
    const PROMPT: usize = 19;
    let (model, expected) = (load(file(name))?, answer(name).to_vec::<f32>()?);
    for &backend in backends {
        assert_close(&logits(&model, backend)?, &expected, &format!("{name} on {backend:?}"));
    }

    let ids = answer("input_ids").to_vec::<i64>()?;
    let mut tokens = Vec::from_iter(ids[..PROMPT].iter().map(|&id| id as u32));
    let mut decoder = model.decoder(&device(Cpu), Numerics::default())?;
    let mut continuation = decoder.generate(&tokens, &Generation::new(3).keep_logits())?;
    let mut cached = Vec::new();
    while let Some(token) = continuation.next() {
        tokens.push(token?);
        cached.extend(continuation.logits().unwrap().to_vec::<f32>()?);
    }
    let whole = logits_of(&model, &Tensor::new(&tokens[..ids.len()], [1, ids.len()])?, Cpu)?;
    assert_close(&cached, &whole[(PROMPT - 1) * VOCABULARY..], &format!("{name} from a cache"));
    Ok(())
}

#[test]
fn llama_in_every_type_of_small_blocks_with_biases_and_llama3_scaling() -> Result<()> {
    agrees("llama", &[Reference, Cpu, Gpu])
}

#[test]
fn llama_in_f32_f16_and_bf16() -> Result<()> {
    agrees("floats", &[Cpu])
}

#[test]
fn llama_in_every_k_type_with_a_tied_table() -> Result<()> {
    agrees("superblocks", &[Cpu, Gpu])
}

#[test]
fn qwen2_in_three_files_with_yarn() -> Result<()> {
    agrees("qwen2", &[Cpu])
}

#[test]
fn qwen3_with_heads_wider_than_the_model() -> Result<()> {
    agrees("qwen3", &[Cpu])
}

#[test]
fn qwen3_with_quantised_experts() -> Result<()> {
    agrees("qwen3moe", &[Cpu, Gpu])
}

#[test]
fn qwen3_5_with_its_value_heads_dealt_out() -> Result<()> {
    agrees("qwen35", &[Cpu])
}

#[test]
fn phi3_past_its_short_context_and_its_window() -> Result<()> {
    agrees("phi3", &[Cpu])
}

#[test]
fn gemma3_with_five_windows_in_six_layers() -> Result<()> {
    agrees("gemma3", &[Cpu])
}

#[test]
fn gpt2_with_transposed_floats_and_blocks() -> Result<()> {
    agrees("gpt2", &[Cpu])
}

#[test]
fn any_file_of_a_split_model_stands_for_all() -> Result<()> {
    assert_eq!(Checkpoint::open(fixture(SPLITS[2]))?.files(), SPLITS.map(fixture));
    Ok(())
}

#[test]
fn weights_take_no_more_than_the_file_and_a_tied_head_shares_them() -> Result<()> {
    for name in ["superblocks", "qwen3moe", "gemma3"] {
        let graph = load(file(name))?.graph([("input_ids", &answer("input_ids"))])?;
        let sizes = graph
            .parameters()
            .map(|own| own.dtype().size() * own.shape().iter().product::<usize>());
        let (bytes, stored) = (sizes.sum::<usize>(), file(name).metadata().unwrap().len());
        assert!(bytes as u64 <= stored, "{name} takes {bytes} bytes, and its file {stored}");
    }
    Ok(())
}

#[test]
fn experts_are_neither_decoded_nor_copied_for_all_tokens_at_once() -> Result<()> {
    let model = load(file("qwen3moe"))?;
    let bytes = |length: usize| {
        let ids = Tensor::full(DType::I32, [1, length], 0.0)?;
        let plan = model.graph([("input_ids", &ids)])?.plan(Target::WebGpu, Numerics::default())?;
        Ok::<_, gradloom::Error>(plan.peak_bytes())
    };
    // Each token chooses two experts, whose matrices are 32 by 64.
    let decoded = 2 * 32 * 64 * size_of::<f32>();
    let [one, many] = [bytes(1)?, bytes(128)?];
    let stored = file("qwen3moe").metadata().unwrap().len() as usize;
    assert!(one < stored + decoded, "{one} bytes for a token");
    assert!(many - one < 128 * decoded / 4, "{many} bytes for 128 tokens");
    Ok(())
}

#[test]
fn a_quantised_model_is_saved_only_once_it_is_widened() -> Result<()> {
    for name in ["llama", "superblocks", "qwen3moe", "qwen35", "gpt2"] {
        let (checkpoint, folder) = (Checkpoint::open(file(name))?, tempfile::tempdir().unwrap());
        assert_refused(
            Model::load(&checkpoint)?.save(&folder),
            "a quantised model cannot be saved",
        );
        Model::load(&checkpoint.widened())?.save(&folder)?;
        assert_close(&logits(&load(&folder)?, Cpu)?, &answer(name).to_vec()?, name);
    }
    Ok(())
}
