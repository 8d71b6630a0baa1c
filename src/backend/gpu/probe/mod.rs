//! Testing what the shaders assume of an adapter and its driver, before any is trusted with work.
//!
//! `codegen` has the probe's shaders, and judges their results. Here they are run, once for a
//! process, or their results are read from the cache. What is kept there is the evidence and not
//! the verdict, under the shader and its input, so no change to a probe can meet a stale result.

mod dispatch;
mod findings;

pub(crate) use findings::Findings;

use super::Gpu;
use super::adapter_files::AdapterFiles;
use super::fault::{Countdown, Fault};
use crate::Result;
use crate::backend::waiting::{IS_BROWSER, block};
use crate::sync::lock;
use gradloom_codegen::{Probe, Target};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Mutex;
use web_time::Instant;
use wgpu::AdapterInfo;

/// The findings of this process.
static KNOWN: Mutex<Vec<(Subject, Findings)>> = Mutex::new(Vec::new());

/// All that findings depend on.
#[derive(Clone, PartialEq)]
struct Subject {
    adapter: AdapterInfo,
    /// What the adapter claims, within the limits that were asked for.
    claims: Target,
    subgroup_sizes: RangeInclusive<usize>,
    fault: Option<Fault>,
}

/// A probe under way.
struct Examination {
    /// A device [apart](Gpu::apart), which keeps no pipelines on disk.
    gpu: Gpu,
    files: Option<AdapterFiles>,
    /// What the results depend on, besides the adapter and the probe.
    conditions: String,
    findings: Findings,
    /// Whether every shader has run. An error may pass, as a lack of memory does.
    is_conclusive: bool,
}

impl Gpu {
    /// What holds of this device, whose target is still what the adapter claims.
    pub(super) async fn probe(
        &self,
        adapter: &AdapterInfo,
        subgroup_sizes: RangeInclusive<usize>,
        cache: Option<&Path>,
    ) -> Findings {
        let subject = Subject {
            adapter: adapter.clone(),
            // No probe depends on it, and tests set many.
            claims: Target { binding_bytes: 0, ..self.target.clone() },
            subgroup_sizes,
            fault: self.countdown.fault_in_probe(),
        };
        if IS_BROWSER {
            return self.recall_or_examine(subject, cache).await;
        }
        // Threads that open devices at once wait for the first one's findings.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = lock(&TURN);
        block(async { Result::<_>::Ok(self.recall_or_examine(subject, cache).await) })
            .expect("a native wait blocks")
    }

    async fn recall_or_examine(&self, subject: Subject, cache: Option<&Path>) -> Findings {
        if let Some((_, findings)) = lock(&KNOWN).iter().find(|(known, _)| *known == subject) {
            return findings.clone();
        }
        let began = Instant::now();
        let mut gpu = self.apart();
        gpu.pipeline_files = None;
        gpu.countdown = Countdown::new(subject.fault);
        let flaw = subject.fault.filter(|fault| matches!(fault, Fault::Flaw(_)));
        let mut examination = Examination {
            gpu,
            files: cache.and_then(|cache| AdapterFiles::new(cache, &subject.adapter)),
            conditions: format!("{:?} {flaw:?}", subject.claims),
            findings: Findings::default(),
            is_conclusive: true,
        };
        examination.run_all(&subject).await;

        let Examination { gpu, findings, is_conclusive, .. } = examination;
        let shaders = gpu.counters().compilations;
        tracing::debug!("probed the GPU with {shaders} shaders in {:.2?}", began.elapsed());
        if let Some(objection) = findings.objection_to_most_links() {
            tracing::warn!("a link on {} will decline work: {objection}", self.description);
        }
        if is_conclusive {
            lock(&KNOWN).push((subject, findings.clone()));
        }
        findings
    }
}

impl Examination {
    async fn run_all(&mut self, Subject { claims, subgroup_sizes, .. }: &Subject) {
        let plain = [Probe::of_integers(claims), Probe::of_floats(claims)];
        for probe in plain.into_iter().chain(Probe::of_f16(claims)) {
            self.run(&probe).await;
        }
        if claims.subgroup.is_some() {
            let output = self.run(&Probe::of_subgroups(claims, subgroup_sizes.clone())).await;
            self.findings.subgroup = output.map(|words| words[0] as usize);
        }
        // A matrix kernel for the wrong subgroups may never end, so this one comes after their test.
        if let Some(probe) = Probe::of_matrices(&self.findings.applied_to(claims)) {
            self.run(&probe).await;
        }
    }

    /// Adds what `probe` finds, and gives its output if it has run.
    async fn run(&mut self, probe: &Probe) -> Option<Vec<u32>> {
        let output = self.output(probe).await;
        for &assumption in probe.assumptions {
            let verdict = match &output {
                Ok(words) => probe.judge(assumption, words),
                Err(error) => Err(format!("its test did not run, as {error}")),
            };
            self.findings.record(assumption, verdict);
        }
        self.is_conclusive &= output.is_ok();
        output.ok()
    }

    async fn output(&self, probe: &Probe) -> Result<Vec<u32>> {
        let input = bytemuck::cast_slice(&probe.input);
        let key = [self.conditions.as_bytes(), probe.kernel.wgsl.as_bytes(), input].concat();
        let files = self.files.as_ref();
        if let Some(kept) = files.and_then(|files| files.load(&key, probe.output_words)) {
            return Ok(kept);
        }
        let output = self.gpu.run_probe(probe).await?;
        if let Some(Err(cause)) = files.map(|files| files.store(&key, &output)) {
            tracing::debug!("cannot keep the probe's results: {cause}");
        }
        Ok(output)
    }
}
