//! The output of each probe on disk, in a file of its own: a checksum, and then the words.
//!
//! A file's name comes from the adapter, the driver, the limits, the shader and its input. What is
//! kept is the evidence and not the verdict, so no change to a probe can meet a stale one. A file
//! that is missing or damaged only costs a new probe.

use super::Subject;
use crate::backend::gpu::Fault;
use crate::hash::fnv;
use gradloom_codegen::Probe;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

/// Metal is part of the system, and reports no version of its own.
const APPLE_VERSION: &str = "/System/Library/CoreServices/SystemVersion.plist";

pub(super) struct ResultFiles {
    folder: PathBuf,
    /// Tells this adapter, driver and limits from any others.
    subject: String,
}

impl ResultFiles {
    /// There are none if the driver's version is unknown, as an update would then go unnoticed.
    pub fn new(cache: &Path, subject: &Subject) -> Option<ResultFiles> {
        let Subject { adapter, claims, fault, .. } = subject;
        let version = match adapter.backend {
            wgpu::Backend::Metal => fs::read_to_string(APPLE_VERSION).ok()?,
            _ => format!("{}{}", adapter.driver, adapter.driver_info),
        };
        let flaw = fault.filter(|fault| matches!(fault, Fault::Flaw(_)));
        let subject = format!("{adapter:?} {version} {claims:?} {flaw:?}");
        (!version.is_empty()).then(|| ResultFiles { folder: cache.join("probes"), subject })
    }

    pub fn load(&self, probe: &Probe) -> Option<Vec<u32>> {
        let (path, key) = self.entry(probe);
        // Opening a pipe would wait for a writer.
        path.metadata().ok().filter(|file| file.is_file())?;
        let mut file = File::open(path).ok()?;
        let mut stored = [0; size_of::<u64>()];
        let mut output = vec![0; probe.output_words];
        file.read_exact(&mut stored).ok()?;
        file.read_exact(bytemuck::cast_slice_mut(&mut output)).ok()?;
        (stored == checksum(key, &output)).then_some(output)
    }

    /// Replaces the file in one step, so that a reader sees all of it or none.
    pub fn store(&self, probe: &Probe, output: &[u32]) -> io::Result<()> {
        let (path, key) = self.entry(probe);
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&checksum(key, output))?;
        file.write_all(bytemuck::cast_slice(output))?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    }

    fn entry(&self, probe: &Probe) -> (PathBuf, u64) {
        let key =
            fnv(self.subject.bytes().chain(probe.kernel.wgsl.bytes()).chain(bytes(&probe.input)));
        (self.folder.join(format!("{key:016x}")), key)
    }
}

/// It covers the key too, so that a file under another's name is refused.
fn checksum(key: u64, output: &[u32]) -> [u8; 8] {
    fnv(key.to_le_bytes().into_iter().chain(bytes(output))).to_le_bytes()
}

fn bytes(words: &[u32]) -> impl Iterator<Item = u8> {
    words.iter().flat_map(|word| word.to_le_bytes())
}
