//! Finding the layers in a list of steps: stretches that repeat back to back.

use indexmap::IndexSet;
use std::cmp::Reverse;
use std::ops::Range;

/// The most steps in a layer. It keeps the search linear in the size of a graph.
const LONGEST: usize = 4096;
/// Hiding fewer steps than this is not worth a frame.
const LEAST_HIDDEN: usize = 3;

/// What folding knows of a step.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Likeness {
    /// Only steps of one kind can stand for each other.
    pub kind: usize,
    /// Where it comes from. That tells a layer's steps from those just before or after it.
    pub place: usize,
    /// How many loops and branches hold it. A body follows its head, and is one deeper.
    pub depth: usize,
}

/// A list in which each repeated stretch is shown once.
#[derive(Default)]
pub(super) struct Folded {
    /// The positions in the list for which each row stands.
    pub shown: Vec<Vec<usize>>,
    /// The row that stands for each position.
    pub rows: Vec<usize>,
    /// Outer ones first.
    pub frames: Vec<Frame>,
}

/// A stretch that repeats, or a body with its head.
pub(super) struct Frame {
    pub rows: Range<usize>,
    /// A body has none.
    pub times: Option<usize>,
    pub within: Nesting,
}

/// How many frames of each sort lie around something.
#[derive(Clone, Copy, Default)]
pub(super) struct Nesting {
    pub repeats: usize,
    pub bodies: usize,
}

/// A step, with its body if it has one. A repeat holds all of it or none.
struct Item<'s> {
    steps: &'s [Likeness],
    /// The same for items whose steps are of the same kinds.
    kind: usize,
}

impl Folded {
    pub fn new(steps: &[Likeness]) -> Folded {
        let mut folded = Folded::default();
        folded.extend(&items(steps), Nesting::default());
        for (position, &row) in folded.rows.iter().enumerate() {
            folded.shown[row].push(position);
        }
        folded
    }

    fn extend(&mut self, mut items: &[Item<'_>], within: Nesting) {
        while let [first, others @ ..] = items {
            let Some((length, times)) = best_repeat(items) else {
                self.push(first, within);
                items = others;
                continue;
            };
            let (before, layers) = items.split_at(best_start(items, length, times));
            self.extend(before, within);
            let start = self.rows.len();
            self.frame(Some(times), within, |folded| {
                folded.extend(&layers[..length], Nesting { repeats: within.repeats + 1, ..within });
            });
            let layer = start..self.rows.len();
            (1..times).for_each(|_| self.rows.extend_from_within(layer.clone()));
            items = &layers[length * times..];
        }
    }

    fn push(&mut self, item: &Item<'_>, within: Nesting) {
        match &item.steps[1..] {
            [] => self.push_row(),
            body => self.frame(None, within, |folded| {
                folded.push_row();
                folded.extend(&items(body), Nesting { bodies: within.bodies + 1, ..within });
            }),
        }
    }

    fn push_row(&mut self) {
        self.rows.push(self.shown.len());
        self.shown.push(Vec::new());
    }

    /// Frames the rows that `fill` adds.
    fn frame(&mut self, times: Option<usize>, within: Nesting, fill: impl FnOnce(&mut Folded)) {
        let (number, first_row) = (self.frames.len(), self.shown.len());
        self.frames.push(Frame { rows: first_row..first_row, times, within });
        fill(self);
        self.frames[number].rows.end = self.shown.len();
    }
}

fn items(mut steps: &[Likeness]) -> Vec<Item<'_>> {
    let mut kinds = IndexSet::new();
    let mut items = Vec::new();
    while let [head, others @ ..] = steps {
        let body = others.iter().take_while(|step| step.depth > head.depth).count();
        let own;
        (own, steps) = steps.split_at(1 + body);
        let kind = Vec::from_iter(own.iter().map(|step| (step.kind, step.depth)));
        items.push(Item { steps: own, kind: kinds.insert_full(kind).0 });
    }
    items
}

/// How many of the first items are of the same kind as the one `length` further on.
fn recurring(items: &[Item<'_>], length: usize) -> usize {
    items.iter().zip(&items[length..]).take_while(|(a, b)| a.kind == b.kind).count()
}

/// The length and count of the repeat at the start of `items` that hides most.
fn best_repeat(items: &[Item<'_>]) -> Option<(usize, usize)> {
    let lengths = (1..=LONGEST.min(items.len() / 2)).rev();
    let repeats = lengths.map(|length| (length, 1 + recurring(items, length) / length));
    let (length, times) = repeats.max_by_key(|&(length, times)| length * (times - 1))?;
    let hidden = items[length..length * times].iter().map(|item| item.steps.len());
    (hidden.sum::<usize>() >= LEAST_HIDDEN).then_some((length, times))
}

/// Where that repeat's first layer begins.
///
/// What comes before the layers may end as each of them does, as embeddings end in a norm. The
/// repeat then fits at several starts. At the true one, most items come from the same place as
/// their likes in the next layer.
fn best_start(items: &[Item<'_>], length: usize, times: usize) -> usize {
    let agrees = |at: usize| items[at].steps[0].place == items[at + length].steps[0].place;
    let hidden = length * (times - 1);
    let slack = recurring(items, length) - hidden;
    // Moving the start by one drops a pair at the front, and adds one at the back.
    let gains = (0..slack).scan(0, |gain, at| {
        *gain += i32::from(agrees(at + hidden)) - i32::from(agrees(at));
        Some((*gain, Reverse(at + 1)))
    });
    let (_, Reverse(start)) = gains.fold((0, Reverse(0)), Ord::max);
    start
}
