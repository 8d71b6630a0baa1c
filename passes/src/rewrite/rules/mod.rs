//! The rules. See [`pattern`](super::pattern) for the notation.
//!
//! Associativity, commutativity, region growth and tile sizes stay out: each would make the e-graph
//! grow faster than the graph.

mod attention;
mod dot;
mod found;
mod rows;
mod weights;

pub(super) use attention::{causal_offset, nan_where_hidden, zeros_for_nan_weights};
pub(super) use dot::MODEST_SCALES;
pub(super) use found::Found;

use Fidelity::{BitExact, Envelope};
use gradloom_ir::{Binary, Composite, DType, Expr};

/// The error of a product whose factors are rounded to f16's precision: half a unit in the last
/// place of each, which makes 2^-10, and room for the sum.
pub const ROUNDED_ERROR: f64 = 1.1e-3;

/// How closely a rule's two sides agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fidelity {
    /// In every bit.
    BitExact,
    /// Up to a few roundings.
    Envelope,
    /// Up to rounding a product's factors to f16's precision.
    Rounded,
}

impl Fidelity {
    /// The error that a posture must admit for a rule to fire on a float of `dtype`.
    pub fn error(self, dtype: DType) -> f64 {
        match self {
            BitExact => 0.0,
            Envelope => (2.0 * dtype.epsilon()).max(1e-6),
            Fidelity::Rounded => ROUNDED_ERROR,
        }
    }
}

/// A pattern, and another way to compute what matches it.
pub struct Rule {
    /// The name in plans.
    pub name: &'static str,
    /// Which postures admit it.
    pub fidelity: Fidelity,
    pub(super) pattern: &'static str,
    /// Declines if the attributes or the constants do not fit.
    pub(super) build: for<'b> fn(&Found<'_, 'b>) -> Option<Expr<'b>>,
}

macro_rules! rules {
    ($($name:literal $fidelity:ident $pattern:literal => $build:expr;)*) => {
        &[$(Rule { name: $name, fidelity: $fidelity, pattern: $pattern, build: $build }),*]
    };
}

/// Every rule.
pub const RULES: &[Rule] = rules! {
    "transposed-lhs"    BitExact "(dot:dot (transpose:view ?a) ?b)"             => |found| dot::transposed(found, 0);
    "transposed-rhs"    BitExact "(dot:dot ?a (transpose:view ?b))"             => |found| dot::transposed(found, 1);
    "transposed-result" BitExact "(transpose:view (dot:dot ?a ?b))"             => dot::transposed_result;
    "broadcast-lhs"     BitExact "(dot:dot (broadcast:view ?a) ?b)"             => |found| dot::broadcast(found, 0);
    "broadcast-rhs"     BitExact "(dot:dot ?a (broadcast:view ?b))"             => |found| dot::broadcast(found, 1);
    "scaled-lhs"        Envelope "(dot:dot (scaled ?a #scale) ?b)"              => dot::scaled;
    "scaled-rhs"        Envelope "(dot:dot ?a (scaled ?b #scale))"              => dot::scaled;
    "scaled-twice"      Envelope "(scaled (scaled (dot:dot ?a ?b) #scale) #by)" => dot::scaled;
    "bias"              BitExact "(add (dot:dot ?a ?b) (broadcast:bias ?row))"  => dot::biased;
    "activation"        BitExact "ACTIVATED"                                    => dot::activated;

    "fold-factor"       Envelope "(mul LINEAR (broadcast ?c))"                  => |found| weights::scaled(found, Binary::Mul);
    "fold-divisor"      Envelope "(div LINEAR (broadcast ?c))"                  => |found| weights::scaled(found, Binary::Div);
    "fold-addend"       Envelope "(add LINEAR (broadcast ?c))"                  => |found| weights::shifted(found, Binary::Add);
    "fold-subtrahend"   Envelope "(sub LINEAR (broadcast ?c))"                  => |found| weights::shifted(found, Binary::Sub);

    "square"            Envelope "(pow ?x #power)"                              => square;
    "gelu"              Envelope "(or (mul (scaled ?x 0.5) ERF) (scaled (mul ?x ERF) 0.5) (mul ?x (scaled ERF 0.5)))"
                                 => |found| Some(found.value("x")?.composite(Composite::Gelu));
    "gelu-tanh"         Envelope "(or (mul (scaled ?x 0.5) TANH) (scaled (mul ?x TANH) 0.5) (mul ?x (scaled TANH 0.5)))"
                                 => |found| Some(found.value("x")?.composite(Composite::GeluTanh));

    "softmax"           Envelope "(or (div WEIGHTS (spread TOTAL)) (mul WEIGHTS (spread (div 1 (spread TOTAL)))))"
                                 => |found| rows::shifted(found, Composite::Softmax);
    "log-softmax"       Envelope "(sub SHIFTED (spread (log (spread TOTAL))))"  => |found| rows::shifted(found, Composite::LogSoftmax);
    "flattened-softmax" BitExact "(reshape (softmax:flat (reshape ?x)))"        => rows::flattened_softmax;
    "rms-norm"          Envelope "(or (div ?x (spread (sqrt POWER))) (mul ?x (spread INVERSE_ROOT)))" => rows::rms_norm;
    "layer-norm"        Envelope "(or (rms_norm:norm CENTRED) (layer_norm:norm CENTRED))" => rows::layer_norm;

    "attention"         Envelope "(dot:mix (softmax:weights BIASED) ?v)"        => attention::unmasked;
    "masked-attention"  Envelope "(dot:mix (softmax:weights MASKED) ?v)"        => attention::masked;
    "zeroed-attention"  Envelope "(dot:mix ZEROED ?v)"                          => attention::zeroed;
    "guarded-attention" Envelope "(dot:mix GUARDED ?v)"                         => attention::guarded;
};

/// The names that patterns may use for their parts.
#[rustfmt::skip]
pub(super) const SHORTHANDS: &[(&str, &str)] = &[
    ("DENSE",        "(dense:dot ?a ?b ?bias)"),
    ("ACTIVATED",    "(or (relu:f DENSE) (tanh:f DENSE) (sigmoid:f DENSE) (gelu:f DENSE) (gelu_tanh:f DENSE))"),
    ("LINEAR",       "(or (dot:dot ?a ?b) (dense:dot ?a ?b (spread ?bias)))"),

    ("ERF",          "(add (erf (scaled ?x 0.7071067811865476)) 1)"),
    ("TANH",         "(add (tanh (scaled (add ?x CUBIC) 0.7978845608028654)) 1)"),
    ("CUBIC",        "(or (scaled (or (mul (mul ?x ?x) ?x) (pow ?x 3)) 0.044715) (mul (mul (scaled ?x 0.044715) ?x) ?x))"),

    // Without the shift a softmax can overflow where the composite does not, so it stays as it is.
    ("SHIFTED",      "(sub ?x (spread (reduce_max:max ?x)))"),
    ("WEIGHTS",      "(exp SHIFTED)"),
    ("TOTAL",        "(reduce_sum:sum WEIGHTS)"),
    ("MEAN",         "(scaled (reduce_sum:sum ?x) #share)"),
    ("CENTRED",      "(sub ?x (spread MEAN))"),
    ("POWER",        "(add (scaled (reduce_sum:sum (mul ?x ?x)) #share) #epsilon)"),
    ("INVERSE_ROOT", "(or (div 1 (spread (sqrt POWER))) (pow POWER -0.5))"),

    ("SCORES",       "(or (dot:scores ?q ?k) (scaled (dot:scores ?q ?k) #scale))"),
    ("BIASED",       "(or SCORES (add SCORES ?bias) TWICE_BIASED)"),
    // A second bias may see the batch in other axes, as the mask of shifted windows does.
    ("TWICE_BIASED", "(or (add (add SCORES ?bias) ?second) (reshape (add (reshape (add SCORES ?bias)) ?second)))"),
    ("MASKED",       "(or (select (spread ?shown) BIASED -inf) (select (spread ?hidden) -inf BIASED))"),
    ("ZEROED",       "(or (select (spread ?shown) (softmax:weights (select (spread ?shown) BIASED -inf)) 0)
                          (select (spread ?hidden) 0 (softmax:weights (select (spread ?hidden) -inf BIASED))))"),
    ("GUARDED",      "(select (ne (softmax:weights BIASED) ?weights) 0 ?weights)"),
];

/// Whether a constant of `dtype` is `wanted`, but for rounding. Exporters round theirs to f32,
/// whatever the dtype.
pub(super) fn agrees(value: f64, wanted: f64, dtype: DType) -> bool {
    let is_whole = wanted.round() == wanted;
    value == wanted
        || (!is_whole
            && (value - wanted).abs() <= dtype.epsilon().max(f32::EPSILON.into()) * wanted.abs())
}

fn square<'b>(found: &Found<'_, 'b>) -> Option<Expr<'b>> {
    let x = found.value("x")?;
    (found.number("power")? == 2.0).then(|| x * x)
}
