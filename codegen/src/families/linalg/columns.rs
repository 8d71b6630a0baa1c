//! A panel in scratch memory, column after column, which one team factors in place.
//!
//! Each member has every so-manyth row, so neighbours read neighbouring memory.

use super::Panels;
use super::real::Real;
use crate::evaluate::Evaluator;
use crate::families::team::Team;
use crate::shader::{Index, Place, Val};
use crate::work::{Launch, SMALLEST_WORKGROUP, Work};
use crate::{Refusal, Slot};
use gradloom_ir::{DType::F32, Linalg};

pub(super) struct Columns<'a, 's> {
    values: &'a Evaluator<'s>,
    pub team: Team<'s>,
    panels: Panels,
    slot: Slot,
    start: Index<'s>,
}

/// Adds a kernel that loads each panel, has `factor` change it, and stores `width` columns of it.
pub(super) fn factor_in_place(
    work: &Work<'_>,
    name: &'static str,
    panels: Panels,
    width: usize,
    factor: impl for<'s> FnOnce(&Columns<'_, 's>),
) -> Result<(), Refusal> {
    let Panels { a, count, rows, columns } = panels;
    let team_size = rows.next_power_of_two().min(Linalg::MOST_LANES);
    let threads = team_size.max(SMALLEST_WORKGROUP);
    let teams = threads / team_size;
    let groups = count.div_ceil(teams);
    // A team past the last panel repeats it, in scratch memory of its own.
    let slot = work.scratch(F32, groups * teams * width * rows)?;
    let summary = format!("{panels}, {team_size} threads each");
    work.kernel(Launch { name, summary, groups, threads }, |values, group, thread| {
        let shader = values.shader;
        let team = Team::consecutive(thread, team_size, work.job.target.subgroup);
        let number = (group * teams + team.number()).hint("panel");
        let panel = number.clamped(count);
        let own = Columns { values, team, panels, slot, start: number * (width * rows) };

        shader.comment("Copy this thread's rows into scratch memory.");
        own.for_rows_from(shader.index(0), |row| {
            shader.repeat("column", columns, |column| {
                own.set(
                    row,
                    column,
                    Real(values.value(a, (panel.at * rows + row) * columns + column)),
                );
            });
        });
        factor(&own);
        shader.comment("Store this thread's rows.");
        own.for_rows_from(shader.index(0), |row| {
            shader.repeat("column", width, |column| {
                let at = (panel.at * rows + row) * width + column;
                own.get(row, column).output(values, Place { at, inside: panel.inside });
            });
        });
    })
}

impl<'s> Columns<'_, 's> {
    pub fn get(&self, row: Index<'s>, column: Index<'s>) -> Real<'s> {
        Real(self.values.read(self.slot, F32, self.start + column * self.panels.rows + row))
    }

    pub fn set(&self, row: Index<'s>, column: Index<'s>, x: Real<'s>) {
        let place = Place::at(self.start + column * self.panels.rows + row);
        self.values.store(self.slot, F32, &[place], &[x.0]);
    }

    /// Waits until the team sees what each member has set.
    pub fn barrier(&self) {
        self.values.shader.effect("storageBarrier", &[]);
    }

    /// A loop over this thread's rows, in order.
    pub fn for_rows_from(&self, first: Index<'s>, body: impl FnOnce(Index<'s>)) {
        let (shader, size) = (self.values.shader, self.team.size());
        shader.repeat("turn", self.panels.rows.div_ceil(size), |turn| {
            let row = (turn * size + self.team.member()).hint("row").clamped(self.panels.rows);
            let is_due = match first.constant() {
                Some(0) => row.inside,
                _ => row.inside & row.at.val().compare(">=", first.val()),
            };
            shader.when(is_due, || body(row.at));
        });
    }

    /// A loop over the columns to the right of one.
    pub fn for_columns_after(&self, column: Index<'s>, body: impl FnOnce(Index<'s>)) {
        let last = self.panels.columns - 1;
        self.values.shader.repeat_until("later", column.subtracted_from(last), |later| {
            body((column + later + 1).at_most(last));
        });
    }

    /// Folds this thread's rows into `initial` with `step`, and combines the team's results.
    pub fn reduce_from(
        &self,
        first: Index<'s>,
        initial: Val<'s>,
        step: impl FnOnce(Val<'s>, Index<'s>) -> Val<'s>,
        combine: impl Fn(Val<'s>, Val<'s>) -> Val<'s>,
    ) -> Val<'s> {
        let own = self.values.shader.var("own", initial);
        self.for_rows_from(first, |row| own.update(|so_far| step(so_far, row)));
        let total = self.team.combine("total", own.get(), combine);
        self.values.shader.define("total", total)
    }
}
