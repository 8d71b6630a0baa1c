//! Tokenizers without a `tokenizer.json`, and pairs, offsets, truncation and batches.

use super::{SETTINGS, fixture, write_files};
use gradloom::models::{Batch, Encoding, Model, Text, Tokenizer};
use serde::Deserialize;
use serde_json::{Value as Json, json};

fn open(files: &Json) -> gradloom::Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    write_files(folder.path(), files);
    Tokenizer::open(folder.path())
}

#[test]
fn ids_types_offsets_and_truncation_are_those_of_transformers() {
    #[derive(Deserialize)]
    struct Case {
        name: String,
        files: Json,
        rows: Vec<Row>,
    }
    #[derive(Deserialize)]
    struct Row {
        first: String,
        second: Option<String>,
        ids: Vec<u32>,
        types: Vec<u32>,
        /// In bytes.
        offsets: Vec<Option<(usize, usize)>>,
        /// The ids that are kept of each length from 6 on.
        truncated: Vec<Vec<u32>>,
        decoded: String,
    }
    for Case { name, files, rows } in fixture("vocabularies.jsonl") {
        let tokenizer = open(&files).unwrap();
        for row in rows {
            let about = format!("{name}: {:?}, {:?}", row.first, row.second);
            let text: Text<'_> = match &row.second {
                Some(second) => (&*row.first, &**second).into(),
                None => (&row.first).into(),
            };
            let encoding = tokenizer.tokenize(text).unwrap();
            assert_eq!(Vec::from_iter(encoding.ids()), row.ids, "{about}");
            assert_eq!(Vec::from_iter(encoding.types()), row.types, "{about}");
            let offsets = encoding.offsets().map(|bytes| bytes.map(|own| (own.start, own.end)));
            assert_eq!(Vec::from_iter(offsets), row.offsets, "{about}");
            for (wanted, length) in row.truncated.iter().zip(6..) {
                let kept = Vec::from_iter(encoding.truncated(length).unwrap().ids());
                assert_eq!(&kept, wanted, "{about}, to {length}");
            }
            assert_eq!(tokenizer.decode(&row.ids).unwrap(), row.decoded, "{about}");
        }
    }
}

/// As an editor on Windows saves it.
const WORDS: &str = "\u{feff}a\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\n[PAD]\r\nb\r\n";

#[test]
fn a_batch_has_the_models_padding_and_only_the_types_that_it_takes() {
    let tokenizer = open(&json!({"vocab.txt": WORDS, "config.json": {"model_type": "bert"}}));
    let tokenizer = tokenizer.unwrap();
    let pair = ("b", &String::from("a"));
    let rows = [tokenizer.tokenize("a").unwrap(), tokenizer.tokenize(pair).unwrap()];
    let batch = |model_type: &str, types: usize, rows: &[Encoding]| {
        let config = json!({
            "model_type": model_type, "type_vocab_size": types, "pad_token_id": 4, "vocab_size": 7,
            "hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 0,
        });
        let model = Model::seeded(&config.to_string(), 0).unwrap();
        let batch = Batch::new(&model, rows).unwrap();
        model.graph(batch.iter()).unwrap();
        Json::from_iter(batch.iter().map(|(name, tensor)| (name, tensor.to_vec::<i32>().unwrap())))
    };
    let mut wanted = json!({
        "input_ids": [2, 0, 3, 4, 4, 2, 5, 3, 0, 3],
        "attention_mask": [1, 1, 1, 0, 0, 1, 1, 1, 1, 1],
    });
    assert_eq!(batch("bert", 1, &rows), wanted);
    assert_eq!(batch("gpt2", 2, &rows), wanted);
    wanted["token_type_ids"] = json!([0, 0, 0, 0, 0, 0, 0, 0, 1, 1]);
    assert_eq!(batch("bert", 2, &rows), wanted);

    let error = rows[1].truncated(3).unwrap_err().to_string();
    assert_eq!(error, "3 tokens leave no room beside the 3 special ones");
}

#[test]
fn a_vocabulary_that_cannot_be_used_says_why() {
    let class = |name: &str| json!({"tokenizer_class": name});
    let pairs = json!({"a": 0, "b": 1});
    for (files, cause) in [
        (json!({}), "no tokenizer.json, vocab.txt or vocab.json"),
        (json!({"vocab.txt": WORDS}), "no tokenizer_class or model_type"),
        (
            json!({"vocab.txt": WORDS, SETTINGS: class("MPNetTokenizer")}),
            "\"MPNetTokenizer\" needs",
        ),
        (json!({"vocab.txt": "a", SETTINGS: class("BertTokenizer")}), "lacks the unk_token"),
        (json!({"vocab.json": pairs, SETTINGS: class("GPT2Tokenizer")}), "merges.txt"),
        (
            json!({"vocab.json": pairs, "merges.txt": "a b", SETTINGS: class("GPT2Tokenizer")}),
            "merges.txt: the merge \"a b\"",
        ),
        (
            json!({
                "vocab.txt": WORDS,
                SETTINGS: {"tokenizer_class": "BertTokenizer", "do_lower_case": "false"},
            }),
            "do_lower_case is \"false\"",
        ),
    ] {
        let error = open(&files).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
