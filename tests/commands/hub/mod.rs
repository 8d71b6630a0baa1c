//! Hub ids, against a stand-in for the hub on this machine.

mod downloads;
mod environment;
mod mock;

use super::checkpoints::{checkpoint, hidden_state};
use super::generating::writer;
use super::{Folder, exits_with};
use mock::{COMMIT, Hub, Reply, Request};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

const RUN: &str = "run owner/model --input in --output fetched --backend cpu";
const GENERATE: &str = "generate owner/model --prompt a --backend cpu";
const WEIGHTS: &str = "model.safetensors";

fn serve(folder: &Folder) -> Hub {
    serve_spoilt(folder, |_, _| {})
}

fn serve_spoilt(folder: &Folder, spoil: impl FnMut(&Request, &mut Reply) + Send + 'static) -> Hub {
    Hub::serve(folder.path(""), spoil)
}

/// A command that knows only this hub, and a cache in the folder.
fn command(folder: &Folder, line: &str, hub: &Hub) -> Command {
    let mut command = folder.command(line);
    command.env_clear().env("HF_HOME", folder.path("cache")).env("HF_ENDPOINT", &hub.address);
    command
}

/// Asserts that a command exits with `code`, and has `words` in what it says on stderr.
#[track_caller]
fn says(code: i32, words: &str, command: &mut Command) -> String {
    let message = String::from_utf8(exits_with(code, command).stderr).unwrap();
    assert!(message.contains(words), "{words:?} is not in:\n{message}");
    message
}

fn cached(folder: &Folder, path: &str) -> PathBuf {
    folder.path("cache/hub/models--owner--model").join(path)
}

fn snapshot(folder: &Folder, name: &str) -> PathBuf {
    cached(folder, &format!("snapshots/{COMMIT}/{name}"))
}

#[test]
fn a_checkpoint_is_fetched_once_into_the_usual_cache() {
    let folder = checkpoint();
    says(0, "downloading model.safetensors", &mut command(&folder, RUN, &serve(&folder)));
    assert_eq!(folder.read("fetched", "last_hidden_state"), hidden_state(&folder, "--backend cpu"));
    assert_eq!(fs::read_to_string(cached(&folder, "refs/main")).unwrap(), COMMIT);
    #[cfg(unix)]
    assert_eq!(
        fs::read_link(snapshot(&folder, WEIGHTS)).unwrap(),
        PathBuf::from("../../blobs")
            .join(mock::etag(WEIGHTS, &fs::read(folder.path(WEIGHTS)).unwrap()))
    );
    let hub = serve(&folder);
    assert_eq!(says(0, "", &mut command(&folder, RUN, &hub)), "");
    assert!(hub.requests().is_empty());
}

#[test]
fn a_download_needs_nobody_to_read_its_log() {
    let folder = checkpoint();
    let (reader, stderr) = std::io::pipe().unwrap();
    drop(reader);
    exits_with(0, command(&folder, RUN, &serve(&folder)).stderr(stderr));
    assert!(folder.path("fetched").exists());
}

#[test]
fn shards_are_fetched_by_their_index() {
    let folder = checkpoint();
    fs::create_dir(folder.path("parts")).unwrap();
    fs::rename(folder.path(WEIGHTS), folder.path("parts/one.safetensors")).unwrap();
    let index = r#"{"weight_map": {"any": "parts/one.safetensors"}}"#;
    fs::write(folder.path("model.safetensors.index.json"), index).unwrap();
    says(0, "downloading parts/one.safetensors", &mut command(&folder, RUN, &serve(&folder)));
}

#[test]
fn a_gguf_file_is_fetched_with_the_others_that_it_is_split_into() {
    let folder = super::gguf::split_model();
    let hub = serve(&folder);
    let [first, _, last] = crate::gguf::SPLITS;
    // The tokenizer is all in the first.
    let tokenize = format!("tokenize owner/model/parts/{first} cab");
    assert!(!says(0, first, &mut command(&folder, &tokenize, &hub)).contains(last));
    let generate = GENERATE.replace("model", &format!("model/parts/{first}")) + " --max-tokens 2";
    says(0, &format!("downloading parts/{last}"), &mut command(&folder, &generate, &hub));
    let missing = "explain owner/model/other.gguf";
    says(1, "cannot fetch other.gguf", &mut command(&folder, missing, &hub));
}

#[test]
fn what_the_hub_lacks_is_named() {
    let folder = checkpoint();
    let hub = serve(&folder);
    says(
        1,
        "owner/other: cannot fetch config.json",
        &mut command(&folder, "explain owner/other", &hub),
    );
    fs::remove_file(folder.path(WEIGHTS)).unwrap();
    says(1, "cannot fetch model.safetensors from", &mut command(&folder, RUN, &hub));
}

#[test]
fn the_hubs_message_for_a_gated_model_is_passed_on() {
    const MESSAGE: &str = "Access to model owner/model is restricted";
    let folder = checkpoint();
    let hub = serve_spoilt(&folder, |_, reply| {
        *reply =
            Reply::new(401, "").with("X-Error-Code", "GatedRepo").with("X-Error-Message", MESSAGE);
    });
    assert!(says(1, MESSAGE, &mut command(&folder, RUN, &hub)).contains("HF_TOKEN"));
    assert_eq!(hub.requests().len(), 1);
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    for (file, contents, cause) in [
        ("config.json", r#"{"model_type": "mamba"}"#, "\"mamba\" is not supported"),
        ("adapter_config.json", r#"{"peft_type": "LORA"}"#, "adapter"),
    ] {
        let folder = checkpoint();
        fs::write(folder.path(file), contents).unwrap();
        let hub = serve(&folder);
        says(1, cause, &mut command(&folder, RUN, &hub));
        assert!(hub.ranges(WEIGHTS).is_empty());
    }
}

#[test]
fn a_tokenizer_is_fetched_with_its_model_and_the_files_that_it_lacks_are_asked_for_once() {
    // The hub says what is missing, and its mirrors do not.
    for is_mirror in [false, true] {
        let folder = writer();
        let hub = serve_spoilt(&folder, move |_, reply| {
            if is_mirror && reply.status == 404 {
                *reply = Reply::new(404, "");
            }
        });
        assert_eq!(exits_with(0, &mut command(&folder, GENERATE, &hub)).stdout, " bé\n".as_bytes());
        let count = hub.requests().len();
        assert_eq!(exits_with(0, &mut command(&folder, GENERATE, &hub)).stdout, " bé\n".as_bytes());
        assert_eq!(hub.requests().len(), count);
    }
}

#[test]
fn a_vocabulary_and_the_files_of_sentence_transformers_are_fetched_and_then_serve_offline() {
    const EMBED: &str = "embed owner/model ada --backend cpu";
    let folder = super::answering::case("first token, with a default prompt").0;
    let wanted = folder.succeeds("embed . ada --backend cpu").into_bytes();
    let hub = serve(&folder);
    assert_eq!(exits_with(0, &mut command(&folder, EMBED, &hub)).stdout, wanted);
    let offline = exits_with(0, command(&folder, EMBED, &hub).env("HF_HUB_OFFLINE", "1"));
    assert_eq!(offline.stdout, wanted);
}

#[test]
fn a_vocabulary_of_byte_pairs_is_fetched_with_its_merges() {
    let folder = Folder::new();
    fs::write(folder.path("config.json"), r#"{"model_type": "gpt2"}"#).unwrap();
    fs::write(folder.path("vocab.json"), r#"{"a": 0, "b": 1, "ab": 2}"#).unwrap();
    fs::write(folder.path("merges.txt"), "a b").unwrap();
    let mut tokenize = command(&folder, "tokenize owner/model aab", &serve(&folder));
    assert_eq!(exits_with(0, &mut tokenize).stdout, b"0 2\n");
}

/// util-linux's `script` gives the command a terminal.
#[cfg(target_os = "linux")]
#[test]
fn a_download_has_a_bar_on_a_terminal_and_nowhere_else() {
    let folder = checkpoint();
    // A file that arrives in one piece is done before it has a bar.
    let mut config = fs::read_to_string(folder.path("config.json")).unwrap();
    config += &" ".repeat(1_000_000);
    fs::write(folder.path("config.json"), config).unwrap();
    let hub = serve(&folder);
    let plain = says(0, "downloading config.json", &mut command(&folder, RUN, &hub));
    assert!(!plain.contains(['\r', '\x1b']), "{plain:?}");

    let line = format!("'{}' {RUN}", env!("CARGO_BIN_EXE_gradloom"));
    let mut script = Command::new("script");
    script.args(["-qec", &line, "/dev/null"]).current_dir(folder.path("")).env_clear();
    script.env("TERM", "xterm").env("HF_HOME", folder.path("new")).env("HF_ENDPOINT", &hub.address);
    let screen = String::from_utf8(exits_with(0, &mut script).stdout).unwrap();
    assert!(screen.contains("/1.00 MB") && screen.contains("loading and running"), "{screen:?}");
}

#[test]
fn an_optional_file_that_fails_is_an_error_and_is_asked_for_again() {
    let failures: [fn() -> Reply; 4] = [
        || Reply::new(500, "").with("Retry-After", 0),
        || Reply::new(403, ""),
        || Reply::web_page(404),
        || Reply::new(404, "").with("X-Error-Code", "RevisionNotFound"),
    ];
    let folder = writer();
    for failure in failures {
        let hub = serve_spoilt(&folder, move |request, reply| {
            if request.target.ends_with("generation_config.json") {
                *reply = failure();
            }
        });
        says(1, "cannot fetch generation_config.json", &mut command(&folder, GENERATE, &hub));
    }
    let empty = serve_spoilt(&folder, |_, reply| *reply = Reply::new(404, ""));
    says(1, "does not have commit", &mut command(&folder, GENERATE, &empty));
    says(0, "downloading generation_config.json", &mut command(&folder, GENERATE, &serve(&folder)));
}

#[cfg(feature = "onnx")]
#[test]
fn an_onnx_file_comes_with_its_external_data_from_a_revision_without_a_config() {
    let folder = Folder::with_model();
    fs::create_dir(folder.path("onnx")).unwrap();
    fs::write(folder.path("onnx/weights"), 10f32.to_le_bytes()).unwrap();
    fs::write(folder.path("README.md"), "A model").unwrap();
    crate::language::onnx::model::Model::new(18)
        .input("x", gradloom::DType::F32, "1 2")
        .external("w", &[1], &[("location", "weights")])
        .node("y = Add(x, w)", &[])
        .output("y")
        .write(&folder.path("onnx"));
    let hub = serve(&folder);
    let run =
        |file| format!("run owner/model@v2/onnx/{file} --input in --output out --backend cpu");
    says(0, "downloading onnx/weights", &mut command(&folder, &run("model.onnx"), &hub));
    assert_eq!(folder.read("out", "y"), [11.0, 12.0]);
    assert_eq!(fs::read_to_string(cached(&folder, "refs/v2")).unwrap(), COMMIT);
    says(1, "cannot fetch onnx/other.onnx", &mut command(&folder, &run("other.onnx"), &hub));
}

#[test]
fn an_adapter_is_fetched_by_its_id() {
    let (folder, adapter) = (writer(), Folder::new());
    super::adapters::save_silencer(&folder, &adapter);
    let line = "generate . --prompt a --backend cpu --lora owner/model";
    assert_eq!(exits_with(0, &mut command(&folder, line, &serve(&adapter))).stdout, b"\n");
}
