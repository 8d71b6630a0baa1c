//! Compiled pipelines on disk, so that the next process need not compile them. wgpu offers this on
//! Vulkan only.
//!
//! Each shader has a Vulkan pipeline cache of its own, in a file of its own. One cache for all could
//! never shrink, and processes would overwrite each other's additions to it.
//!
//! A file is a checksum and then wgpu's data. Drivers trust that data, so the checksum keeps a
//! damaged or misplaced file from them. Such a file only costs time.

use crate::sync::lock;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

/// The bytes that the folder is cut back to: the pipelines of some dozens of large models.
const MOST_BYTES: u64 = 256 << 20;
/// No pipeline is this large. It is also how much a device adds before it cuts the folder back.
const LARGEST_FILE: u64 = 16 << 20;
const EXTENSION: &str = "pipeline";

/// The pipelines of one adapter and driver, in a folder that others share.
pub(super) struct PipelineFiles {
    folder: PathBuf,
    adapter: String,
    /// The bytes that may be stored before the folder's size is looked at again.
    allowance: Mutex<u64>,
}

impl PipelineFiles {
    pub fn new(cache: &Path, adapter: &str) -> PipelineFiles {
        let folder = cache.join("pipelines");
        PipelineFiles { folder, adapter: adapter.into(), allowance: Mutex::new(0) }
    }

    /// Has `create` make the pipeline of `wgsl`, with what an earlier process has kept of it.
    pub fn create<T>(
        &self,
        device: &wgpu::Device,
        wgsl: &str,
        create: impl FnOnce(&wgpu::PipelineCache) -> T,
    ) -> T {
        let key = digest((&self.adapter, wgsl));
        let kept = self.load(key);
        let descriptor =
            wgpu::PipelineCacheDescriptor { label: None, data: kept.as_deref(), fallback: true };
        // SAFETY: by its checksum, the data is what `get_data` gave for this adapter and driver.
        // Whoever may write to the cache's folder is trusted not to forge one.
        let cache = unsafe { device.create_pipeline_cache(&descriptor) };
        let pipeline = create(&cache);
        // A cache that has served the pipeline has not grown.
        let is_new = |data: &Vec<u8>| kept.as_ref().is_none_or(|kept| kept.len() != data.len());
        if let Some(Err(cause)) = cache.get_data().filter(is_new).map(|data| self.store(key, &data))
        {
            tracing::debug!("cannot keep a pipeline in {}: {cause}", self.folder.display());
        }
        pipeline
    }

    fn path(&self, key: u64) -> PathBuf {
        self.folder.join(format!("{key:016x}.{EXTENSION}"))
    }

    /// The data under `key`, which becomes the most recently used.
    fn load(&self, key: u64) -> Option<Vec<u8>> {
        let path = self.path(key);
        path.metadata().ok().filter(|file| file.is_file() && file.len() <= LARGEST_FILE)?;
        let contents = fs::read(&path).ok()?;
        let (checksum, data) = contents.split_first_chunk()?;
        // A folder that cannot be written still serves.
        let file = File::options().write(true).open(&path);
        drop(file.and_then(|file| file.set_modified(SystemTime::now())));
        (u64::from_le_bytes(*checksum) == digest((key, data))).then(|| data.into())
    }

    /// Replaces the file in one step, so that a reader sees the old data or the new.
    fn store(&self, key: u64, data: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        self.make_room(data.len() as u64, MOST_BYTES)?;
        // With that extension, what a killed process leaves is removed in its turn.
        let suffix = format!(".{EXTENSION}");
        let mut file = tempfile::Builder::new().suffix(&suffix).tempfile_in(&self.folder)?;
        file.write_all(&digest((key, data)).to_le_bytes())?;
        file.write_all(data)?;
        file.persist(self.path(key)).map(drop).map_err(|failure| failure.error)
    }

    /// Once the allowance is spent, removes the least recently used files beyond `most` bytes.
    fn make_room(&self, bytes: u64, most: u64) -> io::Result<()> {
        let allowance = &mut *lock(&self.allowance);
        if let Some(rest) = allowance.checked_sub(bytes) {
            *allowance = rest;
            return Ok(());
        }
        *allowance = LARGEST_FILE;
        let describe = |entry: io::Result<fs::DirEntry>| {
            let path = entry.ok()?.path();
            let file =
                path.metadata().ok().filter(|_| path.extension() == Some(EXTENSION.as_ref()))?;
            Some((file.modified().ok()?, file.len(), path))
        };
        let mut files = Vec::from_iter(fs::read_dir(&self.folder)?.filter_map(describe));
        files.sort_unstable();
        let mut total = bytes;
        for (_, length, path) in files.into_iter().rev() {
            total += length;
            if total > most {
                // Another process may have been first.
                drop(fs::remove_file(path));
            }
        }
        Ok(())
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn only_what_was_stored_under_a_key_is_loaded() {
        let cache = tempfile::tempdir().unwrap();
        let files = PipelineFiles::new(cache.path(), "adapter");
        files.store(1, b"machine code").unwrap();
        assert_eq!(files.load(1).unwrap(), b"machine code");

        let whole = fs::read(files.path(1)).unwrap();
        fs::write(files.path(2), &whole).unwrap();
        assert_eq!(files.load(2), None);
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped, &whole[..at]] {
                fs::write(files.path(1), damaged).unwrap();
                assert_eq!(files.load(1), None);
            }
        }
    }

    #[test]
    fn the_least_recently_used_pipelines_make_room_and_other_files_stay() {
        let cache = tempfile::tempdir().unwrap();
        let files = PipelineFiles::new(cache.path(), "adapter");
        for key in 0..4 {
            files.store(key, &[0; 92]).unwrap();
            let file = File::options().write(true).open(files.path(key)).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(key)).unwrap();
        }
        let other = files.folder.join("notes.txt");
        fs::write(&other, [0; 1000]).unwrap();
        files.load(0).unwrap();

        PipelineFiles::new(cache.path(), "adapter").make_room(100, 300).unwrap();
        assert_eq!([0, 1, 2, 3].map(|key| files.path(key).exists()), [true, false, false, true]);
        assert!(other.exists());
    }
}
