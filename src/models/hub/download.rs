//! Bringing one file into the cache: resumed where it breaks off, and verified before it is used.

use super::cache::Snapshot;
use super::client::{Body, Client, RemoteFile};
use super::failure::{Backoff, Failure};
use crate::hash::fnv;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::{Duration, Instant};
use tempfile::TempPath;

/// How often a download logs its progress.
const PROGRESS: Duration = Duration::from_secs(2);
/// More than a socket gives at once.
const BUFFER_BYTES: usize = 1 << 18;
const MEGABYTE: u64 = 1_000_000;

/// Makes `remote` the snapshot's file called `name`.
pub(super) fn download(
    client: &Client,
    remote: &RemoteFile,
    snapshot: &Snapshot,
    name: &str,
) -> Result<(), Failure> {
    let blob = match (&remote.hash, remote.size) {
        (Some(hash), _) => hash.digits().to_string(),
        (None, Some(_)) => {
            tracing::warn!("the server gives no hash for {name}, so only its size is verified");
            format!("{}-{:016x}", snapshot.commit(), fnv(name.bytes()))
        }
        (None, None) => return Err(Failure::lasting("it gives no size or hash to verify it by")),
    };
    let lock = snapshot.lock(&blob)?;
    // Another process may have fetched it meanwhile, and another commit may have the same file.
    if snapshot.path(name).exists() {
        return Ok(());
    }
    let blobs = snapshot.blobs();
    let path = blobs.join(&blob);
    if !path.exists() || !is_intact(remote, &path)? {
        fs::create_dir_all(&blobs)?;
        // A failure removes the partial file. If the process is killed, the next one takes it up,
        // which is safe only under a lock.
        let partial = match lock {
            Some(_) => TempPath::try_from_path(blobs.join(format!("{blob}.incomplete")))?,
            None => tempfile::Builder::new()
                .make_in(&blobs, |path| File::create_new(path))?
                .into_temp_path(),
        };
        receive_verified(client, remote, name, &partial)?;
        partial.persist(&path).map_err(|failure| failure.error)?;
    }
    Ok(snapshot.link(name, &blob)?)
}

fn is_intact(remote: &RemoteFile, path: &Path) -> io::Result<bool> {
    let length = path.metadata()?.len();
    if remote.size.is_some_and(|size| size != length) {
        return Ok(false);
    }
    remote.hash.as_ref().map_or(Ok(true), |hash| hash.matches(path))
}

fn receive_verified(
    client: &Client,
    remote: &RemoteFile,
    name: &str,
    path: &Path,
) -> Result<(), Failure> {
    let mut file = File::options().create(true).write(true).truncate(false).open(path)?;
    // The fault may lie in what an earlier process left, so there is a second try from the start.
    for _ in 0..2 {
        receive(client, remote, name, &mut file)?;
        if is_intact(remote, path)? {
            return Ok(file.sync_all()?);
        }
        file.set_len(0)?;
    }
    Err(Failure::lasting("what arrives does not have the size and hash that the hub gives for it"))
}

/// Completes `file`. It goes on for as long as its tries get further.
fn receive(
    client: &Client,
    remote: &RemoteFile,
    name: &str,
    file: &mut File,
) -> Result<(), Failure> {
    let mut backoff = Backoff::default();
    let mut furthest = file.metadata()?.len();
    while let Err(failure) = receive_rest(client, remote, name, file) {
        let length = file.metadata()?.len();
        if length > furthest {
            furthest = length;
            backoff = Backoff::default();
        }
        backoff.wait_after(failure)?;
    }
    Ok(())
}

/// Makes one request for the bytes that `file` lacks.
fn receive_rest(
    client: &Client,
    remote: &RemoteFile,
    name: &str,
    file: &mut File,
) -> Result<(), Failure> {
    let length = file.metadata()?.len();
    if remote.size.is_some_and(|size| length >= size) {
        return Ok(());
    }
    let Body { start, reader } = client.body(remote, length)?;
    file.set_len(start)?;
    file.seek(SeekFrom::Start(start))?;
    // One byte too many is enough to show that it is another file.
    let mut reader =
        reader.take(remote.size.map_or(u64::MAX, |size| (size - start).saturating_add(1)));
    let mut progress = Progress { name, done: start, total: remote.size, told: Instant::now() };
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match reader.read(&mut buffer) {
            Ok(0) if remote.size.is_some_and(|size| progress.done < size) => {
                return Err(progress.broken_off("the connection was closed"));
            }
            Ok(0) => return Ok(()),
            Ok(count) => {
                file.write_all(&buffer[..count])?;
                progress.advance(count);
            }
            Err(cause) => return Err(progress.broken_off(&cause.to_string())),
        }
    }
}

/// How far a download has come, in bytes.
struct Progress<'n> {
    name: &'n str,
    done: u64,
    total: Option<u64>,
    told: Instant,
}

impl Progress<'_> {
    fn advance(&mut self, count: usize) {
        self.done += count as u64;
        if let Some(total) = self.total {
            let (task, done) = (self.name, self.done);
            tracing::trace!(target: "gradloom::progress", task, done, total, in_bytes = true);
        }
        if self.told.elapsed() >= PROGRESS {
            let total = self.total.map(|total| format!(" of {}", total.div_ceil(MEGABYTE)));
            let (done, total) = (self.done / MEGABYTE, total.unwrap_or_default());
            tracing::info!(target: "gradloom::progress", "{done}{total} MB");
            self.told = Instant::now();
        }
    }

    fn broken_off(&self, cause: &str) -> Failure {
        Failure::passing(format!("the download broke off after {} bytes: {cause}", self.done))
    }
}
