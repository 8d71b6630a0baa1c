//! Taking the steps of a [strip](gradloom_ir::Graph::as_strip), whose body is a routine's stages.

use super::memory::{carve, carved};
use super::stage::Stages;
use gradloom_ir::Scan;
use smallvec::SmallVec;

/// How many operands and results a step has without allocating.
const INLINE_BUFFERS: usize = 16;

type Reads<'b> = SmallVec<[&'b [u8]; INLINE_BUFFERS]>;
type Writes<'b> = SmallVec<[&'b mut [u8]; INLINE_BUFFERS]>;

pub struct Strip {
    pub scan: Scan,
    /// The bytes of each part of the state.
    pub state_sizes: Vec<usize>,
}

impl Strip {
    /// The scratch memory for a second state.
    pub fn scratch_bytes(&self) -> usize {
        carved(&self.state_sizes)
    }

    /// Runs `body` for each step. The state passes back and forth between the outputs and `scratch`.
    pub fn run(
        &self,
        body: &Stages,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        scratch: &mut [u8],
        threads: usize,
    ) {
        let Scan { length, carried, scanned, .. } = self.scan;
        let (mut spare, scratch) = scratch.split_at_mut(self.scratch_bytes());
        let mut next: Writes<'_> = SmallVec::new();
        for &size in &self.state_sizes {
            let own = spare.split_off_mut(..carved(&[size])).expect("the scratch was measured");
            next.extend(carve(own, [size]));
        }
        let (last, stacks) = outputs.split_at_mut(carried);
        let mut state: Writes<'_> = last.iter_mut().map(|part| &mut **part).collect();
        // The last step must write the outputs.
        if length % 2 == 1 {
            std::mem::swap(&mut state, &mut next);
        }
        let (start, rest) = inputs.split_at(carried);
        let (sequences, shared) = rest.split_at(scanned);
        state.iter_mut().zip(start).for_each(|(part, start)| part.copy_from_slice(start));

        for position in (0..length).map(|step| self.scan.position(step)) {
            let row = |bytes: usize| position * (bytes / length)..(position + 1) * (bytes / length);
            let slices = sequences.iter().map(|sequence| &sequence[row(sequence.len())]);
            let rows = stacks.iter_mut().map(|stack| {
                let range = row(stack.len());
                &mut stack[range]
            });
            let reads: Reads<'_> = state
                .iter()
                .map(|part| &**part)
                .chain(slices)
                .chain(shared.iter().copied())
                .collect();
            let mut writes: Writes<'_> =
                next.iter_mut().map(|part| &mut **part).chain(rows).collect();
            body.run(&reads, &mut writes, scratch, threads);
            drop((reads, writes));
            std::mem::swap(&mut state, &mut next);
        }
    }
}
