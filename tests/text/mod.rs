//! Tokenizers and chat templates, against what `scripts/text_fixtures.py` got from transformers.

pub mod tasks;
mod vocabularies;

use gradloom::models::{Chat, Tokenizer};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

const SETTINGS: &str = "tokenizer_config.json";

fn fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/text/fixtures").join(name)
}

/// Writes each of `files`, which is a text or else JSON.
fn write_files(folder: &Path, files: &Json) {
    for (name, contents) in files.as_object().unwrap() {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents.as_str().map_or(contents.to_string(), String::from)).unwrap();
    }
}

/// The rows of a fixture, which has one on each line.
fn fixture<T: DeserializeOwned>(name: &str) -> Vec<T> {
    let text = fs::read_to_string(fixture_path(name)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The fixtures' tokenizer, in a folder that also has `files`.
fn open(files: Json) -> gradloom::Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(fixture_path("tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    write_files(folder.path(), &files);
    Tokenizer::open(folder.path())
}

fn with_template(template: impl Into<Json>) -> Tokenizer {
    open(json!({SETTINGS: {"bos_token": "<s>", "chat_template": template.into()}})).unwrap()
}

#[test]
fn the_settings_beside_a_tokenizer_count_as_in_transformers() {
    #[derive(Deserialize)]
    struct Case {
        name: String,
        files: Json,
        texts: Vec<String>,
        ids: Vec<Vec<u32>>,
        decoded: Vec<String>,
    }
    for case in fixture::<Case>("tokenizers.jsonl") {
        let tokenizer = open(case.files).unwrap();
        let ids: Vec<_> = case.texts.iter().map(|text| tokenizer.encode(text).unwrap()).collect();
        assert_eq!(ids, case.ids, "{}", case.name);
        let decoded: Vec<_> = ids.iter().map(|ids| tokenizer.decode(ids).unwrap()).collect();
        assert_eq!(decoded, case.decoded, "{}", case.name);
    }
}

#[test]
fn templates_render_as_in_transformers() {
    #[derive(Deserialize)]
    struct Case {
        template: String,
        /// None if it fails.
        text: Option<String>,
    }
    let mut chat = Chat::new([]);
    for (name, json) in &fixture::<BTreeMap<String, String>>("variables.json")[0] {
        chat = chat.variable(name, json).unwrap();
    }
    let mut differences = Vec::new();
    for Case { template, text } in fixture("templates.jsonl") {
        let rendered = with_template(&*template).render_chat(&chat);
        if rendered.as_ref().ok() != text.as_ref() {
            differences.push(format!("{template:.200}\n  gives {rendered:?}\n  not {text:?}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn a_template_can_ask_for_the_time() {
    let now = || chrono::Local::now().format("%d %B %Y").to_string();
    let before = now();
    let text = with_template("{{ strftime_now('%d %B %Y') }}").render_chat(&Chat::new([])).unwrap();
    assert!(text == before || text == now(), "{text}");
}

#[test]
fn a_caller_sets_variables_and_leaves_out_the_assistants_prompt() {
    let tokenizer =
        with_template("{{ bos_token }}{{ messages[0].content }}{{ 'b' if add_generation_prompt }}");
    let chat = Chat::new([("user", "a")]);
    assert_eq!(tokenizer.render_chat(&chat).unwrap(), "<s>ab");
    let chat = chat.add_generation_prompt(false).variable("bos_token", "\"</s>\"").unwrap();
    assert_eq!(tokenizer.encode_chat(&chat).unwrap(), [2, 10]);
    let error = chat.variable("enable_thinking", "False").unwrap_err().to_string();
    assert!(error.starts_with("the variable \"enable_thinking\" is not JSON"), "{error}");
}

#[test]
fn a_chat_with_tools_takes_the_template_for_them() {
    let tokenizer = with_template(
        json!([{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a"}]),
    );
    assert_eq!(tokenizer.render_chat(&Chat::new([])).unwrap(), "a");
    assert_eq!(
        tokenizer.render_chat(&Chat::new([]).variable("tools", "[]").unwrap()).unwrap(),
        "b"
    );
}

#[test]
fn a_stop_token_is_any_whole_number_or_an_added_token() {
    let stops = |files| open(files).map(|tokenizer| Vec::from_iter(tokenizer.stop_tokens()));
    let files = json!({
        "config.json": {"eos_token_id": 63.0, "text_config": {"eos_token_id": -1}},
        "generation_config.json": {"eos_token_id": [2, 5.0]},
        SETTINGS: {"eos_token": "<x>", "added_tokens_decoder": {"12": {"content": "<x>"}}},
    });
    assert_eq!(stops(files).unwrap(), [2, 5, 12, 63]);
    for id in [json!(63.5), json!("63"), json!([1, [2]])] {
        let error = stops(json!({"config.json": {"eos_token_id": id}})).unwrap_err().to_string();
        assert!(error.contains("config.json: eos_token_id has"), "{error}");
    }
}
