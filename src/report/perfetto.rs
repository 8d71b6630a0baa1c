//! A profile in the JSON trace event format, which Perfetto and Chrome open.

use super::occupancy::Occupancy;
use crate::{Processor, Profile};
use serde_json::json;

impl Profile {
    /// A trace for Perfetto, with a track for each backend and one for memory.
    ///
    /// Kernels are timed one by one, so the trace lays them end to end. It does not show the gaps
    /// of a real run.
    pub fn to_perfetto(&self) -> String {
        const TRACKS: [Processor; 3] = [Processor::Gpu, Processor::Cpu, Processor::Reference];
        let mut events = vec![
            json!({"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "gradloom"}}),
        ];
        for (track, backend) in (1..).zip(TRACKS) {
            let args = json!({"name": backend.to_string()});
            events.push(
                json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": args}),
            );
        }
        let Occupancy { stored, computed } = Occupancy::of(&self.plan);
        let mut nanoseconds = 0;
        for (step, ((kernel, time), computed)) in self.kernels().zip(computed).enumerate() {
            let [start, duration] = [nanoseconds, time.as_nanos()].map(|count| count as f64 / 1e3);
            events.push(json!({
                "ph": "X",
                "name": kernel.name(),
                "cat": kernel.region.graph.formula().to_string(),
                "pid": 1,
                "tid": 1 + TRACKS.iter().take_while(|&&track| track != kernel.processor()).count(),
                "ts": start,
                "dur": duration,
                "args": {
                    "step": step,
                    "link": kernel.link(),
                    "flops": kernel.flops(),
                    "bytes": kernel.traffic(),
                    "source": kernel.sources(),
                },
            }));
            events.push(json!({
                "ph": "C", "name": "memory", "pid": 1, "ts": start,
                "args": {"bytes": stored + computed},
            }));
            nanoseconds += time.as_nanos();
        }
        json!({"traceEvents": events}).to_string()
    }
}
