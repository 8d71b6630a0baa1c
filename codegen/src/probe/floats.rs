//! The probe of f32 arithmetic: a table of formulas, each computed by the device and by the host.
//!
//! No operand or result is subnormal, as devices may flush those.

use super::{Assumption, INPUT, OUTPUT, Probe, kernel, scrambled};
use crate::Target;
use crate::evaluate::binary;
use crate::shader::{BOOL, Kind, Val};
use Assumption::{ExpOfNan, FusedFma, Guards, NonFinite, Rounding};
use gradloom_ir::{Binary, DType};

/// Each computes every formula once, on operands of its own. A contraction or a wrong rounding
/// shows in about a quarter of random operands, so none gets past this many.
const THREADS: usize = 128;
const INFINITY: f32 = f32::INFINITY;
const NAN: f32 = f32::NAN;
/// The distance from one to the next float.
const ULP: f32 = f32::EPSILON;
/// Its square, and twice it, overflow.
const HUGE: f32 = 3e38;
/// A sum with this is rounded to a whole number.
const ROUNDER: f32 = 12_582_912.0;

/// Sums and products that lie halfway between two floats, and round down and up in turn.
const TIES: &[[f32; 3]] = &[
    [1.0, ULP / 2.0, 0.0],
    [1.0 + ULP, ULP / 2.0, 0.0],
    [-1.0, ULP / 2.0, 0.0],
    [-1.0 - ULP, ULP / 2.0, 0.0],
    [1.0 + 3.0 * ULP, 1.5, 0.0],
    [1.0 + ULP, 1.5, 0.0],
];
/// Operands that are not finite, or that overflow.
const EXTREMES: &[[f32; 3]] = &[
    [INFINITY, -INFINITY, 1.0],
    [INFINITY, INFINITY, -INFINITY],
    [-INFINITY, 0.0, 1.0],
    [1.0, INFINITY, -1.0],
    [NAN, 1.0, 1.0],
    [1.0, NAN, 1.0],
    [HUGE, HUGE, 1.0],
    [1.0, 2.0, NAN],
];
/// Differences whose exponentials are zero, as that of a hidden score is, or infinite.
const SCORES: &[[f32; 3]] =
    &[[-INFINITY, 1.0, 0.0], [f32::MIN, 1.0, 0.0], [200.0, 1.0, 0.0], [INFINITY, 1.0, 0.0]];
const QUOTIENTS: &[[f32; 3]] = &[
    [1.0, 0.0, 0.0],
    [0.0, 0.0, 0.0],
    [1.0, INFINITY, 0.0],
    [INFINITY, 2.0, 0.0],
    [NAN, 2.0, 0.0],
];
const NANS: &[[f32; 3]] = &[[NAN, 1.0, 0.0], [-NAN, 1.0, 0.0], [INFINITY, -INFINITY, 0.0]];
/// Zeros of either sign, and products that would be subnormal if they were rounded.
const FAINT: &[[f32; 3]] = &[
    [-0.0, 1.0, -0.0],
    [-0.0, 1.0, 0.0],
    [0.0, 1.0, -0.0],
    [-1.0, 1.0, 1.0],
    [1e-20, 1e-20, 1e-37],
    [1e-20, -1e-20, 1e-37],
];

/// A quad of the input for each thread. Formulas share these, so that the shader has few loads.
#[derive(Clone, Copy)]
enum Operands {
    /// [`TIES`], and then random numbers.
    Ordinary,
    Extremes,
    Scores,
    Quotients,
    Nans,
    Faint,
}

struct Formula {
    assumption: Assumption,
    text: &'static str,
    operands: Operands,
    on_device: for<'s> fn(Val<'s>, Val<'s>, Val<'s>) -> Val<'s>,
    on_host: fn(f32, f32, f32) -> f32,
}

macro_rules! formulas {
    (|$a:ident, $b:ident, $c:ident|
        $($assumption:ident $text:literal $operands:ident => $on_device:expr, $on_host:expr;)*) => {
        &[$(Formula {
            assumption: $assumption,
            text: $text,
            operands: Operands::$operands,
            on_device: |$a, $b, $c| $on_device,
            on_host: |$a, $b, $c| $on_host,
        }),*]
    };
}

#[allow(unused_variables, reason = "most formulas have fewer than three operands")]
#[allow(clippy::eq_op, reason = "`a - a` is NaN for some")]
const FORMULAS: &[Formula] = formulas! { |a, b, c|
    Rounding "a + b" Ordinary => settled(a + b), a + b;
    Rounding "a - b" Ordinary => settled(a - b), a - b;
    Rounding "a * b" Ordinary => settled(a * b), a * b;

    Guards "a * b + c"     Ordinary => settled(a * b) + c, a * b + c;
    Guards "a + b - b"     Ordinary => settled(a + b) - b, a + b - b;
    Guards "a + b + c - a" Ordinary => settled(settled(a + b) + c) - a, a + b + c - a;
    Guards "a * b + a * c" Ordinary => settled(a * b) + settled(a * c), a * b + a * c;
    Guards "a * 3 * 5"     Ordinary => settled(a * a.like(3)) * a.like(5), a * 3.0 * 5.0;
    Guards "a + 12582912 - 12582912" Ordinary
        => settled(a + a.shader.float(ROUNDER)) - a.shader.float(ROUNDER), a + ROUNDER - ROUNDER;

    NonFinite "a + b"         Extremes  => a + b, a + b;
    NonFinite "a * b"         Extremes  => a * b, a * b;
    NonFinite "fma(a, b, c)"  Extremes  => a.fma(b, c), a.mul_add(b, c);
    NonFinite "a * 0"         Extremes  => op(Binary::Mul, a, a.like(0)), a * 0.0;
    NonFinite "a - a"         Extremes  => op(Binary::Sub, a, a), a - a;
    NonFinite "max(a * b, c)" Extremes  => op(Binary::Max, a * b, c), maximum(a * b, c);
    NonFinite "a + b < c"     Extremes  => test("less", &[a + b, c]), (a + b < c).into();
    NonFinite "is_nan(a + b)" Extremes  => test("is_nan", &[a + b]), (a + b).is_nan().into();
    NonFinite "is_finite(a * b)" Extremes
        => test("is_finite", &[a * b]), (a * b).is_finite().into();
    NonFinite "a / b"         Quotients => op(Binary::Div, a, b), a / b;
    NonFinite "exp(a - b)"    Scores    => (a - b).library("exponential", &[]), (a - b).exp();

    FusedFma "fma(a, b, c)"        Ordinary => a.fma(b, c), a.mul_add(b, c);
    FusedFma "fma(a, b, -(a * b))" Ordinary => a.fma(b, -(a * b).opaque()), a.mul_add(b, -(a * b));
    FusedFma "fma(a, b, fma(a, c, b))" Ordinary
        => a.fma(b, a.fma(c, b)), a.mul_add(b, a.mul_add(c, b));
    FusedFma "fma(a, b, c)" Faint => a.fma(b, c), a.mul_add(b, c);
    FusedFma "a + c"        Faint => a + c, a + c;

    ExpOfNan "exp(a + b)" Nans => (a + b).builtin("exp", &[]), NAN;
};

fn settled(x: Val<'_>) -> Val<'_> {
    x.library("settled", &[])
}

/// An op as kernels compute it.
fn op<'s>(op: Binary, a: Val<'s>, b: Val<'s>) -> Val<'s> {
    binary(op, DType::F32, a, b)
}

/// One where a predicate of the library holds, and otherwise zero.
fn test<'s>(predicate: &'static str, args: &[Val<'s>]) -> Val<'s> {
    let shader = args[0].shader;
    shader.library(predicate, BOOL, args).select(shader.float(1.0), shader.float(0.0))
}

fn maximum(a: f32, b: f32) -> f32 {
    if a.is_nan() || b.is_nan() { NAN } else { a.max(b) }
}

impl Operands {
    /// In the order of their numbers.
    const ALL: [Operands; 6] =
        [Self::Ordinary, Self::Extremes, Self::Scores, Self::Quotients, Self::Nans, Self::Faint];

    fn of_thread(self, thread: usize) -> [f32; 3] {
        // Either sign and any significand, from 1 up to 256.
        let random = |at| f32::from_bits(0x3f80_0000 + (scrambled(3 * thread + at) & 0x83ff_ffff));
        let listed = match self {
            Operands::Ordinary if thread >= TIES.len() => return [0, 1, 2].map(random),
            Operands::Ordinary => TIES,
            Operands::Extremes => EXTREMES,
            Operands::Scores => SCORES,
            Operands::Quotients => QUOTIENTS,
            Operands::Nans => NANS,
            Operands::Faint => FAINT,
        };
        listed[thread % listed.len()]
    }
}

impl Probe {
    /// The probe of f32 arithmetic.
    pub fn of_floats(target: &Target) -> Probe {
        let target = &Target { exp_drops_nan: false, ..target.clone() };
        let kernel = kernel("f32 arithmetic", THREADS, target, |shader, thread| {
            let [input, output] = [INPUT, OUTPUT].map(|slot| shader.storage(slot, Kind::F32));
            let result = |formula: &Formula| {
                let quad = thread + formula.operands as usize * THREADS;
                let [a, b, c] = [0, 1, 2].map(|lane| input.load(quad * 4 + lane));
                (formula.on_device)(a, b, c)
            };
            for (number, formula) in FORMULAS.iter().enumerate() {
                shader.comment(formula.text);
                output.store(thread + number * THREADS, result(formula));
            }
        });
        let quads = |operands: Operands| {
            let padded = |[a, b, c]: [f32; 3]| [a, b, c, 0.0];
            (0..THREADS).flat_map(move |thread| padded(operands.of_thread(thread)))
        };
        let input = Operands::ALL.into_iter().flat_map(quads).map(f32::to_bits).collect();
        Probe {
            kernel,
            input,
            output_words: FORMULAS.len() * THREADS,
            assumptions: &[Rounding, Guards, NonFinite, FusedFma, ExpOfNan],
            judge: Box::new(judge),
        }
    }
}

/// The formula and the operands behind each word of the output.
fn cases() -> impl Iterator<Item = (&'static Formula, [f32; 3])> {
    FORMULAS.iter().flat_map(|formula| {
        (0..THREADS).map(move |thread| (formula, formula.operands.of_thread(thread)))
    })
}

fn judge(assumption: Assumption, output: &[u32]) -> Result<(), String> {
    let own = cases().zip(output).filter(|((formula, _), _)| formula.assumption == assumption);
    for ((Formula { text, on_host, .. }, [a, b, c]), &word) in own {
        let (got, wanted) = (f32::from_bits(word), on_host(a, b, c));
        // Only exact tiles leave a zero's sign to the device, and nothing relies on a NaN's bits.
        let is_same = match assumption {
            FusedFma => word == wanted.to_bits(),
            _ => got == wanted || (got.is_nan() && wanted.is_nan()),
        };
        if !is_same {
            return Err(format!("{text} gave {got:?}, not {wanted:?}, on {:?}", (a, b, c)));
        }
    }
    Ok(())
}
