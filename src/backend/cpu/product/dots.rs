//! Packed dot instructions, which multiply the small integers of a 32-bit lane in pairs and add the
//! products to an i32.
//!
//! Every x86 level has one for two i16s (`vpmaddwd`), which takes bytes of any sign. VNNI has one
//! for four bytes (`vpdpbusd`), of which one side is unsigned and the other signed. The older
//! `vpmaddubsw` is not used, as it saturates.

/// A vector of 32-bit lanes.
///
/// # Safety
/// Each method needs the processor to have the type's instructions, and a pointer to be valid for
/// `LANES` words.
pub trait Dots: Copy {
    const LANES: usize;
    /// The integers in a lane.
    const TERMS: usize;

    unsafe fn splat(word: i32) -> Self;
    unsafe fn load(from: *const i32) -> Self;
    unsafe fn store(self, to: *mut i32);
    /// Adds the dot of `a` and `b` in each lane. With four terms, `a` is the unsigned side.
    unsafe fn add_dot(self, a: Self, b: Self) -> Self;
}

/// A kernel that is written in those. Its `run` must be `#[inline(always)]`.
pub trait DotJob {
    /// # Safety
    /// The processor has `D`'s instructions.
    unsafe fn run<D: Dots>(self);
}

impl Dots for [i32; 4] {
    const LANES: usize = 4;
    const TERMS: usize = 2;

    #[inline(always)]
    unsafe fn splat(word: i32) -> Self {
        [word; 4]
    }

    #[inline(always)]
    unsafe fn load(from: *const i32) -> Self {
        // SAFETY: the caller vouches for the pointer.
        unsafe { from.cast::<Self>().read() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut i32) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<Self>().write(self) }
    }

    #[inline(always)]
    unsafe fn add_dot(self, a: Self, b: Self) -> Self {
        let low = |word: i32| i32::from(word as i16);
        std::array::from_fn(|lane| {
            self[lane].wrapping_add(low(a[lane]) * low(b[lane]) + (a[lane] >> 16) * (b[lane] >> 16))
        })
    }
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use super::Dots;
    use std::arch::x86_64::*;

    macro_rules! dots {
        ($($name:ident($vector:ty): $terms:literal, $splat:ident, |$sum:ident, $a:ident, $b:ident| $dot:expr;)*) => {$(
            #[derive(Clone, Copy)]
            pub struct $name($vector);

            impl Dots for $name {
                const LANES: usize = size_of::<$vector>() / 4;
                const TERMS: usize = $terms;

                #[inline(always)]
                unsafe fn splat(word: i32) -> Self {
                    // SAFETY: the caller vouches for the instructions.
                    unsafe { Self($splat(word)) }
                }

                #[inline(always)]
                unsafe fn load(from: *const i32) -> Self {
                    // SAFETY: the caller vouches for the pointer.
                    unsafe { Self(from.cast::<$vector>().read_unaligned()) }
                }

                #[inline(always)]
                unsafe fn store(self, to: *mut i32) {
                    // SAFETY: the caller vouches for the pointer.
                    unsafe { to.cast::<$vector>().write_unaligned(self.0) }
                }

                #[inline(always)]
                unsafe fn add_dot(self, a: Self, b: Self) -> Self {
                    let ($sum, $a, $b) = (self.0, a.0, b.0);
                    // SAFETY: the caller vouches for the instructions.
                    unsafe { Self($dot) }
                }
            }
        )*};
    }

    dots! {
        Pairs256(__m256i): 2, _mm256_set1_epi32, |sum, a, b| _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
        Pairs512(__m512i): 2, _mm512_set1_epi32, |sum, a, b| _mm512_add_epi32(sum, _mm512_madd_epi16(a, b));
        Quads256(__m256i): 4, _mm256_set1_epi32, |sum, a, b| _mm256_dpbusd_avx_epi32(sum, a, b);
        Quads512(__m512i): 4, _mm512_set1_epi32, |sum, a, b| _mm512_dpbusd_epi32(sum, a, b);
    }
}
