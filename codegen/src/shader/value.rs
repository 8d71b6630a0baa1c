//! Handles to expressions, with their operators.

use super::{BOOL, Expr, F32, Id, Kind, Operator, Shader, Ty, U32};
use smallvec::SmallVec;
use std::ops;

/// A value in a shader.
#[derive(Clone, Copy)]
pub struct Val<'s> {
    pub shader: &'s Shader,
    pub(super) id: Id,
}

impl PartialEq for Val<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Shader {
    /// A scalar with these bits. An f16 goes by its bits as an f32.
    pub fn literal(&self, kind: Kind, bits: u32) -> Val<'_> {
        let literal = self.intern(Expr::Literal(bits), Ty::Scalar(kind));
        if kind == Kind::F32 && !f32::from_bits(bits).is_finite() {
            literal.opaque()
        } else {
            literal
        }
    }

    pub fn float(&self, value: f32) -> Val<'_> {
        self.literal(Kind::F32, value.to_bits())
    }

    pub fn word(&self, value: u32) -> Val<'_> {
        self.literal(Kind::U32, value)
    }

    pub fn truth(&self, value: bool) -> Val<'_> {
        self.literal(Kind::Bool, value.into())
    }

    /// A value of `ty` from its parts, or its zero from none.
    pub fn construct<'s>(&'s self, ty: Ty, parts: &[Val<'s>]) -> Val<'s> {
        self.apply(Operator::Construct, ty, parts)
    }

    /// A WGSL function that does not work lane by lane.
    pub fn intrinsic<'s>(&'s self, name: &'static str, ty: Ty, args: &[Val<'s>]) -> Val<'s> {
        self.apply(Operator::Intrinsic(name), ty, args)
    }

    /// A function in the library.
    pub fn library<'s>(&'s self, name: &'static str, ty: Ty, args: &[Val<'s>]) -> Val<'s> {
        self.add_trips(super::library::trips(name, ty.width()));
        self.apply(Operator::Library(name), ty, args)
    }

    pub(super) fn apply<'s>(&'s self, operator: Operator, ty: Ty, args: &[Val<'s>]) -> Val<'s> {
        let mut ids: SmallVec<[Id; 3]> = args.iter().map(|arg| arg.id).collect();
        // WGSL evaluates constant expressions as it compiles, and refuses those that overflow.
        let is_evaluated = match operator {
            Operator::Library(_) | Operator::Function(_) | Operator::Lane(_) => false,
            Operator::Construct => ty.width() == 1,
            _ => true,
        };
        if is_evaluated && !args.is_empty() && args.iter().all(|arg| arg.bits().is_some()) {
            ids[0] = args[0].opaque().id;
        }
        self.intern(Expr::Apply(operator, ids), ty)
    }
}

impl<'s> Val<'s> {
    pub fn ty(self) -> Ty {
        self.shader.ty(self.id)
    }

    /// The bits, if it is a literal.
    pub fn bits(self) -> Option<u32> {
        self.shader.inspect(self.id, |expr| match *expr {
            Expr::Literal(bits) => Some(bits),
            _ => None,
        })
    }

    /// The same scalar, in a form that compilers cannot fold.
    pub fn opaque(self) -> Val<'s> {
        let hidden = |word: Val<'s>| self.shader.library("opaque", U32, &[word]);
        match (self.ty().kind(), self.bits()) {
            (Kind::Bool, _) => {
                hidden(self.select(self.shader.word(1).opaque(), self.shader.word(0))).is(1)
            }
            (kind, Some(bits)) => hidden(self.shader.word(bits)).bitcast(kind),
            (kind, None) => hidden(self.bitcast(Kind::U32)).bitcast(kind),
        }
    }

    /// Suggests a name, unless it has one.
    pub fn hint(self, name: &'static str) -> Val<'s> {
        self.shader.update_facts(self.id, |facts| facts.hint = facts.hint.or(Some(name)));
        self
    }

    /// Tells the cost model that this condition on data usually holds, or that this count is
    /// usually at its greatest.
    pub fn likely(self) -> Val<'s> {
        self.shader.update_facts(self.id, |facts| facts.is_likely = true);
        self
    }

    /// A literal of this value's kind.
    pub fn like(self, value: i32) -> Val<'s> {
        match self.ty().kind() {
            kind @ (Kind::F32 | Kind::F16) => self.shader.literal(kind, (value as f32).to_bits()),
            kind => self.shader.literal(kind, value as u32),
        }
    }

    pub fn infix(self, operator: &'static str, other: Val<'s>) -> Val<'s> {
        let ty = if other.ty().width() > self.ty().width() { other.ty() } else { self.ty() };
        self.shader.apply(Operator::Infix(operator), ty, &[self, other])
    }

    pub fn compare(self, operator: &'static str, other: Val<'s>) -> Val<'s> {
        self.shader.apply(
            Operator::Infix(operator),
            Kind::Bool.wide(self.ty().width()),
            &[self, other],
        )
    }

    /// Whether a scalar equals a small number.
    pub fn is(self, value: i32) -> Val<'s> {
        self.compare("==", self.like(value))
    }

    /// A WGSL function that works lane by lane and keeps this value's type.
    pub fn builtin(self, name: &'static str, rest: &[Val<'s>]) -> Val<'s> {
        self.shader.apply(Operator::Builtin(name), self.ty(), &[&[self], rest].concat())
    }

    /// A library function that keeps this value's type.
    pub fn library(self, name: &'static str, rest: &[Val<'s>]) -> Val<'s> {
        self.shader.library(name, self.ty(), &[&[self], rest].concat())
    }

    pub fn abs(self) -> Val<'s> {
        self.builtin("abs", &[])
    }

    /// WGSL's maximum, which drops NaN.
    pub fn max(self, other: Val<'s>) -> Val<'s> {
        self.builtin("max", &[other])
    }

    /// `self * factor + addend`.
    pub fn fma(self, factor: Val<'s>, addend: Val<'s>) -> Val<'s> {
        self.builtin("fma", &[factor, addend])
    }

    /// `yes` where this condition holds, and otherwise `no`. Both are computed.
    pub fn select(self, yes: Val<'s>, no: Val<'s>) -> Val<'s> {
        match self.bits() {
            Some(0) => no,
            Some(_) => yes,
            None if yes == no => yes,
            None => no.builtin("select", &[yes, self]),
        }
    }

    pub fn bitcast(self, kind: Kind) -> Val<'s> {
        match self.shader.expr(self.id) {
            _ if kind == self.ty().kind() => self,
            Expr::Apply(Operator::Generic("bitcast"), args) => {
                self.shader.val(args[0]).bitcast(kind)
            }
            _ => self.shader.apply(
                Operator::Generic("bitcast"),
                kind.wide(self.ty().width()),
                &[self],
            ),
        }
    }

    /// WGSL's conversion.
    pub fn convert(self, kind: Kind) -> Val<'s> {
        let ty = kind.wide(self.ty().width());
        match self.shader.expr(self.id) {
            _ if ty == self.ty() => self,
            Expr::Literal(0) => self.shader.literal(kind, 0),
            // Widening and then narrowing changes nothing.
            Expr::Apply(Operator::Construct, args) if self.ty() == F32 && kind == Kind::F16 => {
                Some(self.shader.val(args[0]))
                    .filter(|half| half.ty() == ty)
                    .unwrap_or(self.shader.construct(ty, &[self]))
            }
            _ => self.shader.construct(ty, &[self]),
        }
    }

    /// One lane of a vector.
    pub fn lane(self, lane: usize) -> Val<'s> {
        match self.shader.expr(self.id) {
            Expr::Apply(Operator::Construct, parts) if parts.len() == self.ty().width() => {
                self.shader.val(parts[lane])
            }
            _ => self.shader.apply(Operator::Lane(lane), Ty::Scalar(self.ty().kind()), &[self]),
        }
    }

    /// The lanes of a vector, or a scalar alone.
    pub fn lanes(self) -> Vec<Val<'s>> {
        match self.ty().width() {
            1 => vec![self],
            width => (0..width).map(|lane| self.lane(lane)).collect(),
        }
    }

    /// `&` or `|`, of which `neutral` is the identity among bools.
    fn logical(self, operator: &'static str, neutral: bool, other: Val<'s>) -> Val<'s> {
        match (self.bits(), other.bits()) {
            _ if self == other => self,
            (Some(bits), _) if self.ty() == BOOL => {
                [self, other][usize::from(bits == u32::from(neutral))]
            }
            (_, Some(bits)) if self.ty() == BOOL => {
                [other, self][usize::from(bits == u32::from(neutral))]
            }
            _ => self.infix(operator, other),
        }
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident |$a:ident, $b:ident| $body:expr;)*) => {$(
        impl<'s> ops::$trait for Val<'s> {
            type Output = Val<'s>;

            fn $method(self, $b: Val<'s>) -> Val<'s> {
                let $a = self;
                $body
            }
        }
    )*};
}

operators! {
    Add add |a, b| a.infix("+", b);
    Sub sub |a, b| a.infix("-", b);
    Mul mul |a, b| a.infix("*", b);
    Shl shl |a, b| if b.bits() == Some(0) { a } else { a.infix("<<", b) };
    Shr shr |a, b| if b.bits() == Some(0) { a } else { a.infix(">>", b) };
    BitAnd bitand |a, b| a.logical("&", true, b);
    BitOr bitor |a, b| a.logical("|", false, b);
}

impl<'s> ops::Neg for Val<'s> {
    type Output = Val<'s>;

    fn neg(self) -> Val<'s> {
        self.shader.apply(Operator::Prefix("-"), self.ty(), &[self])
    }
}

impl<'s> ops::Not for Val<'s> {
    type Output = Val<'s>;

    fn not(self) -> Val<'s> {
        match (self.ty().kind(), self.bits()) {
            (Kind::Bool, Some(bits)) => self.shader.truth(bits == 0),
            (Kind::Bool, None) => self.shader.apply(Operator::Prefix("!"), self.ty(), &[self]),
            _ => self.shader.apply(Operator::Prefix("~"), self.ty(), &[self]),
        }
    }
}
