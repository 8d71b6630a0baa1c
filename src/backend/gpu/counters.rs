//! Counts of transfers and work.

/// What a device's GPU has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Copies from the host.
    pub uploads: u64,
    /// Their bytes.
    pub uploaded_bytes: u64,
    /// Copies to the host.
    pub downloads: u64,
    /// Their bytes.
    pub downloaded_bytes: u64,
    /// Buffers that were made for tensors.
    pub allocations: u64,
    /// Shaders that were run.
    pub dispatches: u64,
    /// Batches of dispatches or copies that were handed to the GPU.
    pub submits: u64,
    /// Shaders that were compiled.
    pub compilations: u64,
    /// Shaders that a program needed and an earlier one had compiled.
    pub cache_hits: u64,
}
