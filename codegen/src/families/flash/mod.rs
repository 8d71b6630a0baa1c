//! Flash attention: attention and its gradients, without a buffer for the matrix of scores.
//!
//! ```text
//! each workgroup (thread block) takes a tile of queries Q
//! for each block of keys K and values V that those queries can see:
//!     S = scale * Q Kᵀ + bias              the first product
//!     P = exp(S - running maximum)         online softmax, which also rescales O
//!     O += P V                             the second product
//! store O / running sum of P
//! ```
//!
//! This is the loop of Dao, "FlashAttention-2: Faster Attention with Better Parallelism and Work
//! Partitioning" (2023), arXiv:2307.08691. As there, the gradients recompute P from saved row
//! statistics, which the forward kernel finds on its way. Here the queries' gradient has a kernel
//! apart from that of the keys and values, so neither needs atomics.
//!
//! # Terms
//!
//! The [glossary](crate#glossary) has the words that all families share.
//!
//! - The *resident* rows stay with one workgroup, which computes their rows of the result. They are
//!   the queries, except in the gradients of keys and values, where they are the keys.
//! - The *streamed* rows pass through every workgroup. They are the keys, or else the queries.
//! - A *tile* is a workgroup's resident rows. A *block* is the streamed rows of one loop trip.
//! - A *feature* is a position along the head dimension. The *batch* counts heads too.
//! - A *quad* is four values in one `vec4`, and a *lane* is one of the four, never a thread.
//! - A *team* is a few threads that reduce values among themselves: by shuffles within a subgroup
//!   (warp), and otherwise through workgroup memory (shared memory).
//!
//! # Files
//!
//! | Kernel | For | Its tile shapes |
//! |---|---|---|
//! | [`registers`] | Any device, in f32 | `registers/tiling.rs` |
//! | [`matrices`] | Matrix units (tensor cores) | `matrices/shapes.rs` |
//! | [`decode`] | A few queries, with split-K over the keys | `decode/pass.rs` |
//!
//! | Shared by the kernels | Holds |
//! |---|---|
//! | `operand` | Loads from Q, K, V and the like |
//! | `problem` | Which operand has which role, in attention and in each gradient |
//! | `scores` | From a product to a score, or to a gradient's weight |
//! | `softmax` | The online softmax in f32 |
//! | `causal` | The blocks that a causal mask lets a tile skip |
//! | `hidden` | Those that any other mask does |
//! | `epilogue` | The store of the result |

mod causal;
pub mod decode;
mod epilogue;
mod hidden;
pub mod matrices;
mod operand;
mod problem;
pub mod registers;
mod scores;
mod softmax;

use crate::{Target, Varying};
use gradloom_ir::{Attention, AttentionPart, Graph, Node, Type};

/// With fewer queries or keys, a block would be mostly padding, and the scores are small anyway.
const FEWEST_ROWS: usize = 16;
/// This bounds the trips of a thread's loop over blocks, which some drivers limit.
const MOST_ROWS: usize = 1 << 16;
/// This bounds the trips of the loop over features, which runs once for each block.
const MOST_FEATURES: usize = 256;
/// With more features, the gradients of keys and values no longer share a kernel's registers, and
/// the products that they repeat weigh more beside the traffic of stored scores.
const MOST_RECOMPUTED_FEATURES: usize = 64;

/// Whether one kernel should compute a node of attention. If not, its decomposition does better.
///
/// A few rows go to the kernel too if their number varies, as it has their shader already.
pub fn suits_flash(graph: &Graph, node: &Node, target: &Target, varying: Option<&Varying>) -> bool {
    let Some((_, part)) = graph.as_attention(node) else { return false };
    let args = &graph.owner(node).args;
    let [queries, keys, values] = [0, 1, 2].map(|operand| &graph[args[operand]].ty);
    let has_few_features = |ty: &Type| (1..=MOST_FEATURES).contains(&features(ty));

    let is_decoding = part == AttentionPart::Output
        && (1..=Attention::FEW_QUERIES).contains(&rows(queries))
        && rows(keys) > 0;
    let varies = |ty: &Type| varying.is_some_and(|varying| varying.may_vary(rows(ty)));
    let is_taken = |ty: &Type| has_enough_rows(ty) || (rows(ty) < FEWEST_ROWS && varies(ty));
    let fills_tiles = is_taken(queries) && is_taken(keys);
    let leaves_a_binding_for_the_result = args.len() < target.storage_buffers;
    part != AttentionPart::Tangent
        && (is_decoding || fills_tiles)
        && has_few_features(queries)
        && has_few_features(values)
        && leaves_a_binding_for_the_result
}

/// Whether the gradients of attention of these queries, keys and values gain by computing the
/// scores again in place of storing them. They do on matrix units, while the rows are narrow.
pub fn suits_flash_gradients([queries, keys, values]: [&Type; 3], target: &Target) -> bool {
    let is_taken = |ty: &Type| {
        features(ty) <= MOST_RECOMPUTED_FEATURES
            && matrices::widths(target).is_some_and(|widths| widths.contains(&features(ty)))
    };
    has_enough_rows(queries) && has_enough_rows(keys) && is_taken(queries) && is_taken(values)
}

fn rows(ty: &Type) -> usize {
    ty.shape[ty.rank() - 2]
}

fn features(ty: &Type) -> usize {
    ty.shape[ty.rank() - 1]
}

fn has_enough_rows(ty: &Type) -> bool {
    (FEWEST_ROWS..=MOST_ROWS).contains(&rows(ty))
}

/// The choices for a region of several kernels, from the candidates of `each`: all their firsts,
/// then all their seconds, and so on. A kernel that runs out keeps its last.
fn side_by_side<T: Copy>(each: &[Vec<T>]) -> impl Iterator<Item = Vec<T>> {
    let most = each.iter().map(Vec::len).max().unwrap_or(0);
    (0..most).filter_map(move |rank| {
        each.iter().map(|candidates| candidates.get(rank).or(candidates.last()).copied()).collect()
    })
}
