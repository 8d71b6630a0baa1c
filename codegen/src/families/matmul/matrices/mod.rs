//! A matrix product on matrix units (tensor cores), which multiply f16s and sum in f32.
//!
//! ```text
//! load step 0 of A and B; find a power-of-two scale for each row and column
//! scale the step, split it into f16 halves, and store it in workgroup memory
//! for each step along K:
//!     barrier
//!     load the next step into registers
//!     for each fragment of the subgroup's tile:
//!         sums += A_low * B_high + A_high * B_low + A_high * B_high
//!     scale and split the next step; barrier; store it
//! pass each fragment through workgroup memory, undo the scales, and run the epilogue
//! ```
//!
//! | Level | Computes | Holds |
//! |---|---|---|
//! | Workgroup (thread block) | A tile of C, over one slice of K | One step of A and B as f16, and the scales |
//! | Subgroup (warp) | A rectangle of fragments of that tile | Their f32 sums |
//! | Thread | | A few quads of the next step, on their way from memory |
//!
//! A *fragment* is one cooperative matrix: 16x16 or 8x8 elements, spread over a subgroup's
//! registers. The hierarchy is that of NVIDIA's CUTLASS. Three products of f16 halves give f32's
//! accuracy faster than f32 itself: see Ootomo and Yokota, "Recovering single precision accuracy
//! from Tensor Cores while surpassing the FP32 theoretical peak performance" (2022). Operands that
//! are f16, or that may be rounded to it, need one product.
//!
//! | File | Holds |
//! |---|---|
//! | `shapes` | The table of tile shapes. **A new shape is a row there.** |
//! | `tiling` | A shape with all else that is chosen for one product, and what follows from it |
//! | `selection` | Which tilings fit the device, and the cost model that ranks them |
//! | `loader` | An operand's way from memory, through workgroup memory, into fragments |
//! | `scales` | The scales: guessed on the way, or known beforehand |
//! | `prepass` | The kernels that find the scales beforehand |
//! | `subgroup_tile` | The main loop and the epilogue |
//! | `fallback` | Plain f32, for a tile whose operands hold an infinity |

mod fallback;
mod loader;
mod prepass;
mod scales;
mod selection;
mod shapes;
mod subgroup_tile;
mod tiling;

use super::grid::{Division, TileGrid};
use super::product::{Operand, Product};
use crate::Refusal;
use crate::evaluate::Evaluator;
use crate::kernel::require;
use crate::shader::Index;
use crate::work::{Launch, Work};
use gradloom_ir::DType;
use loader::TileLoader;
use prepass::Prepared;
use scales::LineScales;
use subgroup_tile::SubgroupTile;
use tiling::{Encoding, FragmentTiling, Prepass};

/// With less depth than this, converting the operands costs more than the matrix units save.
const SHALLOWEST: usize = 32;
/// The most multiply-adds on emulated matrix units, which are there only to be tested.
const MOST_EMULATED: usize = 1 << 24;

/// `may_round` allows f32 operands to be rounded to f16's precision.
pub fn lower(work: &Work<'_>, may_round: bool) -> Result<(), Refusal> {
    let units = work.matrix_units()?;
    let product = Product::of(work)?;
    let nominal = product.nominal();
    nominal.require_tiles()?;
    require!(
        nominal.depth >= SHALLOWEST,
        "it needs a depth of {SHALLOWEST} or more to repay converting its operands, and got {}",
        product.depth
    );
    require!(
        !work.job.target.is_software || nominal.elements() * nominal.depth <= MOST_EMULATED,
        "on emulated matrix units it takes up to {MOST_EMULATED} multiply-adds, and got {product}"
    );
    let is_f16 = |operand: &Operand| operand.widened_from == Some(DType::F16);
    let (encoding, name) = match product.dtype {
        DType::F16 => (Encoding::Native, "matmul_f16"),
        DType::F32 if !may_round => (Encoding::Split, "matmul_split"),
        _ if product.operands.iter().all(is_f16) => (Encoding::Native, "matmul_f16"),
        _ => (Encoding::Rounded, "matmul_rounded"),
    };
    let tiling = work.choose(selection::candidates(work, &nominal, encoding, units))?;
    let division = Division {
        tile: tiling.tile(),
        step_depth: tiling.step_depth(),
        steps_multiple: tiling.run_steps.unwrap_or(1),
        k_slices: tiling.k_slices,
    };
    let grid = TileGrid::new(work, &product, division)?;
    let prepared = match tiling.prepass {
        Prepass::None => None,
        _ => Some(Prepared::new(work, &product, tiling, grid.padded_depth())?),
    };

    let summary = format!("{grid}, {tiling}");
    let launch = Launch { name, summary, groups: grid.workgroups(), threads: tiling.threads() };
    work.kernel(launch, |values, group, thread| {
        generate(values, &product, tiling, &grid, prepared.as_ref(), group, thread)
    })?;
    grid.reduce_slices(work)
}

fn generate<'s>(
    values: &Evaluator<'s>,
    product: &Product,
    tiling: FragmentTiling,
    grid: &TileGrid<'_>,
    prepared: Option<&Prepared<'_>>,
    group: Index<'s>,
    thread: Index<'s>,
) {
    let shader = values.shader;
    let tile = grid.tile_of(group);
    shader.comment("Load the first step of both operands into registers.");
    let loaders = (product.operands.each_ref())
        .map(|operand| TileLoader::new(values, operand, prepared, tiling, &tile, thread));
    let scales = tiling.is_scaled().then(|| LineScales::new(tiling, thread));
    let sums = SubgroupTile::new(tiling, thread, &loaders);

    let Some(scales) = scales else {
        sums.accumulate(grid.steps, None);
        return sums.finish(values, grid, &tile, None);
    };
    let accumulate = || sums.accumulate(grid.steps, Some(&scales));
    let is_finite = match prepared {
        Some(prepared) => {
            scales.load(|operand, line| prepared.scale(&tile, operand, line), product, accumulate)
        }
        None => scales.guess(&loaders, accumulate),
    };
    shader.when(is_finite.likely(), || sums.finish(values, grid, &tile, Some(&scales)));
    shader.rarely(!is_finite, || fallback::in_f32(values, product, tiling, grid, &tile, thread));
}
