//! What has been found out about one adapter and driver, on disk, in a small file for each finding.
//!
//! A file is a checksum and then the finding's bytes. Its name comes from the adapter, the driver
//! and the finding's key. One that is missing or damaged only costs the time to find it out again.

use crate::hash::fnv;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

/// Metal is part of the system, and reports no version of its own.
const APPLE_VERSION: &str = "/System/Library/CoreServices/SystemVersion.plist";

pub(super) struct AdapterFiles {
    folder: PathBuf,
    /// Tells this adapter and driver from any others.
    adapter: String,
}

impl AdapterFiles {
    /// There are none if the driver's version is unknown, as an update would then go unnoticed.
    pub fn new(cache: &Path, adapter: &wgpu::AdapterInfo) -> Option<AdapterFiles> {
        let version = match adapter.backend {
            wgpu::Backend::Metal => fs::read_to_string(APPLE_VERSION).ok()?,
            _ => format!("{}{}", adapter.driver, adapter.driver_info),
        };
        let adapter = format!("{adapter:?} {version}");
        (!version.is_empty()).then(|| AdapterFiles { folder: cache.join("probes"), adapter })
    }

    /// The finding under `key`, which has so many elements.
    pub fn load<T: bytemuck::Pod>(&self, key: &[u8], length: usize) -> Option<Vec<T>> {
        let (path, name) = self.entry(key);
        // Opening a pipe would wait for a writer.
        path.metadata().ok().filter(|file| file.is_file())?;
        let mut file = File::open(path).ok()?;
        let mut stored = [0; size_of::<u64>()];
        let mut finding = vec![T::zeroed(); length];
        file.read_exact(&mut stored).ok()?;
        file.read_exact(bytemuck::cast_slice_mut(&mut finding)).ok()?;
        (stored == checksum(name, bytemuck::cast_slice(&finding))).then_some(finding)
    }

    /// Replaces the file in one step, so that a reader sees all of it or none.
    pub fn store<T: bytemuck::Pod>(&self, key: &[u8], finding: &[T]) -> io::Result<()> {
        let ((path, name), bytes) = (self.entry(key), bytemuck::cast_slice(finding));
        let mut file = self.temporary()?;
        file.write_all(&checksum(name, bytes))?;
        file.write_all(bytes)?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    }

    pub fn can_store(&self) -> bool {
        self.temporary().is_ok()
    }

    fn temporary(&self) -> io::Result<tempfile::NamedTempFile> {
        fs::create_dir_all(&self.folder)?;
        tempfile::NamedTempFile::new_in(&self.folder)
    }

    fn entry(&self, key: &[u8]) -> (PathBuf, u64) {
        let name = fnv(self.adapter.bytes().chain(key.iter().copied()));
        (self.folder.join(format!("{name:016x}")), name)
    }
}

/// It covers the name too, so that a file under another's name is refused.
fn checksum(name: u64, bytes: &[u8]) -> [u8; 8] {
    fnv(name.to_le_bytes().into_iter().chain(bytes.iter().copied())).to_le_bytes()
}
