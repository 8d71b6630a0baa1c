//! Storage buffers, workgroup memory, and a thread's own arrays.

use super::{Expr, Index, Kind, Operator, Shader, Statement, Ty, Val};
use crate::{Binding, Slot};

pub(super) struct Declaration {
    pub name: String,
    pub kind: Kind,
    pub space: AddressSpace,
    /// Whether some load takes four scalars at once.
    loads_vectors: bool,
    /// The width of the narrowest store.
    stores: Option<usize>,
    pub is_atomic: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AddressSpace {
    Storage(Slot),
    Workgroup { width: usize, length: usize },
    Private { width: usize, length: usize },
}

impl Declaration {
    /// Scalars in an element of the array. A store never writes part of one, as that may race with
    /// the rest.
    pub fn width(&self) -> usize {
        match self.space {
            AddressSpace::Workgroup { width, .. } | AddressSpace::Private { width, .. } => width,
            AddressSpace::Storage(_) if self.is_atomic => 1,
            AddressSpace::Storage(_) => {
                self.stores.unwrap_or(if self.loads_vectors { 4 } else { 1 })
            }
        }
    }

    pub fn is_written(&self) -> bool {
        self.is_atomic || self.stores.is_some()
    }
}

/// An array in any of those.
#[derive(Clone, Copy)]
pub struct Memory<'s> {
    shader: &'s Shader,
    at: usize,
    kind: Kind,
}

impl Shader {
    /// The buffer in `slot`, as scalars.
    pub fn storage(&self, slot: Slot, kind: Kind) -> Memory<'_> {
        let space = AddressSpace::Storage(slot);
        let known = self.memories.borrow().iter().position(|memory| memory.space == space);
        let name = match slot {
            Slot::Input(position) => format!("input{position}"),
            Slot::Output(position) => format!("output{position}"),
            Slot::Scratch(position) => format!("scratch{position}"),
        };
        known
            .map_or_else(|| self.declare(name, kind, space), |at| Memory { shader: self, at, kind })
    }

    /// New workgroup memory. It starts with no particular contents.
    pub fn shared(&self, stem: &'static str, element: Ty, length: usize) -> Memory<'_> {
        // Matrix loads need 16-byte alignment, which an odd length would take from whatever the
        // driver places next.
        let length = length.next_multiple_of(16 / (element.width() * element.kind().bytes()));
        self.declare(
            self.fresh(stem),
            element.kind(),
            AddressSpace::Workgroup { width: element.width(), length },
        )
    }

    /// A new array of one thread. Unlike variables, it can be indexed by a loop's counter.
    pub fn private(&self, stem: &'static str, element: Ty, length: usize) -> Memory<'_> {
        let space = AddressSpace::Private { width: element.width(), length };
        self.declare(self.fresh(stem), element.kind(), space)
    }

    fn declare(&self, name: String, kind: Kind, space: AddressSpace) -> Memory<'_> {
        let mut memories = self.memories.borrow_mut();
        memories.push(Declaration {
            name,
            kind,
            space,
            loads_vectors: false,
            stores: None,
            is_atomic: false,
        });
        Memory { shader: self, at: memories.len() - 1, kind }
    }

    pub fn bindings(&self) -> Vec<Binding> {
        let binding = |memory: &Declaration| match memory.space {
            AddressSpace::Storage(slot) => Some(Binding { slot, writes: memory.is_written() }),
            AddressSpace::Workgroup { .. } | AddressSpace::Private { .. } => None,
        };
        self.memories.borrow().iter().filter_map(binding).collect()
    }

    pub fn workgroup_bytes(&self) -> usize {
        let bytes = |memory: &Declaration| match memory.space {
            AddressSpace::Storage(_) | AddressSpace::Private { .. } => 0,
            AddressSpace::Workgroup { width, length } => length * width * memory.kind.bytes(),
        };
        self.memories.borrow().iter().map(bytes).sum()
    }
}

impl<'s> Memory<'s> {
    /// A scalar of a buffer that does not change. Aligned neighbours share one vector load.
    pub fn load(self, position: Index<'s>) -> Val<'s> {
        let load = |at: Index<'s>, width| {
            self.shader.intern(Expr::Load(self.at, at.0.id), self.kind.wide(width))
        };
        match (position % 4).constant() {
            Some(lane) => {
                self.shader.memories.borrow_mut()[self.at].loads_vectors = true;
                load(position / 4, 4).lane(lane)
            }
            None => load(position, 1),
        }
    }

    /// What an element of an array, or a scalar of a buffer, holds now.
    pub fn read(self, stem: &'static str, at: Index<'s>) -> Val<'s> {
        let width = match self.shader.memories.borrow()[self.at].space {
            AddressSpace::Workgroup { width, .. } | AddressSpace::Private { width, .. } => width,
            AddressSpace::Storage(_) => 1,
        };
        self.shader
            .define(stem, self.shader.intern(Expr::Load(self.at, at.0.id), self.kind.wide(width)))
    }

    /// Writes `value`, at a position counted in values of its width.
    pub fn store(self, at: Index<'s>, value: Val<'s>) {
        let stores = &mut self.shader.memories.borrow_mut()[self.at].stores;
        *stores = Some(stores.unwrap_or(4).min(value.ty().width()));
        self.shader.push(Statement::Store { memory: self.at, index: at.0.id, value: value.id });
    }

    /// Replaces the bits of a word that `mask` selects, while other threads may write the rest.
    pub fn store_bits(self, at: Index<'s>, mask: Val<'s>, bits: Val<'s>) {
        self.shader.memories.borrow_mut()[self.at].is_atomic = true;
        self.shader.effect("atomicAnd", &[self.pointer(at), !mask]);
        self.shader.effect("atomicOr", &[self.pointer(at), bits]);
    }

    /// Makes a word at least `value`, while other threads may do the same.
    pub fn raise(self, at: Index<'s>, value: Val<'s>) {
        self.atomically("atomicMax", at, value);
    }

    /// Adds to a word, while other threads may do the same.
    pub fn increase(self, at: Index<'s>, value: Val<'s>) {
        self.atomically("atomicAdd", at, value);
    }

    /// The same, and gives what the word held just before.
    pub fn fetch_and_increase(self, stem: &'static str, at: Index<'s>, value: Val<'s>) -> Val<'s> {
        self.shader.memories.borrow_mut()[self.at].is_atomic = true;
        let old = self.shader.intrinsic("atomicAdd", value.ty(), &[self.pointer(at), value]);
        self.shader.define(stem, old)
    }

    /// Flips some bits of a word, while other threads may do the same.
    pub fn toggle(self, at: Index<'s>, bits: Val<'s>) {
        self.atomically("atomicXor", at, bits);
    }

    /// Writes a word that other threads may write too. One of their values stays.
    pub fn store_racing(self, at: Index<'s>, value: Val<'s>) {
        self.atomically("atomicStore", at, value);
    }

    fn atomically(self, function: &'static str, at: Index<'s>, value: Val<'s>) {
        self.shader.memories.borrow_mut()[self.at].is_atomic = true;
        self.shader.effect(function, &[self.pointer(at), value]);
    }

    /// Waits for the workgroup, and reads a scalar on which control flow with barriers may depend.
    pub fn read_uniformly(self, stem: &'static str, at: Index<'s>) -> Val<'s> {
        let read = self.shader.intrinsic(
            "workgroupUniformLoad",
            Ty::Scalar(self.kind),
            &[self.pointer(at)],
        );
        self.shader.define(stem, read)
    }

    /// The cooperative matrix whose lines start `stride` elements apart from `at`.
    pub fn read_matrix(
        self,
        stem: &'static str,
        ty: Ty,
        at: Index<'s>,
        stride: usize,
        by_rows: bool,
    ) -> Val<'s> {
        let load = Operator::Generic(if by_rows { "coopLoadT" } else { "coopLoad" });
        self.shader.define(
            stem,
            self.shader.apply(load, ty, &[self.pointer(at), self.shader.word(stride as u32)]),
        )
    }

    /// Writes a cooperative matrix by rows, which start `stride` elements apart from `at`.
    pub fn store_matrix(self, at: Index<'s>, stride: usize, matrix: Val<'s>) {
        self.shader
            .effect("coopStoreT", &[matrix, self.pointer(at), self.shader.word(stride as u32)]);
    }

    fn pointer(self, at: Index<'s>) -> Val<'s> {
        self.shader.intern(Expr::Pointer(self.at, at.0.id), Ty::Scalar(self.kind))
    }
}
