//! The bits of f32 operands on which a function is most likely to go wrong.

use crate::tensor::split_mix;
use gradloom_ir::Binary;
use std::f64::consts::{FRAC_PI_4, LN_2};

const SIGN: u32 = 1 << 31;

const FRACTION: u32 = (1 << 23) - 1;

/// Zero, the ends of the subnormals and of the normals, infinity, NaNs, and the numbers that `pow`
/// treats apart: 1/2, 1 and its neighbours, 2, 3, the greatest odd number, and 2^27.
#[rustfmt::skip]
const SPECIALS: [u32; 18] = [
    0, 1, 0x007f_ffff, 0x0080_0000, 0x7f7f_ffff, 0x7f80_0000, 0x7f80_0001, 0x7fc0_0000, 0x7fff_ffff,
    0x3f00_0000, 0x3f7f_ffff, 0x3f80_0000, 0x3f80_0001, 0x4000_0000, 0x4040_0000, 0x4b7f_ffff,
    0x4d00_0000, 0x4d00_0001,
];

/// Where a function changes its formula, other than at powers of two and multiples of log(2) / 4
/// and pi / 4.
#[rustfmt::skip]
const THRESHOLDS: &[u32] = &[
    // The logarithms.
    0x3f35_04f3, 0x3fb5_04f3, 0x3ed4_13d0, 0x3e95_f619,
    // tanh, sinh and cosh.
    0x3e82_c578, 0x3f0c_9f54, 0x4120_0000, 0x42b2_d4fc, 0x42b4_0000,
    // atan.
    0x3ee0_0000, 0x3f30_0000, 0x3f98_0000, 0x401c_0000,
    // erf.
    0x3f58_0000, 0x3fa0_0000, 0x4036_db6d, 0x40c0_0000,
    // The sigmoid.
    0x42ae_0000, 0x42d0_0000,
    // The reduction of angles.
    0x4dc9_0fdb,
];

/// Operands whose f64 result is so near a tie between two f32s that its last bits decide, and the
/// angle that is nearest a multiple of pi / 2.
#[rustfmt::skip]
const NEAR_TIES: &[u32] = &[
    // asin.
    0x3f57_3a40, 0x3f4e_a329, 0x3f22_8ea5,
    // The sigmoid.
    0x3d21_bc81, 0x3e10_4170, 0x3f19_64d0, 0x3e8d_ffaf,
    // Angles.
    0x5023_64ce, 0x552f_6dfd, 0x6219_96b8, 0x6f79_be45,
];

/// The operands at which a unary function changes course, with their neighbours, in both signs.
pub fn boundaries() -> impl Iterator<Item = u32> {
    // The exponential reaches zero at -150 log(2).
    let multiples = |unit: f64| (1..=604).map(move |k| ((f64::from(k) * unit) as f32).to_bits());
    let listed = [&SPECIALS, THRESHOLDS, NEAR_TIES].into_iter().flatten().copied();
    let centres = listed.chain((1..255).map(|exponent| exponent << 23));
    let centres = centres.chain(multiples(LN_2 / 4.0)).chain(multiples(FRAC_PI_4));
    let around = |centre: u32| (-3..=3).map(move |step| centre.wrapping_add_signed(step));
    centres.flat_map(around).flat_map(both_signs)
}

/// Every pair of special operands.
pub fn special_pairs() -> impl Iterator<Item = [u32; 2]> {
    let all = || SPECIALS.into_iter().flat_map(both_signs);
    all().flat_map(move |a| all().map(move |b| [a, b]))
}

fn both_signs(word: u32) -> [u32; 2] {
    [word, word ^ SIGN]
}

/// A seeded source of operands.
pub struct Words {
    stream: u64,
    position: u64,
}

impl Words {
    pub fn new(seed: u64) -> Words {
        Words { stream: split_mix(0, seed), position: 0 }
    }

    /// Uniform bits.
    pub fn any(&mut self) -> u32 {
        self.position += 1;
        (split_mix(self.stream, self.position) >> 32) as u32
    }

    fn below(&mut self, end: u32) -> u32 {
        ((u64::from(self.any()) * u64::from(end)) >> 32) as u32
    }

    /// A number in `low..high`.
    fn between(&mut self, low: f32, high: f32) -> f32 {
        low + (high - low) * (self.any() as f32 / 2f32.powi(32))
    }

    /// A number whose size is from 2^-14 to 2^14, where functions do most of their work.
    pub fn moderate(&mut self) -> u32 {
        (self.any() & (SIGN | FRACTION)) | ((127 - 14 + self.below(28)) << 23)
    }

    /// A number that is often special, tiny or huge, and whose fraction has long runs of one bit,
    /// which make ties and carries.
    pub fn hard(&mut self) -> u32 {
        let sign = self.any() & SIGN;
        let exponent = match self.below(6) {
            0 => return sign | SPECIALS[self.below(SPECIALS.len() as u32) as usize],
            1 => 0,
            2 => self.below(32),
            3 => 250 + self.below(5),
            4 => 120 + self.below(16),
            _ => self.below(255),
        };
        let shift = self.below(24);
        let fraction = match self.below(5) {
            0 => self.any() << shift,
            1 => (self.any() & FRACTION) >> shift,
            2 => !((self.any() & FRACTION) >> shift),
            3 => (1 << shift) | (1 << self.below(24)),
            _ => self.any(),
        };
        sign | (exponent << 23) | (fraction & FRACTION)
    }

    /// Operands for which the result is finite, and seldom zero or an operand.
    pub fn moderate_pair(&mut self, op: Binary) -> [u32; 2] {
        let a = self.moderate();
        match op {
            Binary::Pow => self.power_near(a & !SIGN, -126.0, 127.0),
            _ => [a, self.moderate()],
        }
    }

    /// Operands that cancel, nearly tie, or give a result at an end of the range.
    pub fn hard_pair(&mut self, op: Binary) -> [u32; 2] {
        let a = self.hard();
        let x = f32::from_bits(a);
        let result = f32::from_bits(self.hard());
        let [a, b] = match (op, self.below(4)) {
            (_, 0) => return [a, self.hard()],
            (Binary::Div, 1) => return self.nearly_tied_quotient(),
            (Binary::Div | Binary::Rem, _) => [a, (x / result).to_bits()],
            (Binary::Mul, _) => [a, (result / x).to_bits()],
            // Whole powers, which negative bases have too.
            (Binary::Pow, 1) => {
                return [self.moderate(), self.between(-12.0, 12.0).round().to_bits()];
            }
            (Binary::Pow, kind) => {
                let beside_one = 1f32.to_bits() - 16 + self.below(32);
                let base = if kind == 2 { a & !SIGN } else { beside_one };
                let ends =
                    [(-152.0, -124.0), (127.999, 128.001), (-150.001, -149.999), (-1.0, 1.0)];
                let (low, high) = ends[self.below(4) as usize];
                self.power_near(base, low, high)
            }
            // An addend of the same size, or one whose bits lie around the other's last.
            (_, 1) => [a, a ^ (self.any() & SIGN)],
            _ => [a, (self.hard() & (SIGN | FRACTION)) | self.exponent_below(a)],
        };
        [a, b.wrapping_add(self.below(5)).wrapping_sub(2)]
    }

    fn exponent_below(&mut self, word: u32) -> u32 {
        ((word & !SIGN) >> 23).saturating_sub(self.below(27)) << 23
    }

    /// A base, and an exponent that takes it to about a power of two in `low..high`.
    fn power_near(&mut self, base: u32, low: f32, high: f32) -> [u32; 2] {
        [base, (self.between(low, high) / f32::from_bits(base).log2()).to_bits()]
    }

    /// Significands `a` and `b` with `a * 2^25 = m * b ± 1`. The odd `m` has 25 bits about half the
    /// time, and is then a tie between two f32s, which no quotient comes nearer to.
    fn nearly_tied_quotient(&mut self) -> [u32; 2] {
        let b = (self.any() & FRACTION) | (1 << 23) | 1;
        // Each of Newton's steps doubles the right bits of the inverse modulo 2^32, from three.
        let inverse = (0..4).fold(b, |x, _| x.wrapping_mul(2u32.wrapping_sub(b.wrapping_mul(x))));
        let m = if self.below(2) == 0 { inverse } else { inverse.wrapping_neg() } % (1 << 25);
        let a = (u64::from(m) * u64::from(b) + 1) >> 25;
        [a as f32, b as f32]
            .map(|whole| (self.moderate() & !FRACTION) | (whole.to_bits() & FRACTION))
    }
}
