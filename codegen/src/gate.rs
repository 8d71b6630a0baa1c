//! The shader that decides, on the GPU, which of two branches' dispatches get workgroups.

use crate::{Binding, Effort, Kernel, Slot};

/// The most dispatches of two branches, with a thread for each. More empty dispatches would take
/// longer than the host's wait for the condition.
pub const MOST_GATED: usize = 32;

/// A shader that reads a bool, and writes three words for each grid of `branches`: the arguments of
/// an indirect dispatch. Those of the branch that is not taken have no width.
///
/// The grids are its [`sizes`](Kernel::sizes), so all gates have one source. There is none for more
/// than [`MOST_GATED`].
pub fn gate([if_true, if_false]: [&[[u32; 2]]; 2]) -> Option<Kernel> {
    if if_true.len() + if_false.len() > MOST_GATED {
        return None;
    }
    let first = if_true.iter().flat_map(|&[width, height]| [width, 0, height, 0]);
    let second = if_false.iter().flat_map(|&[width, height]| [0, width, height, 0]);
    let mut sizes = Vec::from_iter(first.chain(second));
    sizes.resize(4 * MOST_GATED, 0);
    let wgsl = format!(
        "// gate: a thread for each dispatch of two branches.

@group(0) @binding(0) var<storage, read> condition: array<u32>;
@group(0) @binding(1) var<storage, read_write> grids: array<u32>;
// Each dispatch's width if the condition holds, its width if not, and its height.
@group(0) @binding(2) var<uniform> sizes: array<vec4<u32>, {MOST_GATED}>;

@compute @workgroup_size({MOST_GATED})
fn main(@builtin(local_invocation_index) thread: u32) {{
    let own = sizes[thread];
    grids[3u * thread] = select(own.y, own.x, (condition[0] & 0xffu) != 0u);
    grids[3u * thread + 1u] = own.z;
    grids[3u * thread + 2u] = 1u;
}}
"
    );
    let bindings = vec![
        Binding { slot: Slot::Input(0), writes: false },
        Binding { slot: Slot::Output(0), writes: true },
    ];
    let effort = Effort::default();
    Some(Kernel {
        is_generated: true,
        name: "gate",
        wgsl,
        bindings,
        sizes,
        grid: [1, 1],
        part_width: None,
        effort,
        pattern: None,
    })
}
