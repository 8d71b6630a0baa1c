//! Files from the Hugging Face hub, kept in the cache that its Python client uses.
//!
//! The `hf-hub` crate neither verifies nor resumes a download, so the requests are made here.

mod cache;
mod client;
mod download;
mod environment;
mod failure;
mod hash;
mod proxy;

use super::architecture::check_supported;
use super::checkpoint::{CONFIG, Checkpoint, INDEX, WEIGHTS, config_name, shard_names};
use super::gguf::Fetch;
use crate::files::stays_inside;
use crate::{Error, Result};
use cache::{Cache, Snapshot};
use client::{Answer, Client};
use failure::Failure;
use std::fmt::Display;
use std::path::{Path, PathBuf};

/// The mark of a PEFT adapter, which is fetched so that it cannot be overlooked.
const ADAPTER: &str = "adapter_config.json";
/// A file that nearly every repository has. A mirror names a commit only for a file that is there.
const MODEL_CARD: &str = "README.md";

/// One commit of a model's repository on the hub.
///
/// `HF_HOME`, `HF_HUB_CACHE`, `HF_HUB_OFFLINE`, `HF_ENDPOINT`, `HF_TOKEN` and the proxy variables
/// mean what they do in Python. A file enters the cache only once it has been verified.
pub struct Repository {
    id: String,
    snapshot: Snapshot,
}

impl Repository {
    /// The main branch of `owner/name`, as the cache last saw it, or else as the hub has it now.
    ///
    /// `owner/name@revision` is another branch, a tag or a commit.
    pub fn open(id: &str) -> Result<Repository> {
        if !Repository::is_id(id) {
            return Err(Error::Input(format!("{id}: a hub id is owner/name")));
        }
        let (id, revision) = id.split_once('@').unwrap_or((id, "main"));
        let homeless = || {
            Error::Hub(format!("{id}: there is no home folder for the hub's cache; set HF_HOME"))
        };
        let cache = Cache::new(environment::cache_folder().ok_or_else(homeless)?, id);
        let commit = match cache.commit_of(revision) {
            Some(commit) => commit,
            None if hash::is_commit(revision) => revision.into(),
            None => {
                let commit =
                    latest_commit(id, revision).map_err(|cause| cannot_fetch(id, CONFIG, cause))?;
                cache.set_commit_of(revision, &commit)?;
                commit
            }
        };
        Ok(Repository { id: id.into(), snapshot: cache.snapshot(commit) })
    }

    /// Whether `text` has the form `owner/name` or `owner/name@revision`.
    #[doc(hidden)]
    pub fn is_id(text: &str) -> bool {
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
        is_word(revision)
            && id.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name))
    }

    /// The id and the file's name in an `address` such as `owner/name/onnx/model.onnx`.
    #[doc(hidden)]
    pub fn split(address: &str) -> Option<(&str, &str)> {
        let (slash, _) = address.match_indices('/').nth(1)?;
        Some((&address[..slash], &address[slash + 1..])).filter(|(id, _)| Repository::is_id(id))
    }

    /// The local copy of a file such as `onnx/model.onnx`, downloaded if the cache lacks it.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        if name.is_empty() || !stays_inside(name) {
            return Err(Error::Input(format!("{}: {name:?} is outside the repository", self.id)));
        }
        let path = self.snapshot.path(name);
        if !path.exists() && !self.fetch(name)? {
            return Err(cannot_fetch(&self.id, name, "there is no such file"));
        }
        Ok(path)
    }

    /// Whether the repository has a file that models can do without. If so, it is now in the cache.
    pub(super) fn optional_file(&self, name: &str) -> Result<bool> {
        if self.snapshot.path(name).exists() {
            return Ok(true);
        }
        // Offline, the cache stands for the repository, as it does in transformers.
        if self.snapshot.is_known_to_lack(name) || environment::is_offline() {
            return Ok(false);
        }
        let with_hint =
            |error| Error::Hub(format!("{error} (HF_HUB_OFFLINE=1 uses only the cache)"));
        let exists = self.fetch(name).map_err(with_hint)?;
        if !exists {
            self.snapshot.note_lack_of(name);
        }
        Ok(exists)
    }

    /// Downloads a file. False if the hub says that there is none.
    fn fetch(&self, name: &str) -> Result<bool> {
        let commit = self.snapshot.commit();
        let fetch = || {
            let client = Client::new(&self.id)?;
            match client.describe(commit, name)? {
                Answer::Found(remote) => {
                    tracing::info!("downloading {name} of {}", self.id);
                    download::download(&client, &remote, &self.snapshot, name)?;
                    Ok(true)
                }
                Answer::NoSuchFile { .. } => Ok(false),
                // Mirrors give no reason. One that serves this commit's config means this file.
                Answer::NotFound => match client.describe(commit, CONFIG)? {
                    Answer::Found(_) => Ok(false),
                    _ => Err(Failure::lasting(format!(
                        "it does not have commit {commit}, or that file"
                    ))),
                },
            }
        };
        fetch().map_err(|cause: Failure| cannot_fetch(&self.id, name, cause))
    }
}

impl Checkpoint {
    /// Opens the checkpoint in a [`Repository`] such as `sentence-transformers/all-MiniLM-L6-v2`.
    ///
    /// A model that is not supported is refused before its weights are fetched.
    ///
    /// `owner/name/FILE.gguf` is a GGUF file there, with any others that it is split into.
    pub fn from_hub(id: &str) -> Result<Checkpoint> {
        if let Some(opened) = open_gguf(id, Checkpoint::open_gguf) {
            return opened;
        }
        let repository = Repository::open(id)?;
        let folder = repository.snapshot.folder();
        // An adapter is the better reason to give, as its repository often has no config.
        let has_adapter = repository.optional_file(ADAPTER)?;
        if !has_adapter || repository.optional_file(CONFIG)? {
            repository.file(config_name(&repository.file(CONFIG)?)?)?;
        }
        check_supported(&folder)?;
        // A cached index saves asking the hub for a single file that is not there.
        let is_sharded = folder.join(INDEX).exists()
            || (!repository.optional_file(WEIGHTS)? && repository.optional_file(INDEX)?);
        if is_sharded && !folder.join(WEIGHTS).exists() {
            for shard in shard_names(&folder.join(INDEX))? {
                repository.file(&shard)?;
            }
        } else {
            repository.file(WEIGHTS)?;
        }
        Checkpoint::open(folder)
    }
}

/// What `open` makes of the GGUF file at `address`, unless that is not `owner/name/FILE.gguf`.
pub(super) fn open_gguf<T>(
    address: &str,
    open: fn(&Path, Fetch<'_>) -> Result<T>,
) -> Option<Result<T>> {
    let (id, name) = Repository::split(address)?;
    let folder = &name[..name.rfind('/').map_or(0, |slash| slash + 1)];
    name.to_lowercase().ends_with(".gguf").then(|| {
        let repository = Repository::open(id)?;
        let fetch = |other: &str| repository.file(&format!("{folder}{other}")).map(drop);
        open(&repository.file(name)?, &fetch)
    })
}

/// The commit that a revision stands for, which the hub names in its answer about any file.
fn latest_commit(id: &str, revision: &str) -> Result<String, Failure> {
    let client = Client::new(id)?;
    let mut answer = client.describe(revision, CONFIG)?;
    if matches!(answer, Answer::NotFound | Answer::NoSuchFile { commit: None }) {
        answer = client.describe(revision, MODEL_CARD)?;
    }
    match answer {
        Answer::Found(remote) => Ok(remote.commit),
        Answer::NoSuchFile { commit: Some(commit) } => Ok(commit),
        _ if revision == "main" => Err(Failure::lasting("there is no such model")),
        _ => Err(Failure::lasting(format!("there is no such model, or no revision {revision}"))),
    }
}

fn cannot_fetch(id: &str, name: &str, cause: impl Display) -> Error {
    Error::Hub(format!("{id}: cannot fetch {name} from the hub: {cause}"))
}
