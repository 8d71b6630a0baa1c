//! Vectors times matrices (GEMV), which is most of the work of decoding.
//!
//! Each weight is read once, so the kernel is bound by memory and by the cost of a dispatch. One
//! kernel therefore takes all the dots that are ready together, and each workgroup repeats what
//! prepares their vector, such as a norm.
//!
//! ```text
//! compute the reductions that the vector needs                    (the prologue)
//! compute the vector into workgroup memory, if that spares work
//! for each turn:
//!     take the next strip of terms along K, in turn with the team's other threads
//!     for each dot, for each of the team's columns:
//!         sum += the strip of the vector . the strip of the column
//! add up the team's sums, by warp shuffles and then workgroup memory
//! the team's first thread runs the epilogue and stores
//! ```
//!
//! A *team* is the threads of a workgroup that share a few columns, and a *strip* is the
//! consecutive terms that a thread takes at once. A thread holds one sum for each of them and each
//! dot, and no matrix passes through workgroup memory. With split-K, several workgroups share a
//! column and store partial sums, which a second kernel adds. The [glossary](crate#glossary) has
//! the words that all families share.
//!
//! A team for each output is the "vector" kernel of Bell and Garland, "Implementing Sparse
//! Matrix-Vector Multiplication on Throughput-Oriented Processors" (2009), on dense matrices.
//!
//! | File | Job |
//! |---|---|
//! | `bundle` | Finds the region's dots, and groups those that can share threads. |
//! | `dot` | One strip of one dot, with weights that are floats or quantised. |
//! | `packed` | Decoding a strip of quantised weights. |
//! | `mapping` | How threads share a matrix. A new shape for the tuner goes there. |
//! | `staging` | A computed vector in workgroup memory. |
//! | `sums` | A team's loop along K. |
//! | `split_k` | The partial sums, and the kernel that adds them. |

mod bundle;
mod dot;
mod mapping;
mod packed;
mod split_k;
mod staging;
mod sums;

use super::places::lanes;
use super::team::Team;
use crate::Refusal;
use crate::evaluate::Evaluator;
use crate::kernel::require;
use crate::shader::Index;
use crate::work::{Launch, Work};
use bundle::{Bundle, for_own_bundle, prologue_row};
use gradloom_ir::{Formula, Id};
use mapping::{GemvMapping, VARIATIONS};
use split_k::PartialSums;
use staging::StagedVector;
use sums::TeamSums;

/// With more turns than this, cores that would stand idle are worth split-K's second kernel.
const MOST_IDLE_TURNS: usize = 16;

pub fn lower(work: &Work<'_>, is_split_k: bool) -> Result<(), Refusal> {
    let Formula::Vector { depth } = work.graph.formula() else {
        return Err(Refusal::Unsupported("the region has no vector times a matrix".into()));
    };
    let bundles = Bundle::all(work, depth);
    let candidates =
        VARIATIONS.map(|variation| GemvMapping::of_all(work, &bundles, variation, is_split_k));
    let is_accurate = |all: &Vec<GemvMapping>| all.iter().all(|mapping| mapping.is_accurate());
    let mappings = work.choose(candidates.into_iter().filter(is_accurate))?;

    let groups: usize = mappings.iter().map(|mapping| mapping.workgroups()).sum();
    let is_long = mappings.iter().any(|mapping| mapping.turns() > MOST_IDLE_TURNS);
    // With fewer, most cores stand idle.
    let fewest = work.cores() / 2;
    require!(
        is_split_k || !is_long || groups >= fewest,
        "sums of {depth} terms need {fewest} workgroups or more to fill the device, \
         and these have {groups}"
    );

    let partials = is_split_k.then(|| PartialSums::new(work, &bundles, &mappings)).transpose()?;
    let gemv = Gemv { work, bundles: &bundles, mappings: &mappings, partials: partials.as_ref() };
    let summary = Vec::from_iter(mappings.iter().map(GemvMapping::to_string)).join("; ");
    let launch = Launch { name: "vector", summary, groups, threads: mappings[0].threads };
    work.kernel(launch, |values, group, thread| {
        let staged = StagedVector::new(work, values.shader, &bundles, &mappings);
        let workgroups = mappings.iter().map(|mapping| mapping.workgroups());
        for_own_bundle(group, workgroups, |bundle, group| {
            gemv.generate(values, staged.as_ref(), bundle, group, thread);
        });
    })?;
    partials.map_or(Ok(()), |partials| partials.reduce(work))
}

/// The main kernel. Each bundle has its own mapping and its own workgroups.
struct Gemv<'a> {
    work: &'a Work<'a>,
    bundles: &'a [Bundle],
    mappings: &'a [GemvMapping],
    partials: Option<&'a PartialSums<'a>>,
}

impl Gemv<'_> {
    /// The work of workgroup `group` among those of bundle `number`.
    fn generate<'s>(
        &self,
        values: &Evaluator<'s>,
        staged: Option<&StagedVector<'_, 's>>,
        number: usize,
        group: Index<'s>,
        thread: Index<'s>,
    ) {
        let shader = values.shader;
        let bundle = &self.bundles[number];
        let mapping = self.mappings[number];
        let subgroup = self.work.job.target.subgroup;
        let team = Team::strided(thread, mapping.team_size, mapping.team_stride(), subgroup);
        let blocks = mapping.column_blocks();
        let team_number = group % blocks * mapping.teams() + team.number();
        let columns = lanes(team_number.hint("team"), mapping.team_columns, mapping.columns);
        let k_slice = group / blocks;
        let sums = TeamSums {
            work: self.work,
            bundle,
            mapping,
            team: &team,
            columns: &columns,
            k_slice,
            staged,
        };
        sums.prefetch(values);

        // Along K, a team reads the whole vector anyway. Otherwise the workgroup shares the work.
        let workgroup = Team::consecutive(thread, mapping.threads, subgroup);
        let prologue = prologue_row(if mapping.is_k_major { &team } else { &workgroup }, bundle);
        let values = prologue.reduced(self.work, values);
        if let Some(staged) = staged {
            staged.fill(&values, thread);
        }
        let totals = sums.totals(&values);
        shader.comment("The team's first thread stores its columns.");
        shader.when(team.member().is_zero(), || match self.partials {
            Some(partials) => partials.store(&values, number, k_slice, &columns, &totals),
            None => bundle.finish(&values, &columns, &totals),
        });

        let is_from_prologue =
            |id: Id| !self.bundles.iter().any(|bundle| bundle.outputs.contains(&id));
        let mut outputs = self.work.graph.outputs.iter();
        if number == 0 && outputs.any(|output| is_from_prologue(output.value)) {
            shader.comment("The first team stores what the prologue computed.");
            let is_first = (group * mapping.teams() + prologue.team.number()).is_zero();
            shader.when(is_first, || prologue.write(self.work, &values, is_from_prologue));
        }
    }
}
