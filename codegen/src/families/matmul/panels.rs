//! Both operands' way from memory to their [`Panel`]s, by way of registers that are one step ahead.

use super::grid::WorkgroupTile;
use super::product::{BYTES_A_WORD, Product};
use super::shapes::TileShape;
use crate::evaluate::Evaluator;
use crate::families::panel::{Panel, PanelQuads};
use crate::shader::{Index, Kind, Length, Val, Var};

pub struct Panels<'a, 's> {
    values: &'a Evaluator<'s>,
    product: &'a Product,
    tile: &'a WorkgroupTile<'s>,
    /// What this thread multiplies of A, and of B.
    pub rows: PanelQuads<'s>,
    pub columns: PanelQuads<'s>,
    /// The quads of each that it has loaded for the workgroup.
    pub prefetched: [Vec<Var<'s>>; 2],
}

impl<'a, 's> Panels<'a, 's> {
    /// Declares the panels, and prefetches their first step.
    pub fn new(
        values: &'a Evaluator<'s>,
        product: &'a Product,
        shape: TileShape,
        tile: &'a WorkgroupTile<'s>,
        thread: Index<'s>,
    ) -> Panels<'a, 's> {
        let shader = values.shader;
        let kind = if product.is_of_bytes() { Kind::U32 } else { shader.float_kind() };
        let [a, b] = product.operands.each_ref().map(|operand| {
            let lines = shape.workgroup.along(operand.factor);
            Panel::of_kind(kind, operand.factor.lines_name(), lines, shape.step_depth, thread)
        });
        let threads = shape.threads();
        let rows = a.quads((thread / threads.columns).hint("thread_row"), threads.rows);
        let columns = b.quads((thread % threads.columns).hint("thread_column"), threads.columns);
        let panels =
            Panels { values, product, tile, rows, columns, prefetched: Default::default() };

        shader.comment("Prefetch the first step of both operands.");
        let prefetched = [0, 1].map(|operand| {
            let quads = panels.fetch(operand, shader.index(0));
            quads.into_iter().map(|quad| shader.var("next", quad)).collect()
        });
        Panels { prefetched, ..panels }
    }

    /// Stores what has been prefetched. A barrier must follow.
    pub fn store_step(&self) {
        self.values.shader.comment("Store this step in workgroup memory.");
        for (operand, quads) in self.prefetched.iter().enumerate() {
            let is_k_major = self.product.operands[operand].is_k_major;
            self.panel(operand).put(is_k_major, quads.iter().map(Var::get));
        }
    }

    /// Loads the step that follows `step` among the slice's `steps`.
    pub fn prefetch_after(&self, step: Index<'s>, steps: Length) {
        if steps.nominal() <= 1 {
            return;
        }
        let shader = self.values.shader;
        shader.comment("The next step's loads run while this one's products are summed.");
        for (operand, variables) in self.prefetched.iter().enumerate() {
            let quads = self.fetch(operand, (step + 1).clamped(steps).at);
            variables.iter().zip(quads).for_each(|(variable, quad)| variable.set(quad));
        }
    }

    fn panel(&self, operand: usize) -> Panel<'s> {
        [self.rows.panel, self.columns.panel][operand]
    }

    /// This thread's quads of one step of an operand.
    fn fetch(&self, operand: usize, step: Index<'s>) -> Vec<Val<'s>> {
        let panel = self.panel(operand);
        let operand = &self.product.operands[operand];
        panel.fetch(operand.is_k_major, |line, k| {
            let k = k + step * panel.depth();
            match self.product.is_of_bytes() {
                true => {
                    operand.word(self.values, self.tile.element(operand, line, k * BYTES_A_WORD))
                }
                false => operand.value(self.values, self.tile.element(operand, line, k)),
            }
        })
    }
}
