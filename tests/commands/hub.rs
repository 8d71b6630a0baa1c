//! Hub ids, against a stand-in for the hub on this machine.

use super::checkpoints::{checkpoint, hidden_state};
use super::{Folder, exits_with};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::{fs, thread};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves the folder's files as `owner/model`, each less its last `lost` bytes, and gives the address.
fn serve(folder: &Folder, lost: usize) -> String {
    let (listener, root) = (TcpListener::bind("127.0.0.1:0").unwrap(), folder.path(""));
    let address = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let [method, path, _] = Vec::from_iter(request[0].split(' '))[..] else { panic!("{request:?}") };
            let name = path.strip_prefix("/owner/model/resolve/").and_then(|rest| rest.split_once('/'));
            let file = name.and_then(|(_, name)| fs::read(root.join(name)).ok());
            let (status, body) = file.map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
            let head =
                format!("HTTP/1.1 {status}\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}\r\n\r\n", body.len());
            let sent = if method == "GET" { body.len().saturating_sub(lost) } else { 0 };
            stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).unwrap();
        }
    });
    address
}

/// What running `id` from the hub at `address` says on stderr.
#[track_caller]
fn run(folder: &Folder, id: &str, address: &str, code: i32) -> String {
    let mut command = folder.command(&format!("run {id} --input in --output fetched --backend cpu"));
    command.env_clear().env("HF_HOME", folder.path("cache")).env("HF_ENDPOINT", address);
    String::from_utf8(exits_with(code, &mut command).stderr).unwrap()
}

#[test]
fn a_checkpoint_is_fetched_once_into_the_usual_cache() {
    let folder = checkpoint();
    assert!(run(&folder, "owner/model", &serve(&folder, 0), 0).contains("downloading model.safetensors"));
    assert_eq!(folder.read("fetched", "last_hidden_state"), hidden_state(&folder, "--backend cpu"));
    assert!(folder.path(&format!("cache/hub/models--owner--model/snapshots/{COMMIT}/config.json")).is_file());
    assert_eq!(run(&folder, "owner/model", &serve(&Folder::new(), 0), 0), "");
}

#[test]
fn a_download_that_breaks_off_is_an_error_and_is_not_kept() {
    let folder = checkpoint();
    assert!(run(&folder, "owner/model", &serve(&folder, 1), 1).contains("config.json"));
    run(&folder, "owner/model", &serve(&folder, 0), 0);
}

#[test]
fn what_the_hub_lacks_is_named() {
    let folder = checkpoint();
    assert!(run(&folder, "owner/other", &serve(&folder, 0), 1).contains("owner/other: cannot fetch config.json"));
    fs::remove_file(folder.path("model.safetensors")).unwrap();
    assert!(run(&folder, "owner/model", &serve(&folder, 0), 1).contains("cannot fetch model.safetensors from"));
}

#[test]
fn a_tokenizer_is_fetched_with_its_model_and_the_files_that_it_lacks_are_asked_for_once() {
    let folder = super::generating::writer();
    let generate = |address: &str| {
        let mut command = folder.command("generate owner/model --prompt a --backend cpu");
        let output =
            exits_with(0, command.env_clear().env("HF_HOME", folder.path("cache")).env("HF_ENDPOINT", address));
        assert_eq!(String::from_utf8(output.stdout).unwrap(), " bé\n");
        String::from_utf8(output.stderr).unwrap()
    };
    let address = serve(&folder, 0);
    assert!(generate(&address).contains("downloading generation_config.json"));
    fs::write(folder.path("chat_template.jinja"), "").unwrap();
    assert!(!generate(&address).contains("downloading"));
}
