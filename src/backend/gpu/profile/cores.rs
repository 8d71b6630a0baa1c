//! Asking a Vulkan driver how many cores its GPU has. NVIDIA's and AMD's tell, each by an extension.

use ash::{amd, nv, vk};
use wgpu::hal::api::Vulkan;

/// AMD's compute units have 64 lanes. They work in pairs, and a pair is as wide as NVIDIA's core.
const UNITS_IN_A_CORE: u32 = 2;

pub(super) fn reported(adapter: &wgpu::Adapter) -> Option<usize> {
    // SAFETY: nothing is destroyed through the guard.
    let raw = unsafe { adapter.as_hal::<Vulkan>() }?;
    let (instance, capabilities) = (raw.shared_instance(), raw.physical_device_capabilities());
    let version = instance.instance_api_version().min(capabilities.properties().api_version);
    if version < vk::API_VERSION_1_1 {
        return None;
    }
    let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
    let mut amd = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
    let mut query = vk::PhysicalDeviceProperties2::default();
    if capabilities.supports_extension(nv::shader_sm_builtins::NAME) {
        query = query.push_next(&mut nvidia);
    }
    if capabilities.supports_extension(amd::shader_core_properties2::NAME) {
        query = query.push_next(&mut amd);
    }
    // SAFETY: the physical device is this instance's, and both have Vulkan 1.1, which has the call.
    // The query holds only structures of extensions that the device supports.
    unsafe {
        instance
            .raw_instance()
            .get_physical_device_properties2(raw.raw_physical_device(), &mut query)
    };
    let cores = nvidia.shader_sm_count.max(amd.active_compute_unit_count.div_ceil(UNITS_IN_A_CORE));
    (cores > 0).then_some(cores as usize)
}
