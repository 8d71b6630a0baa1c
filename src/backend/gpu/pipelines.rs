//! Compiling shaders, each once for a device as long as a program has it.

use super::Gpu;
use super::errors::Verdict;
use crate::Result;
use crate::backend::waiting::{IS_BROWSER, block};
use crate::sync::lock;
use gradloom_codegen::{Binding, Kernel};
use indexmap::IndexMap;
use std::sync::{Arc, Mutex};

/// The most pipelines that are kept although no program has them. A large one takes half a
/// megabyte of the host's memory, and this many let a whole model be compiled again at once.
const MOST_IDLE: usize = 256;

/// Pipelines by their source, the oldest first.
pub(super) type Cache = Mutex<IndexMap<String, Pipeline>>;

#[derive(Clone)]
pub(super) struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    /// Counts the clones. The cache has one.
    clones: Arc<()>,
}

impl Pipeline {
    /// Whether only the cache has it.
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.clones) == 1
    }
}

/// A pipeline that may yet turn out to be invalid. One from the cache has no verdict to wait for.
pub(super) struct Unproven(Pipeline, Option<Verdict>);

impl Gpu {
    /// Compiles a shader ahead of its use.
    pub fn prepare(&self, kernel: &Kernel) -> Result<()> {
        self.pipeline(kernel).map(drop)
    }

    /// Frees the pipelines of these shaders now, but for those that a program still has.
    pub fn forget<'k>(&self, kernels: impl IntoIterator<Item = &'k Kernel>) {
        let cache = &mut *lock(&self.pipelines);
        for kernel in kernels {
            if cache.get(&kernel.wgsl).is_some_and(Pipeline::is_idle) {
                cache.shift_remove(&kernel.wgsl);
            }
        }
    }

    pub(super) fn pipeline(&self, kernel: &Kernel) -> Result<Pipeline> {
        block(self.prove(kernel, self.start(kernel)))
    }

    /// Compiles a shader on this thread, or has the browser begin to.
    pub(super) fn start(&self, kernel: &Kernel) -> Unproven {
        if let Some(known) = lock(&self.pipelines).get(&kernel.wgsl) {
            self.counters().cache_hits += 1;
            return Unproven(known.clone(), None);
        }
        let (pipeline, verdict) = self.watch(|| self.compile(kernel));
        Unproven(pipeline, Some(verdict))
    }

    pub(super) async fn prove(
        &self,
        kernel: &Kernel,
        Unproven(pipeline, verdict): Unproven,
    ) -> Result<Pipeline> {
        if let Some(verdict) = verdict {
            self.judge(|| format!("compile a {} shader", kernel.name), verdict).await?;
            self.counters().compilations += 1;
            let cache = &mut *lock(&self.pipelines);
            cache.insert(kernel.wgsl.clone(), pipeline.clone());
            forget_oldest_idle(cache);
        }
        Ok(pipeline)
    }

    fn compile(&self, kernel: &Kernel) -> Pipeline {
        let label = Some(kernel.name);
        let wgsl = if self.countdown.spoils_shader() { "spoilt" } else { &kernel.wgsl };
        // Browsers require this directive, and naga refuses it.
        let directive =
            if IS_BROWSER && self.target.subgroup.is_some() { "enable subgroups;\n" } else { "" };
        let source = wgpu::ShaderModuleDescriptor {
            label,
            source: wgpu::ShaderSource::Wgsl([directive, wgsl].concat().into()),
        };
        // SAFETY: every loop that the generators write has a bounded count. Every position is in
        // range of a buffer that the plan has sized, by construction or by a clamp where it comes
        // from data. Integer division goes through functions that guard the divisor.
        let module = unsafe {
            self.device.create_shader_module_trusted(source, wgpu::ShaderRuntimeChecks::unchecked())
        };

        // A derived layout would lack any buffer that the shader turns out not to use.
        let entry =
            |(binding, &Binding { writes, .. }): (u32, &Binding)| wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer {
                    ty: wgpu::BufferBindingType::Storage { read_only: !writes },
                    has_dynamic_offset: false,
                    min_binding_size: wgpu::BufferSize::new(16),
                },
                count: None,
            };
        let entries: Vec<_> = (0..).zip(&kernel.bindings).map(entry).collect();
        let layout = self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label,
            entries: &entries,
        });
        let layouts = wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 0,
        };
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&self.device.create_pipeline_layout(&layouts)),
            module: &module,
            entry_point: Some("main"),
            // Kernels write workgroup memory before they read it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        Pipeline { pipeline, layout, clones: Arc::default() }
    }
}

/// Without this, a device would keep every shader of every dropped program.
fn forget_oldest_idle(cache: &mut IndexMap<String, Pipeline>) {
    let idle = cache.values().filter(|pipeline| pipeline.is_idle()).count();
    let mut excess = idle.saturating_sub(MOST_IDLE);
    cache.retain(|_, pipeline| {
        let is_forgotten = excess > 0 && pipeline.is_idle();
        excess -= usize::from(is_forgotten);
        !is_forgotten
    });
}
