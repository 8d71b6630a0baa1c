//! What a device offers, as a plain value.

use crate::DeviceProfile;

/// The features and limits that kernels may rely on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The size of a subgroup, if shaders may use subgroups.
    pub subgroup: Option<usize>,
    /// The least size that the driver may choose instead, if it chooses one for each pipeline. A
    /// shader that relies on more then has a [`SelfTest`](crate::SelfTest).
    pub least_subgroup: Option<usize>,
    /// Whether shaders may use `f16`.
    pub f16: bool,
    /// The side of the f16 matrices that the device multiplies into f32. Needs `f16`, and subgroups
    /// with barriers of their own.
    pub matrix: Option<usize>,
    /// Whether a CPU emulates it. Its matrix units are then slow to compile for and to run, and
    /// good only for tests.
    pub is_software: bool,
    /// Whether `exp` may turn a NaN into a number, as some browsers' does.
    pub exp_drops_nan: bool,
    /// Whether `fma` is IEEE's, but for subnormals. WGSL lets it round the product too, and give
    /// anything in place of an infinity.
    pub fuses_fma: bool,
    /// Whether a thread may loop any number of times.
    pub has_long_loops: bool,
    /// Whether independent dispatches can run side by side, as Vulkan's barriers let them.
    pub overlaps: bool,
    /// Storage buffers in one kernel.
    pub storage_buffers: usize,
    /// Bytes in one storage binding.
    pub binding_bytes: usize,
    /// Threads in one workgroup, a power of two.
    pub threads: usize,
    /// Bytes of workgroup memory.
    pub workgroup_bytes: usize,
    /// Its size and speeds.
    pub profile: DeviceProfile,
}

impl Target {
    /// The WebGPU standard's default limits, with no optional features.
    pub const WEBGPU: Target = Target {
        subgroup: None,
        least_subgroup: None,
        f16: false,
        matrix: None,
        is_software: false,
        exp_drops_nan: false,
        fuses_fma: false,
        has_long_loops: false,
        overlaps: false,
        storage_buffers: 8,
        binding_bytes: 128 << 20,
        threads: 256,
        workgroup_bytes: 16 << 10,
        profile: DeviceProfile::LARGE,
    };

    /// A desktop GPU with subgroups of 32 and f16.
    pub const SUBGROUPS: Target = Target {
        subgroup: Some(32),
        least_subgroup: None,
        f16: true,
        matrix: None,
        is_software: false,
        exp_drops_nan: false,
        fuses_fma: true,
        has_long_loops: false,
        overlaps: true,
        storage_buffers: 16,
        binding_bytes: 1 << 30,
        threads: 1024,
        workgroup_bytes: 32 << 10,
        profile: DeviceProfile::LARGE,
    };

    /// The same with 16x16 matrix units.
    pub const MATRIX16: Target = Target {
        matrix: Some(16),
        has_long_loops: true,
        workgroup_bytes: 48 << 10,
        ..Target::SUBGROUPS
    };

    /// The same device, for shaders that work with whichever subgroups the driver chooses.
    pub fn with_any_subgroups(&self) -> Target {
        match self.least_subgroup {
            Some(least) => Target { subgroup: Some(least), matrix: None, ..self.clone() },
            None => self.clone(),
        }
    }

    /// The most inputs and outputs of a region. The other bindings are for scratch buffers.
    pub fn region_buffers(&self) -> usize {
        self.storage_buffers.min(24).saturating_sub(if self.matrix.is_some() { 3 } else { 1 })
    }

    pub(crate) fn capabilities(&self) -> naga::valid::Capabilities {
        use naga::valid::Capabilities;
        let mut capabilities = Capabilities::empty();
        capabilities.set(Capabilities::SUBGROUP, self.subgroup.is_some());
        capabilities.set(Capabilities::SHADER_FLOAT16, self.f16);
        capabilities.set(
            Capabilities::COOPERATIVE_MATRIX | Capabilities::SUBGROUP_BARRIER,
            self.matrix.is_some(),
        );
        capabilities
    }
}
