//! Embedders, classifiers and taggers. `tests/commands/answering.rs` compares their answers with
//! those of transformers and sentence-transformers.

use super::{fixture, fixture_path, write_files};
use gradloom::models::{Grouping, Model, Span, TextModel, Tokenizer};
use gradloom::{Backend, Device, Numerics, Tensor};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use std::fs;
use std::path::Path;
use tempfile::TempDir;

/// A tiny checkpoint, a command, and the peer's answer to it.
#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    weights: String,
    files: Json,
    pub arguments: Vec<String>,
    pub answer: Json,
}

impl Case {
    pub fn all() -> Vec<Case> {
        fixture("tasks.jsonl")
    }

    pub fn named(name: &str) -> Case {
        Case::all().into_iter().find(|case| case.name == name).unwrap()
    }

    pub fn write_to(&self, folder: &Path) {
        fs::copy(fixture_path(&self.weights), folder.join("model.safetensors")).unwrap();
        write_files(folder, &self.files);
    }
}

fn cpu() -> Device {
    Device::builder().backend(Backend::Cpu).open().unwrap()
}

/// The model of a case, with `changes` to its files.
fn changed(name: &str, changes: Json) -> (TempDir, TextModel) {
    let folder = TempDir::new().unwrap();
    Case::named(name).write_to(folder.path());
    write_files(folder.path(), &changes);
    let model = TextModel::open(folder.path()).unwrap();
    (folder, model)
}

#[test]
fn many_texts_keep_their_order_across_batches() {
    let (_folder, model) = changed("mean, normalised", json!({}));
    let embedder = model.embedder(&cpu(), Numerics::default()).unwrap();
    let kinds = ["ada", "ada lives in london", "", "bob lives"];
    let alone = kinds.map(|text| embedder.embed([text]).unwrap().remove(0));
    let together = embedder.embed(kinds.iter().cycle().take(150)).unwrap();
    assert_eq!(together.len(), 150);
    for (got, wanted) in together.iter().flatten().zip(alone.iter().cycle().flatten()) {
        assert!((got - wanted).abs() < 1e-5, "{got} is not {wanted}");
    }
    assert!(embedder.embed([""; 0]).unwrap().is_empty());
}

#[test]
fn a_text_beyond_the_short_context_leaves_the_others_their_vectors() {
    let folder = TempDir::new().unwrap();
    Case::named("softmax").write_to(folder.path());
    for file in ["config.json", "model.safetensors"] {
        fs::remove_file(folder.path().join(file)).unwrap();
        fs::copy(crate::models::fixture("phi3").join(file), folder.path().join(file)).unwrap();
    }
    let settings = json!({"tokenizer_config.json": {"tokenizer_class": "BertTokenizer"}});
    write_files(folder.path(), &settings);
    let model = TextModel::open(folder.path()).unwrap();
    let embedder = model.embedder(&cpu(), Numerics::default()).unwrap();
    let (short, long) = ("ada lives in london", "bob ".repeat(20));
    let alone = embedder.embed([short]).unwrap();
    let together = embedder.embed([short, &long]).unwrap();
    for (got, wanted) in together[0].iter().zip(&alone[0]) {
        assert!((got - wanted).abs() < 1e-5, "{got} is not {wanted}");
    }
}

#[test]
fn settings_that_would_change_an_embedding_are_refused_by_name() {
    let modules = |path: &str, last: &str| {
        json!({"modules.json": [
            {"path": path, "type": "sentence_transformers.models.Transformer"},
            {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
            {"path": "2", "type": last},
        ]})
    };
    for (changes, cause) in [
        (modules("", "sentence_transformers.models.Dense"), "models.Dense\"] are not supported"),
        (modules("", "custom.Normalize"), "custom.Normalize\"] are not supported"),
        (modules("0_BERT", "sentence_transformers.models.Normalize"), "the first module"),
        (json!({"1_Pooling/config.json": {"pooling_mode": "median"}}), "`median`"),
        (json!({"sentence_bert_config.json": {"query_length": 32}}), "query_length 32"),
        (json!({"sentence_bert_config.json": {"max_seq_length": "8"}}), "max_seq_length"),
        (json!({"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}), "Sparse"),
    ] {
        let (_folder, model) = changed("mean, normalised", changes);
        let error = model.embedder(&cpu(), Numerics::default()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

/// A seeded model of four words, whose config has these `settings` too.
fn seeded(settings: Json) -> (Model, TextModel) {
    let mut config = json!({
        "vocab_size": 9, "hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 0,
        "max_position_embeddings": 18,
    });
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let model = Model::seeded(&config.to_string(), 0).unwrap();
    let folder = TempDir::new().unwrap();
    let words = "b\ni\ne\ns\n[UNK]\n[CLS]\n[SEP]";
    write_files(folder.path(), &json!({"vocab.txt": words, "config.json": {"model_type": "bert"}}));
    let with_tokenizer = TextModel::new(&model, Tokenizer::open(folder.path()).unwrap());
    (model, with_tokenizer)
}

#[test]
fn a_long_text_is_tagged_whole_and_entities_follow_their_prefixes() {
    let (model, with_tokenizer) = seeded(json!({
        "model_type": "bert", "architectures": ["BertForTokenClassification"],
        "id2label": {"0": "B-X", "1": "I-X", "2": "E-X", "3": "S-X", "4": "O"},
    }));
    // Each word then takes the label with its own number.
    for (name, rows) in [("embeddings.word_embeddings.weight", 9), ("classifier.weight", 5)] {
        let ones = Vec::from_iter((0..rows * 8).map(|at| f32::from(at / 8 == at % 8)));
        model.weights().get(name).unwrap().set(Tensor::new(&ones, [rows, 8]).unwrap()).unwrap();
    }
    let tagger = with_tokenizer.tagger(&cpu(), Numerics::default()).unwrap();
    for count in [0, 2, 3, 11] {
        let text = "b i e i s ü b ".repeat(count);
        let [spans] = &tagger.tag([&text], Grouping::Words).unwrap()[..] else { panic!() };
        let found = Vec::from_iter(spans.iter().map(Span::range).map(|bytes| &text[bytes]));
        assert_eq!(found, ["b i e", "i", "s", "b"].repeat(count));
        assert!(spans.iter().all(|span| span.label() == "X"));
        assert!(spans.is_sorted_by(|a, b| a.range().end < b.range().start));
    }
}

#[test]
fn a_decoder_classifies_texts_of_other_lengths_with_or_without_a_padding_token() {
    for padding in [json!(null), json!(-1), json!(7)] {
        let (_, model) = seeded(json!({
            "model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"],
            "num_hidden_layers": 1, "pad_token_id": padding,
        }));
        let classifier = model.classifier(&cpu(), Numerics::Exact).unwrap();
        let texts = ["b", "s i e"];
        let alone = texts.map(|text| classifier.classify([text]).unwrap().remove(0));
        for (got, wanted) in classifier.classify(texts).unwrap().concat().iter().zip(alone.concat())
        {
            assert_eq!(got.name(), wanted.name());
            assert!((got.score() - wanted.score()).abs() < 1e-6, "{got:?} is not {wanted:?}");
        }
    }
}
