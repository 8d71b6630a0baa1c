//! The few operations on registers that products need, for each instruction set.

use super::element::{Element, Wide};
use std::array::from_fn;

/// The most lanes in any vector.
pub const MOST_LANES: usize = 16;

/// A register of numbers.
///
/// # Safety
/// Every method needs the processor to have the type's instructions, and a pointer to be valid for
/// `LANES` elements.
pub trait Vector<N: Wide>: Copy {
    const LANES: usize;
    /// How many vectors wide a tile of sums is, so that it fills the registers: two or four.
    const ACROSS: usize;

    unsafe fn splat(x: N) -> Self;
    /// Widens as it loads.
    unsafe fn load<T: Element<Wide = N>>(from: *const T) -> Self;
    unsafe fn store(self, to: *mut N);
    unsafe fn add(self, other: Self) -> Self;
    /// `self * factor + addend`, rounded once.
    unsafe fn fused(self, factor: Self, addend: Self) -> Self;
    /// The lanes of both in turn.
    unsafe fn interleave(self, other: Self) -> [Self; 2];
    /// In each lane, the lane of `other` that `lanes` names, or its own if that is negative.
    unsafe fn pick(self, other: Self, lanes: &[i32; MOST_LANES]) -> Self;

    /// A simple function of each pair of lanes, which the compiler vectorises.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the loop unrolls into a vector")]
    unsafe fn zip(self, other: Self, function: impl Fn(N, N) -> N) -> Self {
        let mut lanes = [[N::default(); MOST_LANES]; 2];
        // SAFETY: the caller vouches for the instructions, and the arrays hold the widest vector.
        unsafe {
            self.store(lanes[0].as_mut_ptr());
            other.store(lanes[1].as_mut_ptr());
            for lane in 0..Self::LANES {
                lanes[0][lane] = function(lanes[0][lane], lanes[1][lane]);
            }
            Self::load(lanes[0].as_ptr())
        }
    }
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    let _ = address;
}

/// Implements [`Vector`] with one expression for each method.
macro_rules! vector {
    (
        impl$(<$generic:ident>)? for $vector:ty:
            [$number:ty; $lanes:literal] across $across:literal;
        splat($x:ident) $splat:expr;
        load($from:ident: $element:ident) $load:expr;
        store($value:ident, $to:ident) $store:expr;
        ($a:ident, $b:ident, $c:ident)
        add $add:expr;
        fused $fused:expr;
        interleave $interleave:expr;
        pick($picked:ident) $pick:expr;
    ) => {
        #[allow(
            unsafe_op_in_unsafe_fn,
            reason = "each body needs just what the trait asks of its caller"
        )]
        impl$(<$generic: Wide>)? Vector<$number> for $vector {
            const LANES: usize = $lanes;
            const ACROSS: usize = $across;

            #[inline(always)]
            unsafe fn splat($x: $number) -> Self {
                $splat
            }

            #[inline(always)]
            unsafe fn load<$element: Element<Wide = $number>>($from: *const $element) -> Self {
                $load
            }

            #[inline(always)]
            unsafe fn store(self, $to: *mut $number) {
                let $value = self;
                $store
            }

            #[inline(always)]
            unsafe fn add(self, $b: Self) -> Self {
                let $a = self;
                $add
            }

            #[inline(always)]
            unsafe fn fused(self, $b: Self, $c: Self) -> Self {
                let $a = self;
                $fused
            }

            #[inline(always)]
            unsafe fn interleave(self, $b: Self) -> [Self; 2] {
                let $a = self;
                $interleave
            }

            #[inline(always)]
            unsafe fn pick(self, $b: Self, $picked: &[i32; MOST_LANES]) -> Self {
                let $a = self;
                $pick
            }
        }
    };
}

vector! {
    impl<N> for [N; 4]: [N; 4] across 2;
    splat(x) [x; 4];
    load(from: T) from.cast::<[T; 4]>().read().map(T::widen);
    store(value, to) to.cast::<Self>().write(value);
    (a, b, c)
    add from_fn(|lane| a[lane].plus(b[lane]));
    fused [
        a[0].fused(b[0], c[0]),
        a[1].fused(b[1], c[1]),
        a[2].fused(b[2], c[2]),
        a[3].fused(b[3], c[3]),
    ];
    interleave [[a[0], b[0], a[1], b[1]], [a[2], b[2], a[3], b[3]]];
    pick(lanes) from_fn(|lane| usize::try_from(lanes[lane]).map_or(a[lane], |picked| b[picked]));
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Element, MOST_LANES, Vector};
    use gradloom_ir::DType::{BF16, F16};
    use std::arch::x86_64::*;

    vector! {
        impl for __m512: [f32; 16] across 4;
        splat(x) _mm512_set1_ps(x);
        load(from: T) match T::DTYPE {
            F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
            BF16 => {
                let bits = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
                _mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits))
            }
            _ => _mm512_loadu_ps(from.cast()),
        };
        store(value, to) _mm512_storeu_ps(to, value);
        (a, b, c)
        add _mm512_add_ps(a, b);
        fused _mm512_fmadd_ps(a, b, c);
        interleave {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        };
        pick(lanes) {
            let lanes = _mm512_loadu_si512(lanes.as_ptr().cast());
            let is_picked = _mm512_cmpge_epi32_mask(lanes, _mm512_setzero_si512());
            _mm512_mask_permutexvar_ps(a, is_picked, lanes, b)
        };
    }

    vector! {
        impl for __m256: [f32; 8] across 2;
        splat(x) _mm256_set1_ps(x);
        load(from: T) match T::DTYPE {
            F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
            BF16 => {
                let bits = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()));
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits))
            }
            _ => _mm256_loadu_ps(from.cast()),
        };
        store(value, to) _mm256_storeu_ps(to, value);
        (a, b, c)
        add _mm256_add_ps(a, b);
        fused _mm256_fmadd_ps(a, b, c);
        interleave {
            let low = _mm256_unpacklo_ps(a, b);
            let high = _mm256_unpackhi_ps(a, b);
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        };
        pick(lanes) {
            let lanes = _mm256_loadu_si256(lanes.as_ptr().cast());
            _mm256_blendv_ps(_mm256_permutevar8x32_ps(b, lanes), a, _mm256_castsi256_ps(lanes))
        };
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use super::{Element, MOST_LANES, Vector};
    use std::arch::aarch64::*;

    vector! {
        impl for float32x4_t: [f32; 4] across 4;
        splat(x) vdupq_n_f32(x);
        load(from: T) vld1q_f32(<[f32; 4]>::load(from).as_ptr());
        store(value, to) vst1q_f32(to, value);
        (a, b, c)
        add vaddq_f32(a, b);
        fused vfmaq_f32(c, a, b);
        interleave [vzip1q_f32(a, b), vzip2q_f32(a, b)];
        pick(lanes) {
            // The table lookup goes by bytes, and keeps those whose position is out of range.
            let lanes = vminq_u32(vld1q_u32(lanes.as_ptr().cast()), vdupq_n_u32(4));
            let bytes = vmlaq_n_u32(vdupq_n_u32(0x0302_0100), lanes, 0x0404_0404);
            let own = vreinterpretq_u8_f32(a);
            let other = vreinterpretq_u8_f32(b);
            vreinterpretq_f32_u8(vqtbx1q_u8(own, other, vreinterpretq_u8_u32(bytes)))
        };
    }
}
