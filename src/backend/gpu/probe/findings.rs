//! What the probe has found, and what follows from that.

use Assumption::{
    ExpOfNan, F16, FusedFma, Guards, Integers, LongLoops, Matrices, NonFinite, Rounding,
    SubgroupOrder, SubgroupSize,
};
use gradloom_codegen::{Assumption, Target};
use std::collections::BTreeMap;

/// A described GPU has the default, in which nothing has failed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Findings {
    /// Each assumption that was tested, with the evidence against it if it fails. A feature that
    /// the device lacks is not tested.
    verdicts: BTreeMap<Assumption, Result<(), String>>,
    /// The size of subgroups that the probe got.
    pub(super) subgroup: Option<usize>,
}

impl Findings {
    pub(super) fn record(&mut self, assumption: Assumption, verdict: Result<(), String>) {
        self.verdicts.insert(assumption, verdict);
    }

    /// The same, with evidence that has turned up since.
    pub fn with_failure(&self, assumption: Assumption, evidence: &str) -> Findings {
        let mut findings = self.clone();
        findings.record(assumption, Err(evidence.into()));
        findings
    }

    /// Why a link that makes these `assumptions` must decline, or `None` if it need not.
    pub fn objection(&self, assumptions: &[Assumption]) -> Option<String> {
        assumptions.iter().find_map(|assumption| {
            let evidence = self.verdicts.get(assumption)?.as_ref().err()?;
            Some(format!("it assumes that {assumption}, which fails on this GPU: {evidence}"))
        })
    }

    /// The first failure that costs more than a feature.
    pub(super) fn objection_to_most_links(&self) -> Option<String> {
        self.objection(&[Integers, Rounding, Guards, NonFinite])
    }

    /// What is left of an adapter's `claims`.
    pub fn applied_to(&self, claims: &Target) -> Target {
        let hold = |assumptions: &[Assumption]| self.objection(assumptions).is_none();
        let subgroup = self.subgroup.filter(|_| hold(&[SubgroupOrder, SubgroupSize]));
        Target {
            subgroup,
            least_subgroup: subgroup.and(claims.least_subgroup),
            f16: claims.f16 && hold(&[F16]),
            matrix: subgroup.and(claims.matrix).filter(|_| hold(&[F16, Matrices])),
            exp_drops_nan: !hold(&[ExpOfNan]),
            fuses_fma: claims.fuses_fma && hold(&[FusedFma, NonFinite]),
            has_long_loops: hold(&[LongLoops]),
            ..claims.clone()
        }
    }

    /// A line on each assumption that was tested, on a GPU that is left with this `target`.
    pub fn lines(&self, target: &Target) -> Vec<String> {
        let line = |(&assumption, verdict): (_, &Result<(), String>)| match verdict {
            Ok(()) => format!("holds  {assumption}{}", measurement(assumption, target)),
            Err(evidence) => format!("FAILS  {assumption}: {evidence}; so {}", effect(assumption)),
        };
        self.verdicts.iter().map(line).collect()
    }
}

fn measurement(assumption: Assumption, target: &Target) -> String {
    match (assumption, target.subgroup, target.matrix) {
        (SubgroupSize, Some(size), _) if target.least_subgroup.is_some() => {
            format!(" ({size}, which is confirmed for each pipeline)")
        }
        (SubgroupSize, Some(size), _) => format!(" ({size})"),
        (Matrices, _, Some(side)) => format!(" ({side}x{side})"),
        _ => String::new(),
    }
}

/// What follows if an assumption fails.
fn effect(assumption: Assumption) -> &'static str {
    match assumption {
        Integers => "the GPU gets no work",
        Rounding | Guards | NonFinite => "the links that assume it decline floats",
        FusedFma => "no kernel relies on it",
        ExpOfNan => "kernels test its argument",
        LongLoops => "links decline work that needs one",
        F16 => "kernels convert it by its bits, and use no matrix units",
        SubgroupOrder | SubgroupSize => "kernels use neither subgroups nor matrix units",
        Matrices => "the links on matrix units decline",
    }
}
