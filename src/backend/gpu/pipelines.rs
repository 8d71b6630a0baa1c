//! Compiling shaders, each once for a device as long as a program has it.

use super::Gpu;
use super::errors::Verdict;
use crate::backend::waiting::{IS_BROWSER, block};
use crate::sync::lock;
use crate::{Error, Result};
use gradloom_codegen::{Binding, Kernel};
use indexmap::IndexMap;
use rayon::prelude::*;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use web_time::{Duration, Instant};

/// The most pipelines that are kept although no program has them. A large one takes half a
/// megabyte of the host's memory, and this many let a whole model be compiled again at once.
const MOST_IDLE: usize = 256;
/// A shader that takes longer to compile is logged. A first result waits for the slowest.
const SLOW: Duration = Duration::from_millis(500);

/// The bytes of a long shader. NVIDIA's driver has taken 2 s over a row kernel of 17 KB, whose loads
/// are unrolled.
const LONG_SOURCE: usize = 12 << 10;

/// Pipelines by their [`code`], the oldest first.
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
pub(crate) struct Unproven(Pipeline, Option<Verdict>);

/// What has come of compiling some shaders, by their [`code`].
#[derive(Default)]
pub(crate) struct Pipelines<'k>(HashMap<&'k str, Result<Pipeline>>);

impl Pipelines<'_> {
    /// Why one of the shaders does not compile, if that is so.
    pub fn failure(&self, kernel: &Kernel) -> Option<&Error> {
        self.0[code(kernel)].as_ref().err()
    }

    pub(super) fn get(&self, kernel: &Kernel) -> Pipeline {
        self.0[code(kernel)].clone().expect("it has compiled")
    }
}

impl Gpu {
    /// Compiles each distinct shader on the threads of the current pool, or has the browser begin
    /// to.
    pub fn start_all<'k>(&self, kernels: &[&'k Kernel]) -> Vec<(&'k Kernel, Unproven)> {
        let began = Instant::now();
        let distinct: IndexMap<&str, &Kernel> =
            kernels.iter().map(|&kernel| (code(kernel), kernel)).collect();
        // Some take a hundred times as long as others. So each thread takes the slowest that is left.
        let mut queue = Vec::from_iter(distinct.into_values().enumerate());
        queue.sort_by_key(|(_, kernel)| std::cmp::Reverse(slowness(kernel)));
        let start = |(number, kernel)| (number, (kernel, self.start(kernel)));
        let mut started: Vec<_> = queue.into_iter().par_bridge().map(start).collect();
        started.sort_unstable_by_key(|&(number, _)| number);
        tracing::debug!("compiled {} shaders in {:.2?}", started.len(), began.elapsed());
        started.into_iter().map(|(_, started)| started).collect()
    }

    /// Waits for the verdict on each shader, even after one has failed.
    pub async fn prove_all<'k>(&self, started: Vec<(&'k Kernel, Unproven)>) -> Pipelines<'k> {
        let mut pipelines = Pipelines::default();
        for (kernel, unproven) in started {
            pipelines.0.insert(code(kernel), self.prove(kernel, unproven).await);
        }
        pipelines
    }

    /// Compiles a shader ahead of its use.
    pub fn prepare(&self, kernel: &Kernel) -> Result<()> {
        self.pipeline(kernel).map(drop)
    }

    /// Frees the pipelines of these shaders now, but for those that a program still has.
    pub fn forget<'k>(&self, kernels: impl IntoIterator<Item = &'k Kernel>) {
        let cache = &mut *lock(&self.pipelines);
        for kernel in kernels {
            if cache.get(code(kernel)).is_some_and(Pipeline::is_idle) {
                cache.shift_remove(code(kernel));
            }
        }
    }

    pub(super) fn pipeline(&self, kernel: &Kernel) -> Result<Pipeline> {
        block(self.pipeline_async(kernel))
    }

    pub(super) async fn pipeline_async(&self, kernel: &Kernel) -> Result<Pipeline> {
        self.prove(kernel, self.start(kernel)).await
    }

    /// Compiles a shader on this thread, or has the browser begin to.
    fn start(&self, kernel: &Kernel) -> Unproven {
        if let Some(known) = lock(&self.pipelines).get(code(kernel)) {
            self.counters().cache_hits += 1;
            return Unproven(known.clone(), None);
        }
        let began = Instant::now();
        let (pipeline, verdict) = self.watch(|| self.compile(kernel));
        if began.elapsed() > SLOW {
            let summary = kernel.wgsl.lines().next().unwrap_or_default().trim_matches(['/', ' ']);
            tracing::debug!("{:.2?} to compile {summary}", began.elapsed());
        }
        Unproven(pipeline, Some(verdict))
    }

    async fn prove(
        &self,
        kernel: &Kernel,
        Unproven(pipeline, verdict): Unproven,
    ) -> Result<Pipeline> {
        if let Some(verdict) = verdict {
            self.judge(|| format!("compile the shader `{}`", kernel.name), verdict).await?;
            self.counters().compilations += 1;
            self.confirm_subgroups(kernel, &pipeline).await?;
            let cache = &mut *lock(&self.pipelines);
            cache.insert(code(kernel).into(), pipeline.clone());
            forget_oldest_idle(cache);
        }
        Ok(pipeline)
    }

    fn compile(&self, kernel: &Kernel) -> Pipeline {
        let label = Some(kernel.name);
        let wgsl = &*self.countdown.source(code(kernel));
        // Browsers require this directive, and naga refuses it.
        let directive =
            if IS_BROWSER && self.target.subgroup.is_some() { "enable subgroups;\n" } else { "" };
        let source = wgpu::ShaderModuleDescriptor {
            label,
            source: wgpu::ShaderSource::Wgsl([directive, wgsl].concat().into()),
        };
        let checks = match kernel.is_generated {
            true => wgpu::ShaderRuntimeChecks::unchecked(),
            false => wgpu::ShaderRuntimeChecks::checked(),
        };
        // SAFETY: a user's shader keeps all checks. Every loop that the generators write has a bounded
        // count. Every position is in range of a buffer that the plan has sized, by construction or by
        // a clamp where it comes from data. Integer division goes through functions that guard the
        // divisor. A shader that shapes share is, with the sizes that its dispatch binds, the one
        // generated for that shape.
        let module = unsafe { self.device.create_shader_module_trusted(source, checks) };

        // A derived layout would lack any buffer that the shader turns out not to use.
        let storage = |own: &Binding| wgpu::BufferBindingType::Storage { read_only: !own.writes };
        let uniform = (!kernel.sizes.is_empty()).then_some(wgpu::BufferBindingType::Uniform);
        let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: false,
                min_binding_size: wgpu::BufferSize::new(least_bytes(kernel, ty)),
            },
            count: None,
        };
        let entries: Vec<_> =
            (0..).zip(kernel.bindings.iter().map(storage).chain(uniform)).map(entry).collect();
        let layout = self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label,
            entries: &entries,
        });
        let layouts = wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: 0,
        };
        let layouts = self.device.create_pipeline_layout(&layouts);
        let create = |cache: Option<&wgpu::PipelineCache>| {
            self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&layouts),
                module: &module,
                entry_point: Some("main"),
                // Generated kernels write workgroup memory before they read it.
                compilation_options: wgpu::PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: !kernel.is_generated,
                    ..Default::default()
                },
                cache,
            })
        };
        let pipeline = match &self.pipeline_files {
            Some(files) => files.create(&self.device, wgsl, |cache| create(Some(cache))),
            None => create(None),
        };
        Pipeline { pipeline, layout, clones: Arc::default() }
    }
}

/// The least that a binding of `kernel` takes: all its sizes, or one quad of an array.
fn least_bytes(kernel: &Kernel, ty: wgpu::BufferBindingType) -> u64 {
    match ty {
        wgpu::BufferBindingType::Uniform => size_of_val(&kernel.sizes[..]) as u64,
        wgpu::BufferBindingType::Storage { .. } => 16,
    }
}

/// A shader's source without the comment at its head, which describes the whole region. Different
/// regions often have some shader in common, such as the main loop of a split product.
fn code(kernel: &Kernel) -> &str {
    // A user's keeps it, and so never shares the unchecked pipeline of a generated one that it copies.
    if !kernel.is_generated {
        return &kernel.wgsl;
    }
    let header = kernel.wgsl.split_inclusive('\n').take_while(|line| line.starts_with("//"));
    &kernel.wgsl[header.map(str::len).sum()..]
}

/// Orders shaders by the time that they may take to compile. Those for matrix units take ten times
/// as long as most others of their length. But a long one of the others can take longest of all.
fn slowness(kernel: &Kernel) -> (bool, bool, usize) {
    let (has_matrices, length) = (kernel.effort.matrix_products > 0.0, code(kernel).len());
    (!has_matrices && length >= LONG_SOURCE, has_matrices, length)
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
