//! A vectorised interpreter for fused elementwise work.
//!
//! A *tape* is a straight-line program whose every step handles a whole tile of elements, and
//! leaves its result in a *register*: a tile's worth of the thread's scratch memory. A tile is
//! large enough that choosing a step's loop costs little, and small enough that the registers stay
//! in the L1 cache.

use super::accumulator::AccumulatorCode;
use super::element::{canonicalise, wide, with_type};
use super::elementwise::Mixed;
use super::memory::{LINE, Memory, View};
use super::prefetch::Wishes;
use super::{Setting, elementwise, reduce, strided};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::{DType, Elementwise, Reduction};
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
    /// An op of the first argument with the second, which has one value for each row.
    MapRows(Mixed),
    /// An op of the argument with a view that has long runs of neighbours, or of one value. The
    /// view is read where it lies.
    MapView(Mixed, View),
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
            true => {
                Tile { starts: &self.starts[..1], length: self.starts.len() * self.length, ..self }
            }
            false => self,
        }
    }

    fn run_bytes(self, step: &Step) -> usize {
        self.length * step.columns * step.dtype.size()
    }
}

/// Where a step's values go.
#[derive(Clone, Copy)]
struct Place {
    /// Where its register starts in the scratch memory.
    register: usize,
    /// The bytes of its values in one row.
    row_bytes: usize,
    /// Whether it loads a dense view, so that one run of it can be used where it lies.
    is_lent: bool,
    /// Whether it needs a tile's runs apart even if they touch: a seed has a pitch of its own, and
    /// a transpose goes by squares.
    needs_runs: bool,
}

#[derive(Clone)]
pub struct Tape {
    steps: Vec<Step>,
    places: Vec<Place>,
    register_bytes: usize,
    /// The most rows in a tile.
    pub rows: usize,
    /// Whether a step may pass on the bits of the seed's NaNs. Arithmetic makes them canonical.
    moves_seed: bool,
    /// A faster form of an epilogue, if it has one.
    code: Option<AccumulatorCode>,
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
        let place = |(at, step): (usize, &Step)| {
            let free = holders
                .iter()
                .position(|&holder| last_readers[holder] < at)
                .unwrap_or(holders.len());
            holders.resize(holders.len().max(free + 1), at);
            holders[free] = at;
            let loaded = if let Action::Load(view) = &step.action { Some(view) } else { None };
            Place {
                register: free * register_bytes,
                row_bytes: step.columns * step.dtype.size(),
                is_lent: loaded.is_some_and(|view| view.is_in_memory() && view.layout.is_dense()),
                needs_runs: matches!(step.action, Action::Seed)
                    || loaded.is_some_and(|view| view.layout.transposed_pitch().is_some()),
            }
        };
        let moves_seed = steps.iter().any(|step| {
            step.args.iter().any(|&arg| matches!(steps[arg].action, Action::Seed))
                && !matches!(
                    step.action,
                    Action::Map(Elementwise::Binary(_)) | Action::MapRows(_) | Action::MapView(..)
                )
        });
        Tape {
            moves_seed,
            code: AccumulatorCode::new(&steps),
            places: steps.iter().enumerate().map(place).collect(),
            steps,
            register_bytes,
            rows,
            setting,
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        self.places.iter().map(|place| place.register + self.register_bytes).max().unwrap_or(0)
    }

    /// Takes the steps of an epilogue on any number of runs, none of which is longer than a tile.
    ///
    /// # Safety
    /// They belong to the calling task alone.
    pub unsafe fn finish(&self, runs: Tile<'_>, memory: &Memory<'_>, scratch: &mut [u8]) {
        // SAFETY: the caller has the runs to itself.
        let by_code = |code: &AccumulatorCode| unsafe { code.run(self.setting.simd, runs, memory) };
        if self.code.as_ref().is_some_and(by_code) {
            return;
        }
        let Tile { starts, length, seed: (seed, pitch) } = runs;
        let together = TILE / length;
        for (starts, seed) in starts.chunks(together).zip(seed.chunks(together * pitch)) {
            // SAFETY: the caller has the runs to itself.
            unsafe { self.run(Tile { starts, length, seed: (seed, pitch) }, memory, scratch) };
        }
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
        let joined = tile.joined();
        let rows = tile.starts.len() * tile.length;
        let is_one_run = joined.starts.len() == 1;
        let is_lent = |step: &Step, place: &Place| match step.action {
            Action::Seed => {
                !self.moves_seed
                    && (tile.starts.len() == 1 || tile.seed.1 == tile.length * place.row_bytes)
            }
            _ => is_one_run && place.is_lent,
        };
        let lent = |at: usize| match &self.steps[at].action {
            _ if !is_lent(&self.steps[at], &self.places[at]) => None,
            Action::Load(view) => Some(memory.slice(view, joined.runs(&self.steps[at]).next()?)),
            _ => Some(&tile.seed.0[..rows * self.places[at].row_bytes]),
        };
        for (step, place) in self.steps.iter().zip(&self.places) {
            if is_lent(step, place) {
                continue;
            }
            let (before, rest) = scratch.split_at_mut(place.register);
            let (result, after) = rest.split_at_mut(self.register_bytes);
            let mut args: [&[u8]; 4] = [&[]; 4];
            for (slot, &arg) in args.iter_mut().zip(&step.args) {
                let Place { register, row_bytes, .. } = self.places[arg];
                let held = register
                    .checked_sub(place.register + result.len())
                    .map_or_else(|| &before[register..], |at| &after[at..]);
                *slot = lent(arg).unwrap_or_else(|| &held[..rows * row_bytes]);
            }
            let tile = if place.needs_runs { &tile } else { &joined };
            // SAFETY: the caller has the tile to itself if any step stores.
            unsafe { self.take(step, *tile, memory, &args, &mut result[..rows * place.row_bytes]) };
        }
        let last = self.steps.len() - 1;
        let Place { register, row_bytes, .. } = self.places[last];
        match &self.steps[last].action {
            Action::Load(view) if is_one_run && self.places[last].is_lent => {
                let run = joined.runs(&self.steps[last]).next().expect("a tile has a start");
                memory.slice(view, run)
            }
            _ => &scratch[register..][..rows * row_bytes],
        }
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
            Action::Seed => self.copy_seed(dtype, tile.seed, run_bytes, result),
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
            Action::MapRows(op) => {
                let xs = cast_slice(args[0]).chunks(step.columns);
                let ys = cast_slice_mut(result).chunks_mut(step.columns);
                for ((x, y), &value) in xs.zip(ys).zip(cast_slice(args[1])) {
                    op.with_value(simd, x, value, y);
                }
            }
            Action::MapView(op, ref view) => {
                let source: &[f32] = cast_slice(memory.read(&view.buffer));
                if view.layout.stride() == Some(0) {
                    let value = source[view.layout.start as usize];
                    return op.with_value(simd, cast_slice(args[0]), value, cast_slice_mut(result));
                }
                let xs = args[0].chunks(run_bytes).map(cast_slice::<_, f32>);
                let ys = result.chunks_mut(run_bytes).map(cast_slice_mut::<_, f32>);
                for ((x, y), positions) in xs.zip(ys).zip(tile.runs(step)) {
                    op.with_view(simd, x, (source, &view.layout, positions.start), y);
                }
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

    /// Gathers a seed's runs, which are `pitch` bytes apart.
    fn copy_seed(
        &self,
        dtype: DType,
        (seed, pitch): (&[u8], usize),
        run_bytes: usize,
        to: &mut [u8],
    ) {
        let simd = self.setting.simd;
        let runs = to.chunks_mut(run_bytes).zip(seed.chunks(pitch));
        if dtype == wide(dtype) && self.moves_seed {
            return runs.for_each(|(to, from)| canonicalise(simd, dtype, from, to));
        }
        simd.run(
            #[inline(always)]
            || {
                for (to, from) in runs {
                    strided::copy(to, from);
                }
            },
        );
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
            if let Action::Load(view) | Action::MapView(_, view) | Action::Store(view) =
                &step.action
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
