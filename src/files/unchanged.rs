//! Reading a file that another program may write to meanwhile.

use crate::{Error, Result};
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::time::{Duration, SystemTime};

/// File systems date a write by a clock that ticks at least this often: every 16 ms on Windows,
/// and every 10 ms or less on Linux.
const CLOCK_TICK: Duration = Duration::from_millis(16);

/// An open file that gives what it held when it was opened, or else an error.
///
/// It stays with its contents if another file is renamed over it.
pub(crate) struct UnchangedFile {
    file: File,
    version: Version,
}

/// What a write changes. The inode's change time is left out, since a rename changes that too.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Version {
    length: u64,
    modified: Option<SystemTime>,
}

impl Version {
    fn of(metadata: &Metadata) -> Version {
        Version { length: metadata.len(), modified: metadata.modified().ok() }
    }

    /// Returns once any further write would get a later date. Only a new file has to wait.
    pub fn wait_until_distinct(&self) {
        let age = self.modified.and_then(|modified| modified.elapsed().ok());
        if let Some(rest) = age.and_then(|age| CLOCK_TICK.checked_sub(age)) {
            std::thread::sleep(rest);
        }
    }
}

impl UnchangedFile {
    /// Opens a regular file. A pipe or a device might never end.
    pub fn open(path: &Path) -> Result<UnchangedFile> {
        let open = || {
            if !path.metadata()?.is_file() {
                return Err(io::Error::other("it is not a regular file"));
            }
            let file = File::open(path)?;
            let version = Version::of(&file.metadata()?);
            Ok(UnchangedFile { file, version })
        };
        open().map_err(|cause| Error::file(path, cause))
    }

    pub fn length(&self) -> u64 {
        self.version.length
    }

    pub(super) fn version(&self) -> Version {
        self.version
    }

    /// All of a file of at most `limit` bytes that has not been read from yet.
    pub fn contents(&mut self, limit: u64) -> io::Result<Vec<u8>> {
        if self.length() > limit {
            let cause = format!("it is larger than the limit of {} MiB", limit >> 20);
            return Err(io::Error::other(cause));
        }
        let mut bytes = Vec::new();
        self.file.read_to_end(&mut bytes)?;
        self.check()?;
        Ok(bytes)
    }

    /// Fills `buffer` from `offset` on. Threads can do that at the same time.
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        #[cfg(unix)]
        let outcome = std::os::unix::fs::FileExt::read_exact_at(&self.file, buffer, offset);
        #[cfg(not(unix))]
        let outcome = {
            static CURSOR: std::sync::Mutex<()> = std::sync::Mutex::new(());
            let _turn = crate::sync::lock(&CURSOR);
            let mut file = &self.file;
            file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(buffer))
        };
        // A change to the file is the better explanation of a failure.
        self.check().and(outcome)
    }

    /// Fails if the file has been written to since it was opened.
    pub fn check(&self) -> io::Result<()> {
        let now = Version::of(&self.file.metadata()?);
        if now.length < self.version.length {
            return Err(io::Error::other("the file was cut short after it was opened"));
        }
        if now != self.version {
            return Err(io::Error::other("the file was changed after it was opened"));
        }
        Ok(())
    }
}

impl Read for UnchangedFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        // A write dates the file before it changes any byte, so this comes after the read.
        self.check()?;
        Ok(count)
    }
}

impl Seek for UnchangedFile {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}
