//! A scatter of many updates that replace, of which the last one wins.
//!
//! ```text
//! claim:     winner[destination] = the entry's number            (any one of them stays)
//! contest:   winner[destination] = max(that, the entry's number) (atomically)
//! replace:   if the entry is its destination's winner: copy its row there
//! ```
//!
//! A thread has one entry, and in the last kernel four columns of it. A maximum does not depend on
//! the order of the threads. The claim saves clearing the winners, and nearly all atomic updates.

use super::Scatter;
use super::rows::Rows;
use crate::Refusal;
use crate::shader::Kind;
use crate::work::Work;
use gradloom_ir::DType;

pub fn lower(work: &Work<'_>, scatter: Scatter<'_>) -> Result<(), Refusal> {
    let rows = Rows::of(scatter);
    let entries = rows.entries;
    let winners = work.scratch(DType::U32, rows.destinations)?;
    let summary = format!("{entries} indices, a thread for each");

    work.kernel_for_each("claim", summary.clone(), entries, |values, entry| {
        let winners = values.shader.storage(winners, Kind::U32);
        let destination = rows.destination(values, entry);
        values
            .shader
            .when(destination.inside, || winners.store_racing(destination.at, entry.val()));
    })?;

    work.kernel_for_each("contest", summary, entries, |values, entry| {
        let winners = values.shader.storage(winners, Kind::U32);
        let destination = rows.destination(values, entry);
        let is_later = winners.read("winner", destination.at).compare("<", entry.val());
        let contest = || winners.raise(destination.at, entry.val());
        values.shader.when(destination.inside & is_later, contest);
    })?;

    let summary = format!("the last of {entries} rows for each destination");
    work.kernel_for_each("replace", summary, rows.threads(entries), |values, thread| {
        let (entry, share) = rows.share(entries, thread);
        let destination = rows.destination(values, entry);
        let updates = rows.updates(values, entry, &share);
        // Most updates win, so their loads need not wait for the winner's.
        values.shader.keep_loads(updates.iter().copied());
        let wins = values.load(winners, DType::U32, destination.at).compare("==", entry.val());
        let replace = || rows.store(values, destination.at, &share, &updates);
        values.shader.when(destination.inside & wins, replace);
    })
}
