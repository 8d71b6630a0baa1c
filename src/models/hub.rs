//! Files from the Hugging Face hub, kept in the cache that its Python client uses.

use super::checkpoint::{CONFIG, Checkpoint, INDEX, WEIGHTS, config_name, shard_names};
use crate::files::{Staged, stays_inside};
use crate::{Error, Result};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

/// How long the hub may be silent.
const PATIENCE: Duration = Duration::from_secs(60);

/// One commit of a model's repository on the hub.
///
/// `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT` and `HF_TOKEN` mean what they do in Python.
pub struct Repository {
    id: String,
    commit: String,
    /// Where the cache keeps this commit's files.
    snapshot: PathBuf,
}

impl Repository {
    /// The main branch of `owner/name`, as the cache last saw it, or else as the hub has it now.
    pub fn open(id: &str) -> Result<Repository> {
        if !Repository::is_id(id) {
            return Err(Error::file(id, "a hub id is owner/name"));
        }
        let cache = env::var_os("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
        let cache = cache.ok_or_else(|| Error::file(id, "there is no home folder for the hub's cache; set HF_HOME"))?;
        let folder = cache.join(format!("models--{}", id.replace('/', "--")));
        let is_commit = |text: &String| text.len() == 40 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
        let branch = folder.join("refs/main");
        let commit = match fs::read_to_string(&branch).ok().filter(is_commit) {
            Some(commit) => commit,
            None => {
                let named = request("HEAD", id, "main", CONFIG)?.header("x-repo-commit").map(String::from);
                let commit =
                    named.filter(is_commit).ok_or_else(|| Error::file(id, "the hub names no commit for it"))?;
                store(&branch, commit.as_bytes())?;
                commit
            }
        };
        Ok(Repository { id: id.into(), snapshot: folder.join("snapshots").join(&commit), commit })
    }

    /// Whether `text` has the form `owner/name`.
    pub fn is_id(text: &str) -> bool {
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        text.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name))
    }

    /// The local copy of a file such as `onnx/model.onnx`, which is downloaded if the cache lacks it.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        if !stays_inside(name) {
            return Err(Error::file(&self.id, format!("{name:?} is outside the repository")));
        }
        let path = self.snapshot.join(name);
        if !path.exists() {
            let response = request("GET", &self.id, &self.commit, name)?;
            tracing::info!("downloading {name} of {}", self.id);
            store(&path, response.into_reader())?;
        }
        Ok(path)
    }
}

impl Checkpoint {
    /// Opens the checkpoint in a [`Repository`] such as `sentence-transformers/all-MiniLM-L6-v2`.
    pub fn from_hub(id: &str) -> Result<Checkpoint> {
        let repository = Repository::open(id)?;
        repository.file(config_name(&repository.file(CONFIG)?)?)?;
        // A cached index saves asking the hub for a single file that is not there.
        let single = (!repository.snapshot.join(INDEX).exists()).then(|| repository.file(WEIGHTS));
        if !matches!(single, Some(Ok(_))) {
            let index = repository.file(INDEX).map_err(|error| single.and_then(Result::err).unwrap_or(error))?;
            shard_names(&index)?.iter().try_for_each(|name| repository.file(name).map(drop))?;
        }
        Checkpoint::open(&repository.snapshot)
    }
}

fn home() -> Option<PathBuf> {
    let caches = || env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    env::var_os("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

fn request(method: &str, id: &str, revision: &str, name: &str) -> Result<ureq::Response> {
    // Large files redirect to another host, which must not see the token.
    let agent = ureq::builder().redirect_auth_headers(ureq::RedirectAuthHeaders::SameHost);
    let agent = agent.try_proxy_from_env(true).timeout_connect(PATIENCE).timeout_read(PATIENCE).build();
    let endpoint = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let mut request =
        agent.request(method, &format!("{}/{id}/resolve/{revision}/{name}", endpoint.trim_end_matches('/')));
    let token = env::var("HF_TOKEN").ok().or_else(|| fs::read_to_string(home()?.join("token")).ok());
    if let Some(token) = token.as_deref().map(str::trim).filter(|token| !token.is_empty()) {
        // The client's own complaint would quote the token.
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::Input("the hub token has a character that no token has".into()));
        }
        request = request.set("Authorization", &format!("Bearer {token}"));
    }
    request.call().map_err(|cause| Error::file(id, format!("cannot fetch {name} from the hub: {cause}")))
}

/// A download that breaks off leaves nothing, and one that races another leaves a whole file.
fn store(path: &Path, contents: impl std::io::Read) -> Result<()> {
    fs::create_dir_all(path.with_file_name("")).map_err(|cause| Error::file(path, cause))?;
    Staged::new(path, contents)?.commit()
}
