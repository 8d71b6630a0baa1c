//! The Fourier transform of lines whose length is a power of two, each within one thread's cache.
//!
//! It is Stockham's arrangement in radix four, with the real and imaginary parts apart. Every pass
//! reads four runs of neighbours, so it is plain vector arithmetic. Only the first two must
//! interleave what they write.
//!
//! A real line is a complex one of half the length, whose results are then taken apart.

use super::Simd;
use super::memory::{Memory, View, carve, carved};
use super::stage::{Crew, Stage, TASK};
use bytemuck::{cast_slice, cast_slice_mut};
use gradloom_ir::{Fourier, Real, Type, unit_root};
use std::array::from_fn;

/// The butterflies that are computed side by side: a vector of AVX-512.
const LANES: usize = 16;
/// A longer line leaves the second cache, and is decomposed into shorter ones.
const LONGEST: usize = 1 << 16;

/// The real and the imaginary parts of something.
type Parts<T> = [T; 2];

/// All views are dense.
pub struct Transform<T> {
    op: Fourier,
    operands: Vec<View>,
    /// Where each part goes, if it is wanted.
    results: Parts<Option<View>>,
    lines: usize,
    length: usize,
    /// For each pass of radix four, the twiddle factors of its second, third and fourth results.
    twiddles: Vec<[Parts<Vec<T>>; 3]>,
    /// Those that join the even and the odd terms of a real line.
    joining: Parts<Vec<T>>,
    simd: Simd,
}

/// Whether a line of `x` fills the vectors and fits the cache. If not, the decomposition takes it.
pub fn suits_fourier(x: &Type) -> bool {
    let length = x.shape[x.rank() - 1];
    length.is_power_of_two() && (8 * LANES..=LONGEST).contains(&length)
}

impl<T: Real> Transform<T> {
    pub fn new(
        op: Fourier,
        x: &Type,
        operands: Vec<View>,
        results: Parts<Option<View>>,
        simd: Simd,
    ) -> Self {
        let [lines, length, _] = x.around(x.rank() - 1);
        let terms = if op == Fourier::Real { length / 2 } else { length };
        let roots = |count: usize, step: usize, n: usize| {
            let roots = Vec::from_iter((0..count).map(|k| unit_root(k * step, n)));
            [0, 1].map(|part| roots.iter().map(|root| T::of(root[part])).collect())
        };
        let sizes = (0..terms.ilog2() / 2).map(|pass| terms >> (2 * pass));
        let twiddles = sizes.map(|n| [1, 2, 3].map(|power| roots(n / 4, power, n))).collect();
        let joining = roots(length - terms, 1, length);
        Transform { op, operands, results, lines, length, twiddles, joining, simd }
    }

    fn terms(&self) -> usize {
        self.length - self.joining[0].len()
    }

    /// Two copies of a line, between which the passes go, with room for a real line's last result.
    fn buffers(&self) -> [usize; 4] {
        [(self.terms() + 1) * size_of::<T>(); 4]
    }

    #[inline(always)]
    fn transform(
        &self,
        line: Parts<&[T]>,
        results: Parts<Option<&mut [T]>>,
        buffers: [&mut [T]; 4],
    ) {
        let terms = self.terms();
        let [a, b, c, d] = buffers;
        let (mut from, mut to) = ([a, b], [c, d]);
        let first = match self.op {
            Fourier::Complex => line,
            Fourier::Real => {
                let [even, odd] = &mut to;
                for ((even, odd), pair) in
                    even.iter_mut().zip(odd.iter_mut()).zip(line[0].as_chunks().0)
                {
                    [*even, *odd] = *pair;
                }
                shared(&to)
            }
        };
        pass::<T, 1>(first, &mut from, &self.twiddles[0], 1);
        for (number, twiddles) in self.twiddles.iter().enumerate().skip(1) {
            match number {
                1 => pass::<T, 4>(shared(&from), &mut to, twiddles, 4),
                _ => pass::<T, LANES>(shared(&from), &mut to, twiddles, 1 << (2 * number)),
            }
            std::mem::swap(&mut from, &mut to);
        }
        if terms.ilog2() % 2 == 1 {
            for part in &mut from {
                let (lower, upper) = part[..terms].split_at_mut(terms / 2);
                lower.iter_mut().zip(upper).for_each(|(x, y)| (*x, *y) = (*x + *y, *x - *y));
            }
        }

        let ([real, imaginary], [spare_real, spare_imaginary]) = (results, to);
        let results = [real.unwrap_or(spare_real), imaginary.unwrap_or(spare_imaginary)];
        match self.op {
            Fourier::Real => untangle(from, &self.joining, results),
            Fourier::Complex => {
                for (result, part) in results.into_iter().zip(from) {
                    result[..terms].copy_from_slice(&part[..terms]);
                }
            }
        }
    }
}

#[inline(always)]
fn shared<'p, T>(parts: &'p Parts<&mut [T]>) -> Parts<&'p [T]> {
    [parts[0], parts[1]]
}

/// So many neighbouring complex numbers.
#[derive(Clone, Copy)]
struct Vector<T> {
    re: [T; LANES],
    im: [T; LANES],
}

impl<T: Real> Vector<T> {
    /// The numbers from `start` on, each `REPEATS` times.
    #[inline(always)]
    fn load<const REPEATS: usize>(parts: &Parts<impl AsRef<[T]>>, start: usize) -> Vector<T> {
        let re = &parts[0].as_ref()[start..][..LANES / REPEATS];
        let im = &parts[1].as_ref()[start..][..LANES / REPEATS];
        Vector::of(|lane| (re[lane / REPEATS], im[lane / REPEATS]))
    }

    #[inline(always)]
    fn of(number: impl Fn(usize) -> (T, T)) -> Vector<T> {
        let mut vector = Vector { re: [T::default(); LANES], im: [T::default(); LANES] };
        for lane in 0..LANES {
            (vector.re[lane], vector.im[lane]) = number(lane);
        }
        vector
    }

    /// The sum and the difference.
    #[inline(always)]
    fn butterfly(self, other: Vector<T>) -> (Vector<T>, Vector<T>) {
        let sum = Vector::of(|k| (self.re[k] + other.re[k], self.im[k] + other.im[k]));
        (sum, Vector::of(|k| (self.re[k] - other.re[k], self.im[k] - other.im[k])))
    }

    /// This times `-i`.
    #[inline(always)]
    fn turned(self) -> Vector<T> {
        Vector::of(|k| (self.im[k], -self.re[k]))
    }

    #[inline(always)]
    fn times(self, Vector { re, im }: Vector<T>) -> Vector<T> {
        Vector::of(|k| {
            (self.re[k] * re[k] - self.im[k] * im[k], self.re[k] * im[k] + self.im[k] * re[k])
        })
    }
}

/// One pass over `count` interleaved transforms, of which `RUN` are in a vector.
#[inline(always)]
fn pass<T: Real, const RUN: usize>(
    from: Parts<&[T]>,
    [to_re, to_im]: &mut Parts<&mut [T]>,
    twiddles: &[Parts<Vec<T>>; 3],
    count: usize,
) {
    let quarter = twiddles[0][0].len() * count;
    for start in (0..quarter).step_by(LANES) {
        let (position, which) = (start >> count.ilog2(), start & (count - 1));
        let term = |number: usize| start + number * quarter;
        let (even_sum, even_rest) =
            Vector::load::<1>(&from, term(0)).butterfly(Vector::load::<1>(&from, term(2)));
        let (odd_sum, odd_rest) =
            Vector::load::<1>(&from, term(1)).butterfly(Vector::load::<1>(&from, term(3)));
        let (first, third) = even_sum.butterfly(odd_sum);
        let (second, fourth) = even_rest.butterfly(odd_rest.turned());
        let second = second.times(Vector::load::<RUN>(&twiddles[0], position));
        let third = third.times(Vector::load::<RUN>(&twiddles[1], position));
        let fourth = fourth.times(Vector::load::<RUN>(&twiddles[2], position));
        let start = 4 * count * position + which;
        interleave::<T, RUN>(
            &[first.re, second.re, third.re, fourth.re],
            &mut to_re[start..],
            count,
        );
        interleave::<T, RUN>(
            &[first.im, second.im, third.im, fourth.im],
            &mut to_im[start..],
            count,
        );
    }
}

/// Writes a run of each vector in turn, `stride` apart. Short runs leave no gaps.
#[inline(always)]
fn interleave<T: Real, const RUN: usize>(vectors: &[[T; LANES]; 4], to: &mut [T], stride: usize) {
    if RUN == LANES {
        for (number, vector) in vectors.iter().enumerate() {
            to[number * stride..][..LANES].copy_from_slice(vector);
        }
        return;
    }
    for (run, to) in to[..4 * LANES].as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        *to = from_fn(|lane| vectors[run % 4][run / 4 * RUN + lane]);
    }
}

/// The transform of a real line, from that of its pairs of terms.
#[inline(always)]
fn untangle<T: Real>(
    [re, im]: Parts<&mut [T]>,
    joining: &Parts<Vec<T>>,
    [real, imaginary]: Parts<&mut [T]>,
) {
    let terms = joining[0].len();
    (re[terms], im[terms]) = (re[0], im[0]);
    (real[terms], imaginary[terms]) = (re[0] - im[0], T::default());
    let (pairs, half) = ([&*re, &*im], T::of(0.5));
    for start in (0..terms).step_by(LANES) {
        let mirrored = Vector::load::<1>(&pairs, terms + 1 - LANES - start);
        let conjugate = Vector::of(|k| (mirrored.re[LANES - 1 - k], -mirrored.im[LANES - 1 - k]));
        let (even, odd) = Vector::load::<1>(&pairs, start).butterfly(conjugate);
        let (sum, _) = even.butterfly(odd.turned().times(Vector::load::<1>(joining, start)));
        let joined = Vector::of(|k| (sum.re[k] * half, sum.im[k] * half));
        real[start..][..LANES].copy_from_slice(&joined.re);
        imaginary[start..][..LANES].copy_from_slice(&joined.im);
    }
}

impl<T: Real + Send + Sync> Stage for Transform<T> {
    fn scratch_bytes(&self) -> usize {
        carved(&self.buffers())
    }

    fn run(&self, memory: &Memory<'_>, crew: Crew<'_>) {
        crew.share_pieces(self.lines, TASK.div_ceil(self.length), &|lines, scratch| {
            for line in lines {
                let own = |length: usize| line * length..(line + 1) * length;
                let operands = [&self.operands[0], &self.operands[self.operands.len() - 1]];
                let operands =
                    operands.map(|view| cast_slice(memory.slice(view, own(self.length))));
                let results = self.results.each_ref().map(|view| {
                    let own = own(self.op.bins(self.length));
                    // SAFETY: each line is in one task, and the two results lie apart.
                    Some(cast_slice_mut(unsafe { memory.slice_mut(view.as_ref()?, own) }))
                });
                let buffers = carve(scratch, self.buffers()).map(cast_slice_mut);
                self.simd.run(
                    #[inline(always)]
                    || self.transform(operands, results, buffers),
                );
            }
        });
    }
}
