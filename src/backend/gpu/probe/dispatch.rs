//! Running one shader outside any program: a probe, or a pipeline's self-test.

use crate::backend::gpu::pipelines::Pipeline;
use crate::backend::gpu::sizes::Sizes;
use crate::backend::gpu::{Buffer, Gpu};
use crate::{Error, Result};
use gradloom_codegen::{Binding, Kernel, Probe, SelfTest};

impl Gpu {
    pub(super) async fn run_probe(&self, probe: &Probe) -> Result<Vec<u32>> {
        let Probe { kernel, input, output_words, .. } = probe;
        let pipeline = self.pipeline_async(kernel).await?;
        let mut output = vec![0; *output_words];
        let input = bytemuck::cast_slice(input);
        self.run_alone(kernel, &pipeline, [1; 3], input, bytemuck::cast_slice_mut(&mut output))
            .await?;
        Ok(output)
    }

    /// It is an error if `kernel` relies on a size of subgroups that its new pipeline has not got.
    pub(in crate::backend::gpu) async fn confirm_subgroups(
        &self,
        kernel: &Kernel,
        pipeline: &Pipeline,
    ) -> Result<()> {
        if !SelfTest::is_in(kernel) {
            return Ok(());
        }
        let mut outcome = [0; SelfTest::BYTES];
        self.apart().run_alone(kernel, pipeline, SelfTest::GRID, &[], &mut outcome).await?;
        match SelfTest::has_passed(&outcome) {
            true => Ok(()),
            false => Err(Error::Device(format!(
                "the driver chose another size for a {} shader than for the probe",
                kernel.name
            ))),
        }
    }

    /// Binds `input` wherever the shader only reads, and zeros as long as `output` wherever it
    /// writes. The first of those comes back.
    async fn run_alone(
        &self,
        kernel: &Kernel,
        pipeline: &Pipeline,
        [x, y, z]: [u32; 3],
        input: &[u8],
        output: &mut [u8],
    ) -> Result<()> {
        let buffer = |binding: &Binding| match binding.writes {
            true => self.allocate(output.len()),
            false => self.upload(input),
        };
        let buffers: Vec<Buffer> = kernel.bindings.iter().map(buffer).collect::<Result<_>>()?;
        let sizes = Sizes::default().of(self, kernel)?;
        let bound = buffers.iter().map(|buffer| &**buffer).chain(&sizes);
        let entries = Vec::from_iter((0..).zip(bound).map(|(binding, buffer)| {
            wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() }
        }));
        let group =
            wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries };
        let dispatch = |pass: &mut wgpu::ComputePass<'_>| {
            pass.set_pipeline(&pipeline.pipeline);
            pass.set_bind_group(0, &self.device.create_bind_group(&group), &[]);
            pass.dispatch_workgroups(x, y, z);
        };
        self.send("test a shader", || {
            self.record(|encoder| encoder.pass(|pass, _| dispatch(pass)))
        })?;
        let written = kernel.bindings.iter().position(|binding| binding.writes);
        self.read(vec![(&buffers[written.expect("a test has an output")], output)], || ()).await
    }
}
