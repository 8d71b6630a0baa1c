//! A vectorised interpreter for fused elementwise work.
//!
//! A *tape* is a straight-line program whose every step handles a whole tile of elements, and
//! leaves its result in a *register*: a tile's worth of the thread's scratch memory. A tile is
//! large enough that choosing a step's loop costs little, and small enough that the registers stay
//! in the L1 cache.

use super::element::{Wide, canonicalise, wide, with_type};
use super::memory::{LINE, Memory, View};
use super::prefetch::Wishes;
use super::{Setting, elementwise, reduce, strided};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::{Array, Binary, DType, Elementwise, Reduction};
use smallvec::SmallVec;
use std::ops::Range;

/// The elements in a tile, unless one row has more.
pub const TILE: usize = 1024;

#[derive(Clone)]
pub enum Action {
    Load(View),
    /// The values that the stage has computed for the tile.
    Seed,
    /// Each element's position.
    Iota,
    Map(Elementwise),
    /// A binary op with one value for each row: the second argument's, or else `constant`.
    MapRows {
        op: Binary,
        constant: Option<Array>,
        /// Whether that value is the op's left operand.
        is_flipped: bool,
    },
    /// One value from each row.
    Reduce(Reduction),
    /// One value along each row.
    Spread,
    Store(View),
}

#[derive(Clone)]
pub struct Step {
    pub action: Action,
    /// Earlier steps.
    pub args: SmallVec<[usize; 4]>,
    pub dtype: DType,
    /// Its elements in each row. A tape without reductions has rows of one.
    pub columns: usize,
}

/// The rows that a tape works on at once: `length` of them from each of `starts`.
#[derive(Clone, Copy)]
pub struct Tile<'t> {
    pub starts: &'t [usize],
    pub length: usize,
    /// What [`Action::Seed`] reads, and the bytes from one start's values to the next's.
    pub seed: (&'t [u8], usize),
}

impl<'t> Tile<'t> {
    pub fn unseeded(starts: &'t [usize], length: usize) -> Tile<'t> {
        Tile { starts, length, seed: (&[], 0) }
    }

    fn runs(self, step: &Step) -> impl Iterator<Item = Range<usize>> + Clone {
        self.starts
            .iter()
            .map(move |start| start * step.columns..(start + self.length) * step.columns)
    }

    /// The same rows from one start, if each run begins where the last one ends.
    fn joined(self) -> Tile<'t> {
        match self.starts.windows(2).all(|pair| pair[1] == pair[0] + self.length) {
            true => Tile { starts: &self.starts[..1], length: self.starts.len() * self.length, ..self },
            false => self,
        }
    }

    fn run_bytes(self, step: &Step) -> usize {
        self.length * step.columns * step.dtype.size()
    }

    /// A step's values, if they lie in memory as they would in a register.
    #[inline(always)]
    fn in_place<'m>(self, step: &'m Step, memory: &'m Memory<'_>) -> Option<&'m [u8]> {
        match (&step.action, self.starts) {
            (Action::Load(view), [_]) if view.is_dense_in_memory() => {
                Some(memory.slice(view, self.runs(step).next()?))
            }
            _ => None,
        }
    }
}

#[derive(Clone)]
pub struct Tape {
    steps: Vec<Step>,
    /// Where each step's result starts in the scratch memory.
    registers: Vec<usize>,
    register_bytes: usize,
    /// The most rows in a tile.
    pub rows: usize,
    /// Whether a step may pass on the bits of the seed's NaNs. Arithmetic makes them canonical.
    moves_seed: bool,
    setting: Setting,
}

impl Tape {
    /// Gives each step a register, which is free again after its last reader.
    pub fn new(steps: Vec<Step>, setting: Setting) -> Tape {
        let rows = (TILE / steps.iter().map(|step| step.columns).max().unwrap_or(1)).max(1);
        let largest =
            steps.iter().map(|step| rows * step.columns * step.dtype.size()).max().unwrap_or(0);
        let register_bytes = largest.next_multiple_of(LINE);
        let mut last_readers = Vec::from_iter(0..steps.len());
        for (at, step) in steps.iter().enumerate() {
            step.args.iter().for_each(|&arg| last_readers[arg] = at);
        }
        let mut holders: Vec<usize> = Vec::new();
        let assign = |at: usize| {
            let free = holders
                .iter()
                .position(|&holder| last_readers[holder] < at)
                .unwrap_or(holders.len());
            holders.resize(holders.len().max(free + 1), at);
            holders[free] = at;
            free * register_bytes
        };
        let moves_seed = steps.iter().any(|step| {
            step.args.iter().any(|&arg| matches!(steps[arg].action, Action::Seed))
                && !matches!(step.action, Action::Map(Elementwise::Binary(_)) | Action::MapRows { .. })
        });
        Tape {
            moves_seed,
            registers: (0..steps.len()).map(assign).collect(),
            steps,
            register_bytes,
            rows,
            setting,
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.registers.iter().max().map_or(0, |last| last + self.register_bytes)
    }

    /// Takes the steps on a tile, and gives the last one's values.
    ///
    /// # Safety
    /// If the tape stores, the tile belongs to the calling task alone.
    pub unsafe fn run<'m>(
        &'m self,
        tile: Tile<'_>,
        memory: &'m Memory<'_>,
        scratch: &'m mut [u8],
    ) -> &'m [u8] {
        let given = tile;
        let tile = given.joined();
        let bytes = |step: &Step| tile.starts.len() * tile.run_bytes(step);
        for (step, &register) in self.steps.iter().zip(&self.registers) {
            if tile.in_place(step, memory).is_some() {
                continue;
            }
            let (before, rest) = scratch.split_at_mut(register);
            let (result, after) = rest.split_at_mut(self.register_bytes);
            let mut args: [&[u8]; 4] = [&[]; 4];
            for (slot, &arg) in args.iter_mut().zip(&step.args) {
                let source = &self.steps[arg];
                let start = self.registers[arg];
                let held = start
                    .checked_sub(register + result.len())
                    .map_or_else(|| &before[start..], |at| &after[at..]);
                *slot = tile.in_place(source, memory).unwrap_or_else(|| &held[..bytes(source)]);
            }
            // A seed has its own pitch, and a transpose needs the runs apart.
            let tile = match &step.action {
                Action::Seed => given,
                Action::Load(view) if view.layout.transposed_pitch().is_some() => given,
                _ => tile,
            };
            // SAFETY: the caller has the tile to itself if any step stores.
            unsafe { self.take(step, tile, memory, &args, &mut result[..bytes(step)]) };
        }
        let last = &self.steps[self.steps.len() - 1];
        let register = self.registers[self.steps.len() - 1];
        tile.in_place(last, memory).unwrap_or(&scratch[register..][..bytes(last)])
    }

    /// Takes one step on a tile.
    ///
    /// # Safety
    /// If the step stores, the tile belongs to the calling task alone.
    unsafe fn take(
        &self,
        step: &Step,
        tile: Tile<'_>,
        memory: &Memory<'_>,
        args: &[&[u8]; 4],
        result: &mut [u8],
    ) {
        let simd = self.setting.simd;
        let dtype = step.dtype;
        let run_bytes = tile.run_bytes(step);
        let source = || &self.steps[step.args[0]];
        match step.action {
            Action::Load(ref view) => memory.load(simd, view, tile.runs(step), result),
            Action::Seed => {
                let (seed, pitch) = tile.seed;
                if dtype == wide(dtype) && pitch == run_bytes {
                    return canonicalise(simd, dtype, seed, result);
                }
                with_type!(T = bits dtype, simd.run(
                    #[inline(always)]
                    || {
                        for (to, from) in result.chunks_mut(run_bytes).zip(seed.chunks(pitch)) {
                            strided::copy::<T>(cast_slice_mut(to), cast_slice(from));
                        }
                    },
                ));
                if dtype == wide(dtype) && self.moves_seed {
                    with_type!(N = wide dtype, simd.run(
                        #[inline(always)]
                        || cast_slice_mut(result).iter_mut().for_each(|x: &mut N| *x = x.canonical()),
                    ));
                }
            }
            Action::Iota => {
                for (run, to) in tile.runs(step).zip(result.chunks_mut(run_bytes)) {
                    cast_slice_mut(to)
                        .iter_mut()
                        .zip(run)
                        .for_each(|(slot, position)| *slot = position as i32);
                }
            }
            Action::Map(op) => {
                elementwise::map(self.setting, op, [source().dtype, dtype], args, result)
            }
            Action::MapRows { op, ref constant, is_flipped } => {
                let values = constant.as_ref().map_or(args[1], Array::view);
                elementwise::map_rows(simd, op, dtype, [args[0], values], is_flipped, result)
            }
            Action::Reduce(reduction) => {
                reduce::rows(simd, reduction, dtype, source().columns, args[0], result)
            }
            Action::Spread => with_type!(T = bits dtype, simd.run(
                #[inline(always)]
                || {
                    let rows = cast_slice_mut::<_, T>(result).chunks_mut(step.columns);
                    for (row, &value) in rows.zip(cast_slice(args[0])) {
                        strided::fill(row, value);
                    }
                },
            )),
            // SAFETY: the caller has the tile to itself, and these runs are the tile's positions.
            Action::Store(ref view) => unsafe { memory.store(view, tile.runs(step), args[0]) },
        }
    }

    /// Lists the dense memory that it will read and write for `length` rows from each of `starts`.
    pub fn wish_for(
        &self,
        starts: &[usize],
        length: usize,
        memory: &Memory<'_>,
        wishes: &mut Wishes<'_>,
    ) {
        let tile = Tile::unseeded(starts, length).joined();
        for step in &self.steps {
            if let Action::Load(view) | Action::Store(view) = &step.action
                && view.layout.is_dense()
                && let Some(address) = memory.address(&view.buffer)
            {
                for bytes in tile.runs(step).map(|positions| view.bytes(positions)) {
                    wishes.add(address + bytes.start, bytes.len());
                }
            }
        }
    }

    /// The positions between neighbours in memory, for a view that is read against its grain.
    pub fn transposed_pitch(&self) -> Option<usize> {
        let pitch = |step: &Step| {
            if let Action::Load(view) = &step.action {
                view.layout.transposed_pitch()
            } else {
                None
            }
        };
        self.steps.iter().find_map(pitch).filter(|_| self.rows == TILE)
    }
}
