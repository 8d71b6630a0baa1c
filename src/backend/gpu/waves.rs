//! Running independent dispatches side by side.
//!
//! A small kernel leaves most of a GPU idle, and so does the end of a large one. A GPU starts the
//! next dispatch meanwhile only if no barrier comes between. So the dispatches of a submit are
//! sorted into *waves*, each as early as the buffers that it reads and writes allow, and a wave's
//! barriers all come before its first dispatch. A bias gradient then runs beside the products that
//! read the same cotangent.
//!
//! Dispatches that use one buffer keep their order if either writes it, so no result changes.

use super::Buffer;
use super::executable::Argument;
use wgpu::{BufferTransition, BufferUses};

/// The positions of `dispatches`, wave by wave. Each has its arguments, which use buffers below
/// `buffers`, and its grid.
///
/// Within a wave the narrowest start first, so that the wider ones fill the cores that they leave.
pub(super) fn waves(dispatches: &[(&[Argument], [u32; 2])], buffers: usize) -> Vec<Vec<usize>> {
    let mut waves = earliest(dispatches.iter().map(|&(arguments, _)| arguments), buffers);
    for wave in &mut waves {
        wave.sort_by_key(|&at| dispatches[at].1.map(u64::from).iter().product::<u64>());
    }
    waves
}

/// Puts each list of arguments into the first wave after all that it conflicts with.
fn earliest<'a>(lists: impl Iterator<Item = &'a [Argument]>, buffers: usize) -> Vec<Vec<usize>> {
    // For each buffer, the first wave that may read it, and the first that may write it.
    let mut readable = vec![0; buffers];
    let mut writable = vec![0; buffers];
    let mut waves: Vec<Vec<usize>> = Vec::new();
    for (at, arguments) in lists.enumerate() {
        let ready = |&Argument { buffer, writes, .. }: &Argument| match writes {
            true => writable[buffer],
            false => readable[buffer],
        };
        let wave = arguments.iter().map(ready).max().unwrap_or(0);
        for &Argument { buffer, writes, .. } in arguments {
            writable[buffer] = writable[buffer].max(wave + 1);
            if writes {
                readable[buffer] = wave + 1;
            }
        }
        if wave == waves.len() {
            waves.push(Vec::new());
        }
        waves[wave].push(at);
    }
    waves
}

/// Records the barriers of a whole wave, whose dispatches have these `arguments`.
///
/// Left to itself, wgpu waits for all earlier work before each dispatch that writes a buffer which
/// the pass has used. The first transition here makes that wait once. The second marks the written
/// buffers as unused, so that on Vulkan the barrier before each dispatch waits for no stage.
pub(super) fn begin<'a>(
    pass: &mut wgpu::ComputePass<'_>,
    arguments: impl Iterator<Item = &'a Argument> + Clone,
    buffers: &[Buffer],
) {
    let transition = |argument: &Argument, state: BufferUses| BufferTransition {
        buffer: &*buffers[argument.buffer],
        state,
    };
    let to_use = arguments.clone().map(|argument| match argument.writes {
        true => transition(argument, BufferUses::STORAGE_READ_WRITE),
        false => transition(argument, BufferUses::STORAGE_READ_ONLY),
    });
    pass.transition_resources(to_use, std::iter::empty());
    let written = arguments.filter(|argument| argument.writes);
    let to_unused = written.map(|argument| transition(argument, BufferUses::empty()));
    pass.transition_resources(to_unused, std::iter::empty());
}

#[test]
fn a_dispatch_waits_just_for_those_that_it_conflicts_with() {
    let dispatch = |reads: &[usize], written: usize| {
        let argument = |&buffer: &usize| Argument { buffer, offset: 0, writes: buffer == written };
        Vec::from_iter(reads.iter().chain([&written]).map(argument))
    };
    let lists = [
        dispatch(&[0], 1),
        // Two readers of one result.
        dispatch(&[1], 2),
        dispatch(&[1, 0], 3),
        // It overwrites what both read.
        dispatch(&[], 1),
        // It needs nothing of the others.
        dispatch(&[0], 4),
        // It overwrites what nothing has read.
        dispatch(&[], 4),
        // It reads the second value of a buffer.
        dispatch(&[1], 5),
    ];
    let waves = earliest(lists.iter().map(Vec::as_slice), 6);
    assert_eq!(waves, [&[0, 4][..], &[1, 2, 5], &[3], &[6]]);
}
