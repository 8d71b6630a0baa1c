//! Files from the Hugging Face hub, kept in the cache that its Python client uses.
//!
//! It makes plain requests, because the hub's mirrors answer a ranged GET without the headers that `hf-hub` needs.

use super::checkpoint::{CONFIG, Checkpoint, INDEX, WEIGHTS, config_name, shard_names};
use crate::files::{Staged, stays_inside};
use crate::{Error, Result};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, io};

/// How long the hub may be silent.
const PATIENCE: Duration = Duration::from_secs(60);
/// How often a download logs its progress.
const PROGRESS: Duration = Duration::from_secs(2);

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
            return Err(Error::Input(format!("{id}: a hub id is owner/name")));
        }
        let cache = env::var_os("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
        let cache = cache.ok_or_else(|| failure(id, "there is no home folder for the hub's cache; set HF_HOME"))?;
        let folder = cache.join(format!("models--{}", id.replace('/', "--")));
        let is_commit = |text: &String| text.len() == 40 && text.bytes().all(|digit| digit.is_ascii_hexdigit());
        let branch = folder.join("refs/main");
        let commit = match fs::read_to_string(&branch).ok().filter(is_commit) {
            Some(commit) => commit,
            None => {
                let missing = || failure(id, format!("cannot fetch {CONFIG} from the hub: there is no such model"));
                let response = request("HEAD", id, "main", CONFIG)?.ok_or_else(missing)?;
                let named = response.header("x-repo-commit").map(String::from);
                let commit = named.filter(is_commit).ok_or_else(|| failure(id, "the hub names no commit for it"))?;
                store(&branch, commit.as_bytes())?;
                commit
            }
        };
        Ok(Repository { id: id.into(), snapshot: folder.join("snapshots").join(&commit), commit })
    }

    /// Whether `text` has the form `owner/name`.
    #[doc(hidden)]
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
            return Err(Error::Input(format!("{}: {name:?} is outside the repository", self.id)));
        }
        let missing = || failure(&self.id, format!("cannot fetch {name} from the hub: there is no such file"));
        self.fetch(name)?.ok_or_else(missing)
    }

    /// Brings a file that models can do without into the cache, if the repository has it.
    #[cfg(feature = "tokenizers")]
    pub(super) fn try_for(&self, name: &str) {
        // The cache notes what a commit lacks, so that the hub is asked once.
        let note = self.snapshot.with_file_name("").with_file_name(".no_exist").join(&self.commit).join(name);
        let fetch = || self.fetch(name)?.map_or_else(|| store(&note, io::empty()), |_| Ok(()));
        if let Some(Err(error)) = (!note.exists()).then(fetch) {
            tracing::warn!("going on without {name}: {error}");
        }
    }

    /// None if the repository has no such file.
    fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.snapshot.join(name);
        if !path.exists() {
            let Some(response) = request("GET", &self.id, &self.commit, name)? else { return Ok(None) };
            tracing::info!("downloading {name} of {}", self.id);
            let total = response.header("content-length").and_then(|length| length.parse().ok());
            store(&path, Progress { reader: response.into_reader(), done: 0, total, told: Instant::now() })?;
        }
        Ok(Some(path))
    }
}

/// A download that logs how far it has come.
struct Progress<R> {
    reader: R,
    done: u64,
    total: Option<u64>,
    told: Instant,
}

impl<R: io::Read> io::Read for Progress<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.done += count as u64;
        if self.told.elapsed() >= PROGRESS {
            let total = self.total.map_or(String::new(), |total| format!(" of {}", total.div_ceil(1_000_000)));
            tracing::info!("{}{total} MB", self.done / 1_000_000);
            self.told = Instant::now();
        }
        Ok(count)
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

fn failure(id: &str, cause: impl Display) -> Error {
    Error::Hub(format!("{id}: {cause}"))
}

fn home() -> Option<PathBuf> {
    let caches = || env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    env::var_os("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

/// None if the hub has no such file.
fn request(method: &str, id: &str, revision: &str, name: &str) -> Result<Option<ureq::Response>> {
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
    match request.call() {
        Err(ureq::Error::Status(404, _)) => Ok(None),
        other => other.map(Some).map_err(|cause| failure(id, format!("cannot fetch {name} from the hub: {cause}"))),
    }
}

/// A download that breaks off leaves nothing, and one that races another leaves a whole file.
fn store(path: &Path, contents: impl io::Read) -> Result<()> {
    fs::create_dir_all(path.with_file_name("")).map_err(|cause| Error::file(path, cause))?;
    Staged::new(path, contents)?.commit()
}
