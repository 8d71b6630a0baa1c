//! The layout of huggingface_hub's cache.
//!
//! ```text
//! .locks/models--OWNER--NAME/HASH.lock    held while that blob is fetched
//! models--OWNER--NAME/
//!     refs/REVISION                       a commit
//!     blobs/HASH                          a file's contents
//!     snapshots/COMMIT/FILE               a link to its blob
//!     .no_exist/COMMIT/FILE               empty, for a file that the commit lacks
//! ```

use super::hash::is_commit;
use crate::files::Staged;
use crate::{Error, Result};
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

/// One repository's part of the cache.
pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// One commit's part of that.
pub(super) struct Snapshot {
    cache: Cache,
    commit: String,
}

impl Cache {
    pub fn new(root: PathBuf, id: &str) -> Cache {
        let name = format!("models--{}", id.replace('/', "--"));
        Cache { folder: root.join(&name), locks: root.join(".locks").join(&name) }
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_commit(text.trim()).then(|| text.trim().into())
    }

    pub fn set_commit_of(&self, revision: &str, commit: &str) -> Result<()> {
        let path = self.folder.join("refs").join(revision);
        create_parent(&path).map_err(|cause| Error::file(&path, cause))?;
        Staged::new(&path, commit.as_bytes())?.commit()
    }

    pub fn snapshot(self, commit: String) -> Snapshot {
        Snapshot { cache: self, commit }
    }
}

impl Snapshot {
    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.folder.join("snapshots").join(&self.commit)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub fn blobs(&self) -> PathBuf {
        self.cache.folder.join("blobs")
    }

    pub fn is_known_to_lack(&self, name: &str) -> bool {
        self.note_path(name).exists()
    }

    /// Notes that the commit has no such file, so that the hub is asked once.
    pub fn note_lack_of(&self, name: &str) {
        let note = self.note_path(name);
        if let Err(cause) = create_parent(&note).and_then(|()| File::create(&note)) {
            tracing::debug!("cannot write {}: {cause}", note.display());
        }
    }

    /// Waits for any other process that is fetching `blob`. None if the file system has no locks.
    pub fn lock(&self, blob: &str) -> io::Result<Option<File>> {
        let path = self.cache.locks.join(format!("{blob}.lock"));
        create_parent(&path)?;
        let file = File::options().create(true).append(true).read(true).open(path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => {
                tracing::info!("waiting for another download of the same file");
                file.lock()?;
                Ok(Some(file))
            }
            Err(TryLockError::Error(_)) => Ok(None),
        }
    }

    /// Makes `blob` the file called `name`. Where there are no links, the blob is moved there.
    pub fn link(&self, name: &str, blob: &str) -> io::Result<()> {
        let path = self.path(name);
        create_parent(&path)?;
        // A link whose blob has been deleted.
        if path.is_symlink() && !path.exists() {
            fs::remove_file(&path)?;
        }
        #[cfg(unix)]
        {
            // Up through the name's own folders, the commit's and `snapshots`.
            let up = "../".repeat(Path::new(name).components().count() + 1);
            let linked = std::os::unix::fs::symlink(format!("{up}blobs/{blob}"), &path);
            if linked.is_ok() || path.exists() {
                return Ok(());
            }
        }
        fs::rename(self.blobs().join(blob), path)
    }

    fn note_path(&self, name: &str) -> PathBuf {
        self.cache.folder.join(".no_exist").join(&self.commit).join(name)
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))
}
