//! `embed`, `classify`, `tag` and `tokenize`, against what `scripts/text_task_fixtures.py` got from
//! transformers and sentence-transformers.

use super::{Folder, exits_with};
use crate::text::tasks::Case;
use serde_json::Value as Json;
use std::fs;

/// The tolerance of the models' own tests.
const TOLERANCE: f64 = 1e-4;

pub(super) fn case(name: &str) -> (Folder, Case) {
    let (folder, case) = (Folder::new(), Case::named(name));
    case.write_to(&folder.path(""));
    (folder, case)
}

fn is_close(got: &Json, wanted: &Json) -> bool {
    match (got, wanted) {
        (Json::Array(got), Json::Array(wanted)) => {
            got.len() == wanted.len() && got.iter().zip(wanted).all(|(a, b)| is_close(a, b))
        }
        (Json::Object(got), Json::Object(wanted)) => {
            got.len() == wanted.len() && wanted.iter().all(|(key, own)| is_close(&got[key], own))
        }
        _ => match got.as_f64().zip(wanted.as_f64()) {
            Some((got, wanted)) => (got - wanted).abs() <= TOLERANCE,
            None => got == wanted,
        },
    }
}

fn assert_agrees(name: &str, backend: &str) {
    let (folder, Case { arguments, answer, .. }) = case(name);
    let mut command = folder.command(&format!("--backend {backend}"));
    let output = exits_with(0, command.args(arguments).arg("--json"));
    let got = serde_json::from_slice(&output.stdout).unwrap();
    assert!(is_close(&got, &answer), "{name}\n  gives {got}\n  not {answer}");
}

#[test]
fn the_answers_are_those_of_transformers_and_sentence_transformers() {
    for case in Case::all() {
        assert_agrees(&case.name, "cpu");
    }
}

#[test]
fn a_gpu_pools_in_every_way() {
    assert_agrees("every pooling, without the prompt", "gpu");
}

#[test]
fn a_text_that_is_too_long_is_an_error_unless_it_may_be_cut() {
    let long = "ada,".repeat(20);
    for (name, command, limit) in [("mean, normalised", "embed", 12), ("softmax", "classify", 24)] {
        let folder = case(name).0;
        let line = format!("{command} . ada {long} --backend cpu");
        folder.fails(&line, 1, &format!("text 2 has 42 tokens, and the model takes {limit}"));
        let log = exits_with(0, folder.command(&line).arg("--truncate")).stderr;
        let log = String::from_utf8(log).unwrap();
        assert!(log.contains(&format!("cut 1 of 2 texts to {limit} tokens")), "{log}");
    }
}

#[test]
fn each_line_of_a_file_or_of_stdin_is_a_text() {
    let folder = case("softmax").0;
    fs::write(folder.path("lines"), "\u{feff}ada\r\n\r\nbob lives\r\n").unwrap();
    let wanted = "2 5 3\n2 3\n2 6 7 8 3\n";
    assert_eq!(folder.succeeds("tokenize . --file lines"), wanted);
    let wide = "\u{feff}ada\r\rbob lives".encode_utf16().flat_map(u16::to_le_bytes);
    fs::write(folder.path("wide"), Vec::from_iter(wide)).unwrap();
    assert_eq!(folder.succeeds("tokenize . --file wide"), wanted);
    let stdin = fs::File::open(folder.path("lines")).unwrap();
    let output = exits_with(0, folder.command("tokenize . --file -").stdin(stdin));
    assert_eq!(output.stdout, wanted.as_bytes());
}

#[test]
fn plain_output_has_the_fields_of_the_json_between_tabs() {
    let both = |name: &str, line: &str| {
        let folder = case(name).0;
        let json = folder.succeeds(&format!("{line} --backend cpu --json"));
        let json: Json = serde_json::from_str(&json).unwrap();
        (folder.succeeds(&format!("{line} --backend cpu")), json[0][0].clone())
    };
    let scored = |entry: &Json| {
        format!("{}\t{:.4}\t", entry["label"].as_str().unwrap(), entry["score"].as_f64().unwrap())
    };
    let (plain, best) = both("softmax", "classify . ada bob");
    assert!(plain.starts_with(&scored(&best)) && plain.lines().count() == 2, "{plain}");
    let (plain, token) = both("entities of words", "tag . Zoë --group none");
    assert_eq!(plain, format!("1\t0\t3\t{}Zoë\n", scored(&token)));
    let (plain, number) = both("mean, normalised", "embed . ada");
    assert!(plain.starts_with(&format!("{number} ")) && plain.split(' ').count() == 8, "{plain}");
}

#[test]
fn a_mistake_is_named() {
    let folder = case("softmax").0;
    fs::write(folder.path("wide"), b"a\0").unwrap();
    fs::write(folder.path("latin"), b"Zo\xeb").unwrap();
    for (line, cause) in [
        ("tag . ada", "must end in ForTokenClassification"),
        ("classify . ada --pairs", "text 1 must have exactly one tab"),
        ("classify . --file wide", "save it as UTF-8"),
        ("classify . --file latin", "save it as UTF-8"),
        ("classify . --file missing", "missing: "),
        ("classify vocab.txt ada", "neither a checkpoint's folder nor a hub id"),
        ("embed . ada --prompt-name query", "no prompt \"query\""),
    ] {
        folder.fails(&format!("{line} --backend cpu"), 1, cause);
    }
    let tagger = case("entities of words").0;
    tagger.fails("classify . ada --backend cpu", 1, "must end in ForSequenceClassification");

    let config = fs::read_to_string(folder.path("config.json")).unwrap();
    let activation = r#"{"sbert_ce_default_activation_function": "torch.nn.Tanh", "#;
    fs::write(folder.path("config.json"), config.replacen('{', activation, 1)).unwrap();
    folder.fails("classify . ada --backend cpu", 1, "\"torch.nn.Tanh\" is not supported");
}
