//! Names for expressions: the generator's hint, or else a word for what the expression computes.

use crate::shader::{Expr, Id, Kind, Operator, Shader};

/// The name of an expression, before the number that makes it unique.
///
/// It may quote a literal only if the shader `is_fixed`, and so serves no shape with another.
pub fn stem(shader: &Shader, id: Id, is_fixed: bool) -> String {
    if let Some(name) = given_name(shader, id) {
        return name;
    }
    match shader.expr(id) {
        Expr::Affine(_) => "at".into(),
        Expr::Length(length) => length.name().into(),
        Expr::Literal(_) | Expr::Named(..) => "constant".into(),
        Expr::Load(..) | Expr::Pointer(..) => "loaded".into(),
        Expr::Apply(operator, args) => derived_position(shader, id, operator, &args)
            .filter(|_| is_fixed)
            .unwrap_or_else(|| result_of(shader, id, operator, &args)),
    }
}

/// The name that the generator gave an expression, without its number.
fn given_name(shader: &Shader, id: Id) -> Option<String> {
    match shader.expr(id) {
        Expr::Named(name, _) => Some(without_number(&name).replace('.', "_")),
        _ => shader.facts(id).hint.map(String::from),
    }
}

fn without_number(name: &str) -> &str {
    match name.rsplit_once('_') {
        Some((stem, number)) if number.parse::<usize>().is_ok() => stem,
        _ => name,
    }
}

/// A name such as `thread_div32` or `row_clamped`, for a position that comes from a named one.
fn derived_position(shader: &Shader, id: Id, operator: Operator, args: &[Id]) -> Option<String> {
    let is_position = shader.facts(id).max < i64::MAX;
    let (true, &[operand, constant]) = (is_position, args) else { return None };
    let constant = shader.val(constant).bits()?;
    let name = given_name(shader, operand);
    match (operator, name) {
        (Operator::Infix("/"), Some(name)) => Some(format!("{name}_div{constant}")),
        (Operator::Infix("%"), Some(name)) => Some(format!("{name}_mod{constant}")),
        (Operator::Builtin("min"), Some(name)) => Some(format!("{name}_clamped")),
        (Operator::Builtin("min"), None) => Some("clamped".into()),
        _ => None,
    }
}

fn result_of(shader: &Shader, id: Id, operator: Operator, args: &[Id]) -> String {
    let ty = shader.ty(id);
    let is_bool = ty.kind() == Kind::Bool;
    let word = match operator {
        Operator::Infix("+") | Operator::Builtin("fma") => "sum",
        Operator::Intrinsic("coopMultiplyAdd") => "sum",
        Operator::Infix("-") => "difference",
        Operator::Infix("*") => "product",
        Operator::Infix("/") => "quotient",
        Operator::Infix("%") => "remainder",
        Operator::Infix("<<" | ">>") => "shifted",
        Operator::Infix("&") if is_bool => "both",
        Operator::Infix("|") if is_bool => "either",
        Operator::Infix(_) | Operator::Prefix(_) if is_bool => "condition",
        Operator::Infix("&") => "masked",
        Operator::Infix(_) => "bits",
        Operator::Prefix(_) => "negated",
        Operator::Builtin("select") => "selected",
        Operator::Generic("bitcast") if ty.kind() == Kind::F32 => "float",
        Operator::Generic("bitcast") => "bits",
        Operator::Builtin(name)
        | Operator::Intrinsic(name)
        | Operator::Generic(name)
        | Operator::Library(name) => name,
        Operator::Function(function) => {
            return format!("{}_result", without_number(&shader.functions.borrow()[function].name));
        }
        Operator::Lane(_) => "lane",
        Operator::Construct => match args {
            [only] if shader.ty(*only).width() == ty.width() => "converted",
            [_] => "splat",
            [_, _] => "long",
            _ => "quad",
        },
    };
    word.into()
}
