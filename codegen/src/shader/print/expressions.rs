//! Expressions as text.

use super::names::stem;
use super::{LANES, Printer, list};
use crate::Slot;
use crate::shader::index::Affine;
use crate::shader::{Expr, Id, Kind, Operator, Ty, library};
use crate::sharing::Hole;

/// An expression longer than this gets a name, which also bounds the parser's depth.
const LONGEST: usize = 64;
/// A word this large is a pattern of bits, and not a count.
const SMALLEST_PATTERN: u32 = 1 << 28;

impl Printer<'_> {
    /// An expression, by name if it is shared or long.
    pub(super) fn value(&mut self, id: Id) -> String {
        if let Some(name) = self.scope.get(&id) {
            return name.clone();
        }
        let text = self.spelled(id);
        let is_trivial = match self.shader.expr(id) {
            Expr::Literal(_) | Expr::Named(..) | Expr::Pointer(..) => true,
            Expr::Apply(Operator::Lane(_), _) => !text.contains(['[', '(']),
            Expr::Apply(Operator::Construct, args) => args.iter().all(|&arg| self.is_literal(arg)),
            _ => false,
        };
        let deserves_name = self.uses.counts[&id] > 1 || text.len() > LONGEST;
        if deserves_name && !is_trivial { self.define(id, &text) } else { text }
    }

    /// An expression, by name unless it is a single word.
    pub(super) fn name(&mut self, id: Id) -> String {
        let text = self.value(id);
        if text.contains([' ', '(', '[']) { self.define(id, &text) } else { text }
    }

    fn define(&mut self, id: Id, text: &str) -> String {
        let name = self.shader.fresh(&stem(self.shader, id, self.forecast.is_none()));
        self.line(&format!("let {name} = {text};"));
        self.scope.insert(id, name.clone());
        name
    }

    fn is_literal(&self, id: Id) -> bool {
        self.shader.val(id).bits().is_some()
    }

    /// An expression that can stand beside an operator.
    pub(super) fn operand(&mut self, id: Id) -> String {
        let text = self.value(id);
        let is_compound = matches!(
            self.shader.expr(id),
            Expr::Affine(_) | Expr::Apply(Operator::Infix(_) | Operator::Prefix(_), _)
        );
        if (is_compound && !self.scope.contains_key(&id)) || text.starts_with('-') {
            format!("({text})")
        } else {
            text
        }
    }

    /// An operand of a bitwise operator. Literal words are masks, and so hexadecimal.
    fn mask(&mut self, id: Id) -> String {
        let ty = self.shader.ty(id);
        let hexadecimal = |id| self.shader.val(id).bits().map(|bits| format!("{bits:#x}u"));
        let is_word = |id| self.shader.ty(id).kind() == Kind::U32;
        let literal = match self.shader.expr(id) {
            Expr::Literal(_) if is_word(id) => hexadecimal(id),
            Expr::Apply(Operator::Construct, args)
                if is_word(id) && args.iter().all(|&arg| is_word(arg)) =>
            {
                let lanes: Option<Vec<_>> = args.into_iter().map(hexadecimal).collect();
                lanes.map(|lanes| format!("{ty}({})", list(lanes)))
            }
            _ => None,
        };
        literal.unwrap_or_else(|| self.operand(id))
    }

    /// The arguments of a call. `f(a < b, c > d)` would parse as a template, unless bracketed.
    fn arguments(&mut self, args: &[Id]) -> String {
        list(args.iter().enumerate().map(|(position, &arg)| {
            let is_less = matches!(self.shader.expr(arg), Expr::Apply(Operator::Infix("<"), _));
            if is_less && position + 1 < args.len() { self.operand(arg) } else { self.value(arg) }
        }))
    }

    /// An expression's outermost operation, spelled out.
    pub(super) fn spelled(&mut self, id: Id) -> String {
        let ty = self.shader.ty(id);
        match self.shader.expr(id) {
            Expr::Literal(bits) => self.number(ty.kind(), bits, false),
            Expr::Length(length) => self.number(Kind::U32, length.get() as u32, true),
            Expr::Named(name, _) => name,
            Expr::Affine(sum) => self.affine(&sum, self.uses.addresses.get(&id).copied()),
            Expr::Apply(operator, args) => self.applied(operator, ty, &args),
            Expr::Pointer(memory, at) => {
                format!("&{}[{}]", self.shader.memories.borrow()[memory].name, self.value(at))
            }
            Expr::Load(memory, at) => self.load(memory, ty, at),
        }
    }

    /// A literal, or in a shader that is shared a hole, which knows if the number likely `varies`.
    fn number(&self, kind: Kind, bits: u32, varies: bool) -> String {
        match self.forecast.is_some() && Hole::takes(kind) {
            true => Hole { kind, bits, varies }.to_string(),
            false => literal(kind, bits),
        }
    }

    /// The magnitude of a factor or a constant in a sum, which may be an address in a `buffer`.
    fn coefficient(&self, number: i64, buffer: Option<Slot>) -> String {
        let bits = number.unsigned_abs() as u32;
        let Some(forecast) = self.forecast else { return format!("{bits}u") };
        self.number(Kind::U32, bits, buffer.is_some_and(|slot| forecast.stride_varies(slot, bits)))
    }

    /// The right operand of `/` or `%`.
    fn divisor(&mut self, id: Id) -> String {
        let is_word = self.shader.ty(id).kind() == Kind::U32;
        match (self.forecast, self.shader.val(id).bits().filter(|_| is_word)) {
            (Some(forecast), Some(bits)) => {
                self.number(Kind::U32, bits, forecast.divisor_varies(bits))
            }
            _ => self.operand(id),
        }
    }

    fn load(&mut self, memory: usize, ty: Ty, at: Id) -> String {
        let memory = &self.shader.memories.borrow()[memory];
        let name = &memory.name;
        if memory.is_atomic {
            return format!("atomicLoad(&{name}[{}])", self.value(at));
        }
        if ty.width() == memory.width() {
            return format!("{name}[{}]", self.value(at));
        }
        // A scalar from an array of vectors, or a vector from an array of scalars.
        let at = self.name(at);
        if ty.width() == 1 {
            format!("{name}[{at} / 4u][{at} % 4u]")
        } else {
            let lanes = (0..4).map(|lane| format!("{name}[{at} * 4u + {lane}u]"));
            format!("{ty}({})", list(lanes))
        }
    }

    /// The largest factor first, as in a row-major position, and what is subtracted last.
    fn affine(&mut self, sum: &Affine, buffer: Option<Slot>) -> String {
        let mut terms = sum.terms.clone();
        // Among shapes, the factors may come in different orders.
        if self.forecast.is_none() {
            terms.sort_by_key(|term| -term.factor);
        }
        let mut added = Vec::new();
        let mut subtracted = Vec::new();
        for term in terms {
            let mut text = self.operand(term.atom);
            if term.factor.abs() != 1 {
                text += &format!(" * {}", self.coefficient(term.factor, buffer));
            }
            if term.factor > 0 { added.push(text) } else { subtracted.push(text) }
        }
        let constant = self.coefficient(sum.constant, buffer);
        match sum.constant {
            1.. => added.push(constant),
            ..0 => subtracted.push(constant),
            0 => {}
        }
        let start = if added.is_empty() { "0u".into() } else { added.join(" + ") };
        subtracted.iter().fold(start, |text, term| text + " - " + term)
    }

    fn infix(&mut self, symbol: &str, left: Id, right: Id) -> String {
        match symbol {
            "<" if self.is_literal(left) => {
                format!("{} > {}", self.operand(right), self.operand(left))
            }
            "&" | "|" | "^" => format!("{} {symbol} {}", self.mask(left), self.mask(right)),
            "/" | "%" => format!("{} {symbol} {}", self.operand(left), self.divisor(right)),
            "<<" => format!("{} << {}", self.mask(left), self.operand(right)),
            _ => format!("{} {symbol} {}", self.operand(left), self.operand(right)),
        }
    }

    fn applied(&mut self, operator: Operator, ty: Ty, args: &[Id]) -> String {
        let function = match operator {
            Operator::Infix(symbol) => return self.infix(symbol, args[0], args[1]),
            Operator::Prefix(symbol) => return format!("{symbol}{}", self.operand(args[0])),
            Operator::Lane(lane) => return format!("{}.{}", self.operand(args[0]), LANES[lane]),
            Operator::Builtin("exp") if self.target.exp_drops_nan => {
                self.library("exponential", ty, args)
            }
            Operator::Builtin(name) | Operator::Intrinsic(name) => name.into(),
            Operator::Generic(name) => format!("{name}<{ty}>"),
            Operator::Library(name) => self.library(name, ty, args),
            Operator::Function(function) => self.shader.functions.borrow()[function].name.clone(),
            Operator::Construct => ty.to_string(),
        };
        format!("{function}({})", self.arguments(args))
    }

    /// The name of a library function, or of its vector form.
    fn library(&mut self, name: &'static str, ty: Ty, args: &[Id]) -> String {
        if let Some(own) = library::vector_form(name).filter(|_| ty.width() == 4) {
            self.called.insert(own);
            return own.into();
        }
        self.called.insert(name);
        if ty.width() < 4 {
            return name.into();
        }
        let named = || ["a", "b", "c", "d"].into_iter().zip(args);
        let parameters = list(named().map(|(arg, &id)| format!("{arg}: {}", self.shader.ty(id))));
        let call =
            |lane| format!("{name}({})", list(named().map(|(arg, _)| format!("{arg}.{lane}"))));
        let lanes = list(LANES.map(call));
        let wrapper =
            format!("fn {name}_vec4({parameters}) -> {ty} {{\n    return vec4({lanes});\n}}");
        self.wrappers.insert(name, wrapper);
        format!("{name}_vec4")
    }
}

/// A scalar with these bits.
pub fn literal(kind: Kind, bits: u32) -> String {
    let float = f32::from_bits(bits);
    match kind {
        // The shortest decimal for the largest float lies above it, and browsers refuse that.
        Kind::F32 if float == f32::MAX => "3.4028234e38f".into(),
        Kind::F32 if float == f32::MIN => "-3.4028234e38f".into(),
        Kind::F32 => format!("{float:?}f"),
        Kind::F16 => format!("{float:?}h"),
        Kind::I32 if bits as i32 == i32::MIN => format!("i32({})", i32::MIN),
        Kind::I32 => format!("{}i", bits as i32),
        Kind::U32 if bits >= SMALLEST_PATTERN => format!("{bits:#x}u"),
        Kind::U32 => format!("{bits}u"),
        Kind::Bool => (bits != 0).to_string(),
    }
}
