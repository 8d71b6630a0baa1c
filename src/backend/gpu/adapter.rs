//! Choosing an adapter, and what to ask of it.

use crate::Limits;
use gradloom_codegen::Target;
use std::sync::LazyLock;
use wgpu::{Adapter, AdapterInfo, CooperativeScalarType, DeviceType, Features};

/// Every adapter, the likely fastest first.
pub(crate) static ADAPTERS: LazyLock<Vec<Adapter>> = LazyLock::new(|| {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let mut adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::all()));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    adapters
});

pub(crate) fn is_software(adapter: &Adapter) -> bool {
    adapter.get_info().device_type == DeviceType::Cpu
}

/// The weight of kernels that a slow adapter of this kind gets through in a tenth of a second.
///
/// An operating system may reset a GPU that spends two seconds on one submit.
pub(super) fn heaviest_submit(adapter: &Adapter) -> u64 {
    match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 100_000_000_000,
        DeviceType::IntegratedGpu | DeviceType::VirtualGpu | DeviceType::Other => 10_000_000_000,
        DeviceType::Cpu => 500_000_000,
    }
}

pub(crate) fn describe(info: &AdapterInfo) -> String {
    let software = if info.device_type == DeviceType::Cpu { ", software" } else { "" };
    format!("{} ({:?}, {} {}{software})", info.name, info.backend, info.driver, info.driver_info)
}

/// The features and limits to ask for, and the same as generators see them.
pub(super) fn request(adapter: &Adapter, limits: Limits) -> (Features, wgpu::Limits, Target) {
    let matrices = Features::SUBGROUP_BARRIER | Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
    let wanted = Features::SUBGROUP | Features::SHADER_F16 | matrices;
    let (features, limits) = match limits {
        Limits::Adapter => (adapter.features() & (wanted | Features::TIMESTAMP_QUERY), adapter.limits()),
        Limits::WebGpu => (Features::empty(), wgpu::Limits::default()),
    };
    let info = adapter.get_info();
    let subgroup = features.contains(Features::SUBGROUP).then_some(info.subgroup_min_size as usize);
    // A subgroup's size cannot be pinned, and a matrix kernel's layout depends on it.
    let has_matrices = features.contains(wanted) && info.subgroup_min_size == info.subgroup_max_size;
    let sides = adapter.cooperative_matrix_properties().into_iter().filter_map(|shape| {
        let is_square = shape.m_size == shape.n_size && shape.m_size == shape.k_size;
        let is_mixed = (shape.ab_type, shape.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32);
        (has_matrices && is_square && is_mixed && matches!(shape.m_size, 8 | 16)).then_some(shape.m_size as usize)
    });
    let binding_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(i32::MAX as u64);
    let target = Target {
        subgroup,
        f16: features.contains(Features::SHADER_F16),
        matrix: sides.max(),
        is_software: is_software(adapter),
        storage_buffers: limits.max_storage_buffers_per_shader_stage as usize,
        binding_bytes: binding_bytes as usize / 256 * 256,
        threads: 1
            << limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x).ilog2().min(10),
        workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
    };
    (features, limits, target)
}
