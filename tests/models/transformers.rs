//! Each architecture against transformers' answer.

use super::{assert_close, device, fixture, model, output};
use gradloom::Backend::{self, Cpu, Gpu, Reference};
use gradloom::files::read_tensors;

fn agrees(name: &str, backends: &[Backend]) {
    let mut tensors = read_tensors(fixture(name).join("answer.safetensors")).unwrap();
    let expected = tensors.remove("expected").unwrap().to_vec().unwrap();
    let inputs = Vec::from_iter(tensors.iter().map(|(name, tensor)| (&**name, tensor)));
    for &backend in backends {
        assert_close(
            &output(&model(name), &device(backend), &inputs),
            &expected,
            &format!("{name} on {backend:?}"),
        );
    }
}

#[test]
fn llama_in_bf16_shards_with_biases_and_llama3_scaling() {
    agrees("llama", &[Reference, Cpu, Gpu]);
}

#[test]
fn qwen2_in_f16_with_yarn() {
    agrees("qwen2", &[Reference, Cpu]);
}

#[test]
fn qwen3_with_linear_scaling() {
    agrees("qwen3", &[Reference, Cpu]);
}

#[test]
fn qwen3_5_inside_a_multimodal_checkpoint() {
    agrees("qwen3_5", &[Reference, Cpu]);
}

#[test]
fn qwen3_5_in_gptq_v1_with_activation_order_and_a_short_last_group() {
    agrees("qwen3_5_int4", &[Reference, Cpu, Gpu]);
}

#[test]
fn gpt2_in_gptq_v2_with_one_group() {
    agrees("gpt2_int4", &[Reference, Cpu]);
}

#[test]
fn deberta_with_projections_of_its_own_for_distances() {
    agrees("deberta", &[Reference, Cpu]);
}

#[test]
fn deberta_v3_inside_gliner_past_its_longest_distance() {
    agrees("gliner", &[Reference, Cpu, Gpu]);
}

#[test]
fn mistral_past_its_window() {
    agrees("mistral", &[Reference, Cpu]);
}

#[test]
fn qwen3_with_a_window_from_max_window_layers_on() {
    agrees("qwen3_sliding", &[Cpu]);
}

#[test]
fn phi3_with_longrope_over_half_of_each_head() {
    agrees("phi3", &[Reference, Cpu]);
}

#[test]
fn gemma3_with_biases_and_capped_logits() {
    agrees("gemma3_text", &[Reference, Cpu]);
}

#[test]
fn gemma3_inside_an_untied_multimodal_checkpoint_with_the_older_settings() {
    agrees("gemma3", &[Cpu]);
}

#[test]
fn qwen3_with_separately_stored_experts_in_some_layers() {
    agrees("qwen3_moe", &[Reference, Cpu, Gpu]);
}
