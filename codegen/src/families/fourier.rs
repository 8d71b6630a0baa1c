//! The Fourier transform of a line whose length is a power of two, in workgroup memory.
//!
//! ```text
//! load eight terms that lie evenly apart
//! for each pass:
//!     multiply them by their twiddle factors, and transform them in registers
//!     exchange them through workgroup memory, unless it is the last
//! store them
//! ```
//!
//! It is Stockham's arrangement, which needs no reversal of bits, as in Govindaraju and others, "High
//! Performance Discrete Fourier Transforms on Graphics Processors" (2008). A pass of radix two or four
//! comes first, where it needs no twiddle factors. Every angle is then below an eighth of a turn.
//!
//! A real line is a complex one of half the length, whose results are then taken apart.

use crate::evaluate::Evaluator;
use crate::kernel::require;
use crate::shader::{Index, Kind, Memory, Place, Shader, Val};
use crate::work::{Launch, SMALLEST_WORKGROUP, Work};
use crate::{Refusal, Target};
use gradloom_ir::{Composite, Fourier, Op, Type, unit_root};
use std::f64::consts::TAU;

/// The terms that a thread holds.
const RADIX: usize = 8;
/// A gap after so many terms keeps a pass's strided stores in different banks.
const BANK_TERMS: usize = 16;

/// Whether one workgroup can transform a line of `x`. If not, the decomposition does.
pub fn suits_fourier(op: Fourier, x: &Type, target: &Target) -> bool {
    let length = x.shape[x.rank() - 1];
    let terms = complex_terms(op, length);
    length.is_power_of_two()
        && (1..=target.threads).contains(&(terms / RADIX))
        && padded(terms) * 2 * size_of::<f32>() <= target.workgroup_bytes
}

fn complex_terms(op: Fourier, length: usize) -> usize {
    match op {
        Fourier::Complex => length,
        Fourier::Real => length / 2,
    }
}

fn padded(terms: usize) -> usize {
    terms + terms / BANK_TERMS
}

pub fn lower(work: &Work<'_>) -> Result<(), Refusal> {
    let graph = &work.graph;
    let owner = graph.owner(work.anchor()?.1);
    let Op::Composite(Composite::Fourier(op)) = owner.op else {
        return Err(Refusal::Unsupported("the region has no Fourier transform".into()));
    };
    let x = &graph[owner.args[0]].ty;
    let [lines, length, _] = x.around(x.rank() - 1);
    require!(
        suits_fourier(op, x, work.job.target),
        "it needs a power of two that fits in a workgroup, and got {length}"
    );
    let terms = complex_terms(op, length);
    let team_size = terms / RADIX;
    let threads = team_size.max(SMALLEST_WORKGROUP);
    let teams = threads / team_size;
    let summary = format!("{lines} lines of {length}, {team_size} threads each");
    let launch = Launch { name: "fft", summary, groups: lines.div_ceil(teams), threads };
    work.kernel(launch, |values, group, thread| {
        let shader = values.shader;
        let line = (group * teams + thread / team_size).hint("line").clamped(lines);
        let memory = shader.shared("terms", Kind::F32.wide(2), padded(teams * terms));
        let member = (thread % team_size).hint("member");
        let team = Team { memory, start: thread / team_size * terms, member, terms };

        let load = |at| match owner.args[..] {
            [real, imaginary] => {
                [real, imaginary].map(|part| values.widened(part, line.at * length + at))
            }
            _ => [0, 1].map(|odd| values.widened(owner.args[0], line.at * length + at * 2 + odd)),
        };
        let own = Vec::from_iter(team.positions().map(load).map(|[re, im]| Complex { re, im }));
        shader.keep_loads(own.iter().flat_map(|z| [z.re, z.im]));
        let mut own = team.transform(own);

        let store = |at, inside, z| {
            let place = Place { at: line.at * op.bins(length) + at, inside: line.inside & inside };
            store_parts(work, values, place, z);
        };
        if op == Fourier::Real {
            let last = Complex { re: own[0].re - own[0].im, im: shader.float(0.0) };
            store(shader.index(terms), member.is_zero(), last);
            own = team.untangle(&own);
        }
        team.positions().zip(own).for_each(|(at, z)| store(at, shader.truth(true), z));
    })
}

/// Stores those of a result's two parts that the region wants.
fn store_parts<'s>(work: &Work<'_>, values: &Evaluator<'s>, place: Place<'s>, z: Complex<'s>) {
    for (id, node) in work.graph.iter() {
        if let Op::Result(index, _) = node.op {
            values.finish_some(&[place], &[(id, &[[z.re, z.im][index]])], |own| own == id);
        }
    }
}

/// The threads of one line.
struct Team<'s> {
    memory: Memory<'s>,
    /// The line's first term in that memory.
    start: Index<'s>,
    member: Index<'s>,
    terms: usize,
}

impl<'s> Team<'s> {
    /// The terms that a thread holds before each pass, and after the last.
    fn positions(&self) -> impl Iterator<Item = Index<'s>> {
        (0..RADIX).map(|number| self.member + number * (self.terms / RADIX))
    }

    fn transform(&self, mut own: Vec<Complex<'s>>) -> Vec<Complex<'s>> {
        let shader = self.member.shader();
        // The length of the transforms that are done.
        let mut done = 1;
        while done < self.terms {
            let radix = 1 << (((self.terms / done).ilog2() - 1) % RADIX.ilog2() + 1);
            shader.comment(format!("Join transforms of {done}, {radix} at a time."));
            let butterflies = RADIX / radix;
            let mut results = Vec::new();
            for (number, butterfly) in self.positions().take(butterflies).enumerate() {
                let mut terms =
                    Vec::from_iter(own.iter().copied().skip(number).step_by(butterflies));
                if done > 1 {
                    let factors = Complex::root(butterfly % done, done * radix).powers();
                    terms[1..].iter_mut().zip(factors).for_each(|(z, factor)| *z = *z * factor);
                }
                let first = butterfly / done * (done * radix) + butterfly % done;
                results.extend((0..radix).map(|k| first + k * done).zip(in_registers(&terms)));
            }
            own = match done * radix == self.terms {
                true => results.into_iter().map(|(_, z)| z).collect(),
                false => self.exchange(results, self.positions()),
            };
            done *= radix;
        }
        own
    }

    /// The transform of a real line, from that of its pairs of terms.
    fn untangle(&self, own: &[Complex<'s>]) -> Vec<Complex<'s>> {
        self.member
            .shader()
            .comment("Part the transforms of the even and the odd terms, and join them.");
        let mirrored = self.positions().map(|at| at.subtracted_from(self.terms) % self.terms);
        let mirrored = self.exchange(self.positions().zip(own.iter().copied()).collect(), mirrored);
        let first_factor = Complex::root(self.member, 2 * self.terms);
        let join = |(number, (&z, mirrored)): (usize, (&Complex<'s>, Complex<'s>))| {
            let conjugate = Complex { im: -mirrored.im, ..mirrored };
            let odd = (z - conjugate).turned(1, 4) * first_factor.turned(number, 2 * RADIX);
            (z + conjugate + odd).scaled(0.5)
        };
        own.iter().zip(mirrored).enumerate().map(join).collect()
    }

    /// Gives each of `own` to the team at a position, and takes those at the `wanted` positions.
    fn exchange(
        &self,
        own: Vec<(Index<'s>, Complex<'s>)>,
        wanted: impl Iterator<Item = Index<'s>>,
    ) -> Vec<Complex<'s>> {
        let shader = self.member.shader();
        let slot = |at: Index<'s>| self.start + at + (self.start + at) / BANK_TERMS;
        let pair = |z: Complex<'s>| shader.keep(shader.construct(Kind::F32.wide(2), &[z.re, z.im]));
        let own = Vec::from_iter(own.into_iter().map(|(at, z)| (at, pair(z))));
        shader.barrier();
        own.into_iter().for_each(|(at, pair)| self.memory.store(slot(at), pair));
        shader.barrier();
        let pairs = wanted.map(|at| self.memory.read("term", slot(at)));
        pairs.map(|pair| Complex { re: pair.lane(0), im: pair.lane(1) }).collect()
    }
}

/// The transform of a few terms, by halves.
fn in_registers<'s>(terms: &[Complex<'s>]) -> Vec<Complex<'s>> {
    if terms.len() == 1 {
        return terms.into();
    }
    let half = |first: usize| Vec::from_iter(terms[first..].iter().copied().step_by(2));
    let (even, odd) = (in_registers(&half(0)), in_registers(&half(1)));
    let pairs = || (0..even.len()).map(|k| (even[k], odd[k].turned(k, terms.len())));
    pairs().map(|(x, y)| x + y).chain(pairs().map(|(x, y)| x - y)).collect()
}

#[derive(Clone, Copy)]
struct Complex<'s> {
    re: Val<'s>,
    im: Val<'s>,
}

impl<'s> Complex<'s> {
    /// `exp(-2 pi i k / n)` within an eighth of a turn, where five terms of each Taylor series are
    /// within 3e-8. WGSL's own sine may be off by 5e-4.
    fn root(k: Index<'s>, n: usize) -> Complex<'s> {
        let shader = k.shader();
        let angle = (k.val().convert(Kind::F32) * number(shader, -TAU / n as f64)).hint("angle");
        let square = angle * angle;
        let series = |factorials: [f64; 5]| {
            let coefficients = factorials.map(|factorial| number(shader, 1.0 / factorial));
            coefficients[1..].iter().fold(coefficients[0], |sum, &next| sum.fma(square, next))
        };
        Complex {
            re: series([40_320.0, -720.0, 24.0, -2.0, 1.0]).hint("cosine"),
            im: (series([362_880.0, -5040.0, 120.0, -6.0, 1.0]) * angle).hint("sine"),
        }
    }

    /// Its powers from the first on, each by at most three products.
    fn powers(self) -> Vec<Complex<'s>> {
        let mut powers = vec![self];
        for exponent in 2..RADIX {
            powers.push(powers[exponent / 2 - 1] * powers[exponent.div_ceil(2) - 1]);
        }
        powers
    }

    /// This times `exp(-2 pi i k / n)`.
    fn turned(self, k: usize, n: usize) -> Complex<'s> {
        match unit_root(k, n) {
            [1.0, _] => self,
            [_, -1.0] => Complex { re: self.im, im: -self.re },
            root => {
                let [re, im] = root.map(|part| number(self.re.shader, part));
                self * Complex { re, im }
            }
        }
    }

    fn scaled(self, factor: f64) -> Complex<'s> {
        let factor = number(self.re.shader, factor);
        Complex { re: self.re * factor, im: self.im * factor }
    }
}

fn number(shader: &Shader, value: f64) -> Val<'_> {
    shader.float(value as f32)
}

impl<'s> std::ops::Add for Complex<'s> {
    type Output = Complex<'s>;

    fn add(self, other: Complex<'s>) -> Complex<'s> {
        Complex { re: self.re + other.re, im: self.im + other.im }
    }
}

impl<'s> std::ops::Sub for Complex<'s> {
    type Output = Complex<'s>;

    fn sub(self, other: Complex<'s>) -> Complex<'s> {
        Complex { re: self.re - other.re, im: self.im - other.im }
    }
}

impl<'s> std::ops::Mul for Complex<'s> {
    type Output = Complex<'s>;

    fn mul(self, other: Complex<'s>) -> Complex<'s> {
        Complex {
            re: self.re.fma(other.re, -(self.im * other.im)),
            im: self.re.fma(other.im, self.im * other.re),
        }
    }
}
