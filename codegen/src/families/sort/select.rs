//! The first k items of long lines, by a tournament.
//!
//! ```text
//! going up, until a tier is short:
//!     deal the tier's items into groups, and make the next tier of each group's first item
//! sort the top tier, and choose its first k
//! going down:
//!     sort the members of the chosen items' groups, and choose their first k
//! ```
//!
//! A group that is not chosen has k items before all of its own, so none of them is wanted. A line
//! is read once, and the time does not depend on its values. Going up, a thread has one group.
//! Neighbouring items go to neighbouring groups, so loads coalesce. Going down, `network` sorts.
//!
//! The groups' first items are the delegates of Gaihre and others, "Dr. Top-k: Delegate-Centric
//! Top-k Computation on GPUs" (2021).

use super::network::{self, Network};
use super::{Item, Sort};
use crate::evaluate::Evaluator;
use crate::shader::{Index, Place};
use crate::work::Work;
use crate::{Refusal, Slot};
use gradloom_ir::DType;

/// Lines this short are sorted whole, in one dispatch and not three, if they are few.
const SHORT_LINE: usize = 256;
/// They are few if sorting them takes about as long as two dispatches.
const FEW_ELEMENTS: usize = 1 << 18;
/// The most items in a group. One thread loads them all at once.
const LARGEST_GROUP: usize = 32;
/// The most members that are sorted at a time, unless k needs more. Sorting twice as many takes
/// longer than a further tier.
const MEMBERS: usize = 1024;

pub struct Selection<'a> {
    sort: &'a Sort<'a>,
    /// The most items in a group.
    group_size: usize,
    /// The tiers above the line itself.
    height: usize,
}

/// The first item of each group of the tier below, or else the line itself.
struct Tier {
    length: usize,
    /// A buffer for each word of the items. The line has none.
    words: Vec<Slot>,
}

impl<'a> Selection<'a> {
    /// The lowest tournament for a sort, if one saves work.
    pub fn of(work: &Work<'_>, sort: &'a Sort<'a>) -> Option<Selection<'a>> {
        let wanted = sort.wanted();
        let members = MEMBERS.max(4 * wanted).min(Network::capacity(work, sort.words()));
        let largest_group = LARGEST_GROUP.min(members / wanted);
        let is_small = sort.length() <= SHORT_LINE && sort.ty.elements() <= FEW_ELEMENTS;
        // With fewer items, two tiers that are each padded to a power of two would save nothing.
        let is_most = sort.length() <= LARGEST_GROUP.max(4 * wanted);
        if is_small || is_most || largest_group < 2 {
            return None;
        }
        // The top tier may be as long as the members of k groups.
        let covers = |selection: &Selection<'_>| {
            let reach = selection.group_size.saturating_pow(selection.height as u32 + 1);
            reach.saturating_mul(wanted) >= sort.length()
        };
        let of_height = |height| {
            (2..=largest_group).map(move |group_size| Selection { sort, group_size, height })
        };
        (1..).flat_map(of_height).find(covers)
    }

    pub fn lower(&self, work: &Work<'_>) -> Result<(), Refusal> {
        let sort = self.sort;
        let mut tiers = vec![Tier { length: sort.length(), words: Vec::new() }];
        for below in 0..self.height {
            tiers.push(self.next_tier(work, &tiers[below])?);
        }

        let top = &tiers[self.height];
        let mut chosen =
            self.choose(work, top.length, &|values, line, at| self.item(values, top, line, at))?;
        let members = sort.wanted() * self.group_size;
        for level in (1..self.height).rev() {
            let earlier = chosen;
            chosen = self.choose(work, members, &|values, line, number| {
                self.member(values, &tiers[..level + 2], earlier, line, number)
            })?;
        }
        sort.network(members).sort(
            work,
            &|values, line, number| self.member(values, &tiers[..2], chosen, line, number),
            &|values, line, rank, position| sort.store(values, line, rank, position),
        )
    }

    /// Adds the kernel that finds the first item in each group of a tier.
    fn next_tier(&self, work: &Work<'_>, below: &Tier) -> Result<Tier, Refusal> {
        let size = self.group_size;
        let groups = below.length.div_ceil(size);
        let all_groups = self.sort.lines() * groups;
        let words = (0..self.sort.words()).map(|_| work.scratch(DType::U32, all_groups));
        let words: Vec<Slot> = words.collect::<Result<_, _>>()?;
        let summary = format!("the first of each group of {size}, in lines of {}", below.length);
        work.kernel_for_each("select", summary, all_groups, |values, group| {
            let members = (0..size).map(|turn| {
                let place = (group % groups + turn * groups).clamped(below.length);
                self.item(values, below, group / groups, place.at).or_padding(place.inside)
            });
            let members = Vec::from_iter(members);
            values.shader.keep_loads(members.iter().flat_map(|member| member.0.clone()));
            let first = members[1..].iter().fold(members[0].clone(), |first, member| {
                member.or_else(member.precedes(&first), &first)
            });
            for (&slot, word) in words.iter().zip(first.0) {
                values.store(slot, DType::U32, &[Place::at(group)], &[word]);
            }
        })?;
        Ok(Tier { length: groups, words })
    }

    /// Adds the kernel that leaves the positions of the first k of `length` items in a new buffer.
    fn choose(
        &self,
        work: &Work<'_>,
        length: usize,
        source: network::Source<'_>,
    ) -> Result<Slot, Refusal> {
        let wanted = self.sort.wanted();
        let chosen = work.scratch(DType::U32, self.sort.lines() * wanted)?;
        self.sort.network(length).sort(work, source, &|values, line, rank, position| {
            let place = Place { at: line * wanted + rank.at, ..rank };
            values.store(chosen, DType::U32, &[place], &[position]);
        })?;
        Ok(chosen)
    }

    /// One of the members of the groups whose first items are `chosen` from the last of `tiers`.
    fn member<'s>(
        &self,
        values: &Evaluator<'s>,
        tiers: &[Tier],
        chosen: Slot,
        line: Index<'s>,
        number: Index<'s>,
    ) -> Item<'s> {
        let [.., below, above] = tiers else { unreachable!("groups lie between two tiers") };
        let choice = line * self.sort.wanted() + number / self.group_size;
        let position = values.load(chosen, DType::U32, choice).hint("chosen");
        let position = position.assume_below(self.sort.length());
        let group = tiers.iter().fold(position, |place, tier| place % tier.length);
        let place = (number % self.group_size * above.length + group).clamped(below.length);
        self.item(values, below, line, place.at).or_padding(place.inside)
    }

    fn item<'s>(
        &self,
        values: &Evaluator<'s>,
        tier: &Tier,
        line: Index<'s>,
        at: Index<'s>,
    ) -> Item<'s> {
        if tier.words.is_empty() {
            return self.sort.item(values, line, at);
        }
        let word = |&slot: &Slot| values.load(slot, DType::U32, line * tier.length + at);
        Item(tier.words.iter().map(word).collect())
    }
}
