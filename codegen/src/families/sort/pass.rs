//! One pass of a radix sort: a stable sort of lines of pairs by one digit of their keys.
//!
//! ```text
//! count:       how often each tile has each value of the digit
//! scan:        for each value, how often the earlier tiles have it, and all of them
//! distribute:  rank the tile's pairs by the digit, and put them in order in workgroup memory
//!              store each after the pairs with a lesser value, and its equals in earlier tiles
//! ```
//!
//! A workgroup has one tile of one line, and a thread up to 16 of its pairs. A line of few tiles
//! needs no scan, and a line of one tile no count. The kernels are those of Satish, Harris and
//! Garland, "Designing Efficient Sorting Algorithms for Manycore GPUs" (2009). Doing all in one
//! would need workgroups to wait for each other, which WebGPU does not allow.
//!
//! To rank, each of a team of 32 threads sets its own bit in the word for its digit's value. That
//! word then shows who else has the value, whatever order they came in. It needs no subgroups.

use crate::evaluate::Evaluator;
use crate::families::prefix::{Prefix, Sums};
use crate::shader::{Index, Kind, Length, Memory, Place, U32, Val};
use crate::work::{Launch, THREADS, Work};
use crate::{Refusal, Slot};
use gradloom_ir::DType;

/// The threads of a team: one for each bit of a word.
const TEAM: usize = 32;
const TEAMS: usize = THREADS / TEAM;
/// The most tiles whose counts each workgroup adds up for itself, which saves a dispatch.
const FEW_TILES: usize = 32;
/// The most counts that a thread of the scan holds at a time.
const SCANNED: usize = 8;
/// The workgroup memory that digits of 8 bits and tiles of 4,096 need. With less, a digit has half
/// as many values, and a tile half as many pairs.
const AMPLE_BYTES: usize = 27 << 10;

/// A key or a payload, from its line and its place there.
pub type Source<'a> = &'a dyn for<'s> Fn(&Evaluator<'s>, Index<'s>, Index<'s>) -> Val<'s>;
/// Takes a line, a rank in it, and the pair with that rank.
pub type Sink<'a> = &'a dyn for<'s> Fn(&Evaluator<'s>, Index<'s>, Place<'s>, Pair<'s>);

/// Two u32s.
#[derive(Clone, Copy)]
pub struct Pair<'s> {
    pub key: Val<'s>,
    pub payload: Val<'s>,
}

/// How workgroups share the lines, in every pass.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub lines: usize,
    pub length: Length,
    /// The most bits in a digit.
    pub widest_digit: usize,
    /// The pairs of a thread.
    turns: usize,
    /// The tiles of a line.
    tiles: usize,
    /// A count for each line, value and tile, and then a total for each line and value. Lines of
    /// one tile have none.
    counts: Option<Slot>,
}

impl Tiling {
    pub fn new(work: &Work<'_>, lines: usize, length: Length) -> Result<Tiling, Refusal> {
        let is_ample = work.job.target.workgroup_bytes >= AMPLE_BYTES;
        let widest_digit = if is_ample { 8 } else { 7 };
        // On an H100, 12 is faster than 8 or 16, unless 16 makes one tile of the line.
        let most_turns = match length.nominal().div_ceil(THREADS) {
            _ if !is_ample => 8,
            ..=16 => 16,
            _ => 12,
        };
        let tiles = length.nominal().div_ceil(most_turns * THREADS);
        let turns = length.nominal().div_ceil(tiles * THREADS);
        let all_counts = (lines << widest_digit) * (tiles + 1);
        let counts = (tiles > 1).then(|| work.scratch(DType::U32, all_counts)).transpose()?;
        Ok(Tiling { lines, length, widest_digit, turns, tiles, counts })
    }
}

/// The sort by the `bits` of each key from `shift` on.
#[derive(Clone, Copy)]
pub struct Pass {
    pub tiling: Tiling,
    pub shift: usize,
    pub bits: usize,
}

impl Pass {
    pub fn lower(
        self,
        work: &Work<'_>,
        key: Source<'_>,
        payload: Source<'_>,
        sink: Sink<'_>,
    ) -> Result<(), Refusal> {
        if let Some(counts) = self.tiling.counts {
            self.count(work, key, counts)?;
            if self.tiling.tiles > FEW_TILES {
                self.scan(work, counts)?;
            }
        }
        self.distribute(work, key, payload, sink)
    }

    /// How many values the digit has.
    fn radix(self) -> usize {
        1 << self.bits
    }

    fn tile_size(self) -> usize {
        self.tiling.turns * THREADS
    }

    fn digit(self, key: Val<'_>) -> Index<'_> {
        let shader = key.shader;
        let digit = (key >> shader.word(self.shift as u32)) & shader.word(self.radix() as u32 - 1);
        digit.hint("digit").assume_below(self.radix())
    }

    /// A workgroup for each tile.
    fn launch(self, name: &'static str) -> Launch {
        let Pass { tiling: Tiling { lines, length, tiles, .. }, shift, bits } = self;
        let summary = format!(
            "{lines} lines of {} in tiles of {}, by {bits} bits from bit {shift}",
            length.get(),
            self.tile_size()
        );
        Launch { name, summary, groups: lines * tiles, threads: THREADS }
    }

    /// Where the totals start among the counts.
    fn totals_start(self) -> usize {
        self.tiling.lines * self.radix() * self.tiling.tiles
    }

    fn count(self, work: &Work<'_>, key: Source<'_>, counts: Slot) -> Result<(), Refusal> {
        let Tiling { length, turns, tiles, .. } = self.tiling;
        work.kernel(self.launch("count"), |values, group, thread| {
            let shader = values.shader;
            let line = group / tiles;
            let tile = group % tiles;
            let histogram = shader.shared("histogram", U32, THREADS);
            histogram.store(thread, shader.word(0));
            let first = tile * self.tile_size() + thread;
            let place = |turn: usize| (first + turn * THREADS).clamped(length);
            let places = Vec::from_iter((0..turns).map(place));
            let keys = Vec::from_iter(places.iter().map(|place| key(values, line, place.at)));
            shader.keep_loads(keys.iter().copied());
            shader.barrier();

            shader.comment("Count the tile's digits.");
            for (place, key) in places.into_iter().zip(keys) {
                shader.when(place.inside, || histogram.increase(self.digit(key), shader.word(1)));
            }
            shader.barrier();
            let value = thread.clamped(self.radix());
            let place = Place { at: (line * self.radix() + value.at) * tiles + tile, ..value };
            values.store(counts, DType::U32, &[place], &[histogram.read("count", thread)]);
        })
    }

    /// Replaces each count by the sum of those in the earlier tiles.
    fn scan(self, work: &Work<'_>, counts: Slot) -> Result<(), Refusal> {
        let Tiling { lines, tiles, .. } = self.tiling;
        let held = SCANNED.min(tiles.div_ceil(THREADS));
        let summary = format!("the counts of {tiles} tiles, a workgroup for each value");
        let launch =
            Launch { name: "scan", summary, groups: lines * self.radix(), threads: THREADS };
        work.kernel(launch, |values, group, thread| {
            let shader = values.shader;
            let counts = shader.storage(counts, Kind::U32);
            let prefix = Prefix::new(thread);
            let earlier = shader.var("earlier", shader.word(0));
            shader.repeat("round", tiles.div_ceil(held * THREADS), |round| {
                let first = (round * THREADS + thread) * held;
                let own = Vec::from_iter((0..held).map(|turn| (first + turn).clamped(tiles)));
                let read = own.iter().map(|tile| {
                    let count = counts.read("count", group * tiles + tile.at);
                    tile.inside.select(count, shader.word(0))
                });
                let sums = prefix.sums_of_each(&Vec::from_iter(read));
                for (tile, sums) in own.into_iter().zip(&sums) {
                    let at = group * tiles + tile.at;
                    shader.when(tile.inside, || counts.store(at, earlier.get() + sums.before));
                }
                earlier.update(|earlier| earlier + sums[0].total);
            });
            let total = group + self.totals_start();
            shader.when(thread.is_zero(), || counts.store(total, earlier.get()));
        })
    }

    fn distribute(
        self,
        work: &Work<'_>,
        key: Source<'_>,
        payload: Source<'_>,
        sink: Sink<'_>,
    ) -> Result<(), Refusal> {
        let Tiling { length, turns, tiles, .. } = self.tiling;
        let size = self.tile_size();
        work.kernel(self.launch("distribute"), |values, group, thread| {
            let shader = values.shader;
            let line = group / tiles;
            let tile = group % tiles;
            let workgroup = Workgroup::new(self, thread);

            shader.comment("Load the keys. A team has consecutive ones, and padding sorts last.");
            let first = tile * size + thread / TEAM * (turns * TEAM) + thread % TEAM;
            let keys = Vec::from_iter(self.places(first).map(|place| {
                place.inside.select(key(values, line, place.at), shader.word(u32::MAX))
            }));
            shader.keep_loads(keys.iter().copied());

            let slots = workgroup.rank(&keys);
            let shifts = self.tiling.counts.map(|counts| {
                shader.comment("Find how far the pairs with each value move from their slots.");
                let shifts = shader.shared("shifts", U32, THREADS);
                let start = self.start_in_line(values, &workgroup, counts, line, tile);
                shifts.store(thread, start - slots.start_of_value);
                shifts
            });

            shader.comment("Put the tile in order, so that neighbouring threads store neighbours.");
            // Loaded any earlier, the payloads take so many registers that a core holds fewer
            // tiles.
            let places = self.places(first.afresh());
            let payloads = Vec::from_iter(places.map(|place| payload(values, line, place.at)));
            shader.keep_loads(payloads.iter().copied());
            let keys = workgroup.reorder(&slots.of_pairs, &keys);
            let payloads = workgroup.reorder(&slots.of_pairs, &payloads);
            for (turn, (key, payload)) in keys.into_iter().zip(payloads).enumerate() {
                let slot = thread + turn * THREADS;
                let rank = match shifts {
                    Some(shifts) => shifts.read("shift", self.digit(key)) + slot.val(),
                    None => slot.val(),
                };
                // Only the padding's ranks are past the end of the line.
                let rank = shader.define("rank", rank).any_position().clamped(length);
                sink(values, line, rank, Pair { key, payload });
            }
        })
    }

    /// The places in the line of the pairs that a thread distributes.
    fn places(self, first: Index<'_>) -> impl Iterator<Item = Place<'_>> {
        let Tiling { length, turns, .. } = self.tiling;
        (0..turns).map(move |turn| (first + turn * TEAM).clamped(length))
    }

    /// The rank in the line of the tile's first pair whose digit is the thread's number.
    fn start_in_line<'s>(
        self,
        values: &Evaluator<'s>,
        workgroup: &Workgroup<'s>,
        counts: Slot,
        line: Index<'s>,
        tile: Index<'s>,
    ) -> Val<'s> {
        let tiles = self.tiling.tiles;
        let value = workgroup.thread.clamped(self.radix());
        let row = line * self.radix() + value.at;
        let load = |at| values.load(counts, DType::U32, at).hint("count");
        let equals = if tiles > FEW_TILES {
            Sums { before: load(row * tiles + tile), total: load(row + self.totals_start()) }
        } else {
            Sums::of(tiles, tile, |other| load(row * tiles + other))
        };
        workgroup.prefix.sums(equals.total).before + equals.before
    }
}

/// The workgroup memory of the kernel that distributes.
struct Workgroup<'s> {
    pass: Pass,
    thread: Index<'s>,
    /// For each team and value, a bit for each member whose present key has that value.
    members: Memory<'s>,
    /// At first a count for each team and value, and later a word of each pair.
    table: Memory<'s>,
    prefix: Prefix<'s>,
}

/// Places in the sorted tile.
struct Slots<'s> {
    /// Of each of the thread's pairs.
    of_pairs: Vec<Index<'s>>,
    /// Of the first pair whose digit is the thread's number.
    start_of_value: Val<'s>,
}

impl<'s> Workgroup<'s> {
    fn new(pass: Pass, thread: Index<'s>) -> Workgroup<'s> {
        let shader = thread.shader();
        let cells = (TEAMS * pass.radix()).next_multiple_of(THREADS);
        let members = shader.shared("members", U32, cells);
        let table = shader.shared("table", U32, cells.max(pass.tile_size()));
        shader.repeat("turn", cells / THREADS, |turn| {
            members.store(turn * THREADS + thread, shader.word(0));
            table.store(turn * THREADS + thread, shader.word(0));
        });
        Workgroup { pass, thread, members, table, prefix: Prefix::new(thread) }
    }

    fn rank(&self, keys: &[Val<'s>]) -> Slots<'s> {
        let Workgroup { pass, thread, table, .. } = *self;
        let shader = thread.shader();
        let radix = pass.radix();
        let cells = Vec::from_iter(keys.iter().map(|&key| thread / TEAM * radix + pass.digit(key)));
        shader.barrier();

        shader.comment("Rank each key among its team's keys with the same digit.");
        let in_team = Vec::from_iter(cells.iter().map(|&cell| self.rank_in_team(cell)));
        shader.barrier();

        shader.comment("Turn the counts into the slot of each team's first key with each value.");
        let value = thread.clamped(radix);
        let mut total = shader.word(0);
        let mut before_teams = Vec::new();
        for team in 0..TEAMS {
            before_teams.push(total);
            total = total + table.read("count", value.at + team * radix);
        }
        let start_of_value = shader.define("start", self.prefix.sums(total).before);
        shader.when(value.inside, || {
            for (team, before) in before_teams.into_iter().enumerate() {
                table.store(value.at + team * radix, start_of_value + before);
            }
        });
        shader.barrier();
        let slot = |(cell, rank)| {
            shader.define("slot", table.read("first", cell) + rank).assume_below(pass.tile_size())
        };
        Slots { of_pairs: cells.into_iter().zip(in_team).map(slot).collect(), start_of_value }
    }

    /// How many of the team's keys before this one have its digit, whose counter is at `cell`.
    fn rank_in_team(&self, cell: Index<'s>) -> Val<'s> {
        let shader = cell.shader();
        let ones = |bits: Val<'s>| bits.builtin("countOneBits", &[]);
        let member = (self.thread % TEAM).val();
        let own_bit = (shader.word(1) << member).hint("own_bit");
        self.members.toggle(cell, own_bit);
        shader.barrier();
        let peers = self.members.read("peers", cell);
        let seen = self.table.read("seen", cell);
        shader.barrier();
        // The last of the peers clears their bits. Flips commute, so the next turn need not wait.
        shader.when((peers >> member).is(1), || {
            self.members.toggle(cell, peers);
            self.table.store(cell, seen + ones(peers));
        });
        shader.define("in_team", seen + ones(peers & (own_bit - shader.word(1))))
    }

    /// Puts each word in its slot, and gives the thread those a workgroup apart from its own
    /// number.
    fn reorder(&self, slots: &[Index<'s>], words: &[Val<'s>]) -> Vec<Val<'s>> {
        let shader = self.thread.shader();
        shader.barrier();
        slots.iter().zip(words).for_each(|(&slot, &word)| self.table.store(slot, word));
        shader.barrier();
        let sorted = |turn| self.table.read("sorted", self.thread + turn * THREADS);
        (0..words.len()).map(sorted).collect()
    }
}
