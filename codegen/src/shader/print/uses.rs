//! How often each expression is used, which decides whether it gets a name.

use crate::Slot;
use crate::shader::memory::AddressSpace;
use crate::shader::{Expr, Id, Shader, Statement};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Uses {
    /// Only the expressions that a statement reaches are here.
    pub counts: FxHashMap<Id, usize>,
    /// The greatest value that any sum of positions can take.
    pub greatest_position: i64,
    /// The positions at which a buffer is read or written, each with the first such buffer.
    pub addresses: FxHashMap<Id, Slot>,
}

impl Uses {
    pub fn of(shader: &Shader) -> Uses {
        let mut uses = Uses::default();
        for function in shader.functions.borrow().iter() {
            uses.add_block(shader, &function.body);
        }
        uses.add_block(shader, &shader.block.borrow());
        uses
    }

    fn add_block(&mut self, shader: &Shader, block: &[Statement]) {
        for statement in block {
            match statement {
                Statement::Comment(_) | Statement::Break | Statement::Return(None) => {}
                Statement::Let(_, id)
                | Statement::Var(_, id)
                | Statement::Assign(_, id)
                | Statement::Keep(id)
                | Statement::Effect(id)
                | Statement::Return(Some(id)) => self.add(shader, *id),
                &Statement::Store { memory, index, value } => {
                    self.note_access(shader, memory, index);
                    self.add(shader, index);
                    self.add(shader, value);
                }
                Statement::If(id, body) | Statement::Loop { count: id, body, .. } => {
                    self.add(shader, *id);
                    self.add_block(shader, body);
                }
            }
        }
    }

    fn note_access(&mut self, shader: &Shader, memory: usize, at: Id) {
        if let AddressSpace::Storage(slot) = shader.memories.borrow()[memory].space {
            self.addresses.entry(at).or_insert(slot);
        }
    }

    /// Counts one use. An expression uses its operands once, however often it is used itself.
    fn add(&mut self, shader: &Shader, id: Id) {
        let mut pending = vec![id];
        while let Some(id) = pending.pop() {
            let count = self.counts.entry(id).or_default();
            *count += 1;
            if *count > 1 {
                continue;
            }
            match shader.expr(id) {
                Expr::Literal(_) | Expr::Length(_) | Expr::Named(..) => {}
                Expr::Affine(sum) => {
                    self.greatest_position = self.greatest_position.max(shader.facts(id).max);
                    pending.extend(sum.terms.iter().map(|term| term.atom));
                }
                Expr::Apply(_, args) => pending.extend(args),
                Expr::Load(memory, at) | Expr::Pointer(memory, at) => {
                    self.note_access(shader, memory, at);
                    pending.push(at);
                }
            }
        }
    }
}
