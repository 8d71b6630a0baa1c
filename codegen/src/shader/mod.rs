//! The kernel IR: typed expressions in an arena, and structured statements that use them.
//!
//! Expressions are pure and interned, so a value that is asked for twice is computed once. They
//! have no place of their own: the printer puts each before the first statement that needs it.
//! Whatever can change, such as a variable or workgroup memory, is read by a statement.

mod builder;
mod cancellation;
mod effort;
mod index;
mod length;
mod library;
mod memory;
mod pack;
mod print;
mod sample;
mod strided;
mod types;
mod value;

pub use builder::{Function, Shader, Var};
pub use effort::Effort;
pub use index::{Index, Place};
pub use length::{Length, size_class};
pub use memory::Memory;
pub use pack::{Lanes, pack, quad_of, splat, try_pack, vector, vectorised};
pub use print::{SelfTest, Source, literal, wrapped};
pub use sample::WARP;
pub use strided::Strided;
pub use types::{BOOL, F32, I32, Kind, LONG, QUAD_BYTES, Role, Ty, U32, VEC4};
pub use value::Val;

use smallvec::SmallVec;

/// An expression's position in the arena.
type Id = usize;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Expr {
    /// A scalar's bits.
    Literal(u32),
    /// A length that varies.
    Length(Length),
    /// A built-in, a parameter, a variable or a `let`. The number keeps reads at different times
    /// apart.
    Named(String, usize),
    /// A sum of multiples of other indices.
    Affine(index::Affine),
    Apply(Operator, SmallVec<[Id; 3]>),
    /// An element of a memory, as wide as the expression's type and counted in that width.
    Load(usize, Id),
    /// The address of an element of a memory.
    Pointer(usize, Id),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Operator {
    Infix(&'static str),
    Prefix(&'static str),
    /// A WGSL function that works on each lane of a vector.
    Builtin(&'static str),
    /// Any other WGSL function.
    Intrinsic(&'static str),
    /// A WGSL function that takes its result's type as a template argument.
    Generic(&'static str),
    /// A function of scalars in the [`library`].
    Library(&'static str),
    /// One of the shader's own functions.
    Function(usize),
    /// The result's type, as a constructor or conversion.
    Construct,
    Lane(usize),
}

/// What is known of an expression.
#[derive(Clone, Copy, Debug)]
struct Facts {
    /// The greatest value, if it is an index.
    max: i64,
    /// The stem of its name, should it need one.
    hint: Option<&'static str>,
    /// See [`Val::likely`].
    is_likely: bool,
}

#[derive(Debug)]
enum Statement {
    Comment(String),
    Let(String, Id),
    /// Computes an expression here, not where it is first used.
    Keep(Id),
    Var(String, Id),
    Assign(String, Id),
    Store {
        memory: usize,
        index: Id,
        value: Id,
    },
    Effect(Id),
    If(Id, Vec<Statement>),
    Loop {
        counter: String,
        count: Id,
        body: Vec<Statement>,
    },
    Break,
    Return(Option<Id>),
}
