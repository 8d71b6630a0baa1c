//! Against the ids that `scripts/gguf_tokenizer_fixtures.py` got from llama.cpp.

use crate::Result;
use crate::models::{Chat, Tokenizer};
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};
use std::collections::BTreeMap;
use std::path::Path;

#[derive(Deserialize)]
struct Fixture {
    /// The metadata that the cases of each `tokenizer.ggml.model` share.
    vocabularies: BTreeMap<String, Map<String, Json>>,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    model: String,
    metadata: Json,
    texts: Vec<String>,
    ids: Vec<Vec<u32>>,
    stop_tokens: Vec<u32>,
}

impl Fixture {
    fn read() -> Fixture {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/text/fixtures/gguf.json");
        serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
    }

    fn open(&self, model: &str, more: &Json) -> Result<Tokenizer> {
        let mut metadata = self.vocabularies[model].clone();
        metadata.extend(more.as_object().unwrap().clone());
        Tokenizer::from_gguf(&metadata, Path::new("model.gguf"))
    }
}

#[test]
fn the_ids_and_the_stop_tokens_are_llama_cpps() {
    let fixture = Fixture::read();
    let mut differences = Vec::new();
    for Case { model, metadata, texts, ids, stop_tokens } in &fixture.cases {
        let tokenizer = fixture.open(model, metadata).unwrap();
        assert_eq!(&Vec::from_iter(tokenizer.stop_tokens()), stop_tokens, "{metadata}");
        assert_eq!(ids.len(), texts.len());
        for (text, wanted) in texts.iter().zip(ids) {
            let got = tokenizer.encode(text).unwrap();
            if got != *wanted {
                differences.push(format!("{metadata} {text:?}\n  gives {got:?}\n  not {wanted:?}"));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn decoding_gives_the_text_without_its_control_tokens() {
    let fixture = Fixture::read();
    for model in ["gpt2", "llama"] {
        let tokenizer = fixture.open(model, &json!({"tokenizer.ggml.pre": "llama-bpe"})).unwrap();
        let ids = tokenizer.encode("Zürich  🦀\n<think><|im_end|>").unwrap();
        assert_eq!(tokenizer.decode(&ids).unwrap(), "Zürich  🦀\n<think>", "{model}");
    }
}

#[test]
fn a_chat_starts_with_one_bos_whether_or_not_the_template_has_it() {
    let fixture = Fixture::read();
    for start in ["", "{{ bos_token }}"] {
        let template = format!("{start}{{{{ messages[0].content + eos_token }}}}");
        let metadata = json!({"tokenizer.chat_template": template});
        let tokenizer = fixture.open("llama", &metadata).unwrap();
        let ids = tokenizer.encode_chat(&Chat::new([("user", "the")])).unwrap();
        assert_eq!(ids, tokenizer.encode("the</s>").unwrap());
    }
}

#[test]
fn what_is_unsupported_or_malformed_is_named() {
    let fixture = Fixture::read();
    for (model, metadata, cause) in [
        ("llama", json!({"tokenizer.ggml.model": "t5"}), "model \"t5\" is not supported"),
        ("llama", json!({"tokenizer.ggml.scores": [0.5]}), "scores has 1 values"),
        ("llama", json!({"tokenizer.ggml.tokens": 3}), "in tokenizer.ggml.tokens"),
        ("gpt2", json!({}), "it has no tokenizer.ggml.pre"),
        ("gpt2", json!({"tokenizer.ggml.pre": "viking"}), "pre \"viking\" is not supported"),
        (
            "gpt2",
            json!({"tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.merges": ["q qq"]}),
            "the merge \"q qq\"",
        ),
    ] {
        let error = fixture.open(model, &metadata).unwrap_err().to_string();
        assert!(error.starts_with("model.gguf: ") && error.contains(cause), "{error}");
    }
}
