//! Choosing an adapter, and what to ask of it.

use crate::backend::waiting::{IS_BROWSER, block};
use gradloom_codegen::Target;
use std::ops::RangeInclusive;
use std::sync::LazyLock;
use wgpu::{Adapter, AdapterInfo, CooperativeScalarType, DeviceType, Features};

/// How much of a GPU to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limits {
    /// All that the adapter offers.
    #[default]
    Adapter,
    /// The WebGPU standard's default limits, with no optional features.
    WebGpu,
}

const MATRICES: Features = Features::SUBGROUP
    .union(Features::SHADER_F16)
    .union(Features::SUBGROUP_BARRIER)
    .union(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);

static NATIVE: LazyLock<Vec<Adapter>> = LazyLock::new(|| {
    let listed = block(async {
        crate::Result::<_>::Ok(instance().enumerate_adapters(wgpu::Backends::all()).await)
    });
    let mut adapters = listed.unwrap_or_default();
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    adapters
});

fn instance() -> wgpu::Instance {
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
    // That would add a dispatch to each indirect one, whose grid is the plan's own or has no width.
    descriptor.flags.remove(wgpu::InstanceFlags::VALIDATION_INDIRECT_CALL);
    wgpu::Instance::new(descriptor)
}

/// Every adapter, the likely fastest first. A browser offers one at most, which is good for one
/// device.
pub(crate) async fn all() -> Vec<Adapter> {
    if !IS_BROWSER {
        return NATIVE.clone();
    }
    let power_preference = wgpu::PowerPreference::HighPerformance;
    let request = instance()
        .request_adapter(&wgpu::RequestAdapterOptions { power_preference, ..Default::default() });
    Vec::from_iter(request.await)
}

pub(crate) fn is_software(adapter: &Adapter) -> bool {
    adapter.get_info().device_type == DeviceType::Cpu
}

pub(crate) fn describe(info: &AdapterInfo) -> String {
    let software = if info.device_type == DeviceType::Cpu { ", software" } else { "" };
    match info.backend {
        // A browser may withhold even the name.
        wgpu::Backend::BrowserWebGpu if info.name.is_empty() => {
            format!("the browser's adapter (WebGPU{software})")
        }
        wgpu::Backend::BrowserWebGpu => format!("{} (WebGPU{software})", info.name),
        backend => {
            format!("{} ({backend:?}, {} {}{software})", info.name, info.driver, info.driver_info)
        }
    }
}

/// The features and limits to ask for.
pub(super) fn request(adapter: &Adapter, limits: Limits) -> (Features, wgpu::Limits) {
    match limits {
        Limits::Adapter => {
            let mut wanted = MATRICES | Features::TIMESTAMP_QUERY | Features::PIPELINE_CACHE;
            wanted.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, matrix_side(adapter).is_some());
            (adapter.features() & wanted, adapter.limits())
        }
        Limits::WebGpu => (Features::empty(), wgpu::Limits::default()),
    }
}

/// The side of the largest square matrices of f16 that the adapter multiplies into f32.
fn matrix_side(adapter: &Adapter) -> Option<usize> {
    let sides = adapter.cooperative_matrix_properties().into_iter().filter_map(|shape| {
        let is_square = shape.m_size == shape.n_size && shape.m_size == shape.k_size;
        let is_mixed = (shape.ab_type, shape.cr_type)
            == (CooperativeScalarType::F16, CooperativeScalarType::F32);
        (is_square && is_mixed && matches!(shape.m_size, 8 | 16)).then_some(shape.m_size as usize)
    });
    // Mesa's software driver lists its matrices whatever its subgroups are. With fewer threads than
    // the side it does not open, and with more its compiler crashes, which no probe would survive.
    sides.filter(|&side| !is_software(adapter) || subgroup_sizes(adapter) == (side..=side)).max()
}

/// The sizes that the driver may give a pipeline's subgroups.
pub(super) fn subgroup_sizes(adapter: &Adapter) -> RangeInclusive<usize> {
    let info = adapter.get_info();
    info.subgroup_min_size as usize..=info.subgroup_max_size as usize
}

/// As much of `device` as would be asked for, as generators see it. An application's may have more,
/// or less. It is what the adapter claims, which the [probe](super::probe) then tests.
pub(super) fn target(
    adapter: &Adapter,
    device: &wgpu::Device,
    limits: Limits,
    subgroup_sizes: &RangeInclusive<usize>,
) -> Target {
    // This keeps the shaders for an unfused `fma` within reach of native tests.
    let fuses_fma = limits != Limits::WebGpu || IS_BROWSER;
    let (features, limits) = request(adapter, limits);
    let features = features & device.features();
    let limits = limits.or_worse_values_from(&device.limits());
    let info = adapter.get_info();
    let subgroup = features.contains(Features::SUBGROUP).then_some(*subgroup_sizes.start());
    let binding_bytes =
        limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(i32::MAX as u64);
    Target {
        subgroup,
        least_subgroup: subgroup.filter(|least| least < subgroup_sizes.end()),
        f16: features.contains(Features::SHADER_F16),
        matrix: matrix_side(adapter).filter(|_| features.contains(MATRICES)),
        is_software: is_software(adapter),
        exp_drops_nan: false,
        fuses_fma,
        has_long_loops: true,
        overlaps: info.backend == wgpu::Backend::Vulkan,
        storage_buffers: limits.max_storage_buffers_per_shader_stage as usize,
        binding_bytes: binding_bytes as usize / 256 * 256,
        threads: 1
            << limits
                .max_compute_invocations_per_workgroup
                .min(limits.max_compute_workgroup_size_x)
                .ilog2()
                .min(10),
        workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
        profile: super::profile::presumed(adapter),
    }
}
