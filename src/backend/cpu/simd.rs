//! The instruction sets, and running code that is compiled for the one that was chosen.

use super::element::Element;
use super::product::dots::DotJob;
#[cfg(target_arch = "x86_64")]
use super::product::dots::x86::{Pairs256, Pairs512, Quads256, Quads512};
use super::vector::Vector;
use gradloom_ir::DType;
use half::{bf16, f16};
use std::fmt;
use std::marker::PhantomData;

/// A level of SIMD instructions that this machine has. It prints as `avx512`, `avx2`, `neon` or
/// `portable`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// A kernel that is written in vectors. Its `run` must be `#[inline(always)]`, to be compiled for
/// each level.
pub(super) trait Job {
    type Output;

    /// Runs on elements that are stored as `T`.
    ///
    /// # Safety
    /// The processor has `V`'s instructions.
    unsafe fn run<T: Element, V: Vector<T::Wide>>(self) -> Self::Output;
}

/// The same for a kernel that only takes f32.
pub(super) trait FloatJob {
    type Output;

    /// # Safety
    /// The processor has `V`'s instructions.
    unsafe fn run<V: Vector<f32>>(self) -> Self::Output;
}

/// A [`Job`] on elements that are stored as `T`, and widen to f32.
struct Stored<J, T>(J, PhantomData<T>);

impl<J: Job, T: Element<Wide = f32>> FloatJob for Stored<J, T> {
    type Output = J::Output;

    #[inline(always)]
    unsafe fn run<V: Vector<f32>>(self) -> J::Output {
        // SAFETY: the caller vouches for the instructions.
        unsafe { self.0.run::<T, V>() }
    }
}

impl Simd {
    /// This machine's levels, best first. The last is `portable`.
    pub fn available() -> Vec<Simd> {
        #[cfg(target_arch = "x86_64")]
        let has_avx2 = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        let levels = [
            #[cfg(target_arch = "x86_64")]
            (has_avx2
                && is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl"))
            .then_some(Level::Avx512),
            #[cfg(target_arch = "x86_64")]
            has_avx2.then_some(Level::Avx2),
            #[cfg(target_arch = "aarch64")]
            std::arch::is_aarch64_feature_detected!("neon").then_some(Level::Neon),
            Some(Level::Portable),
        ];
        levels.into_iter().flatten().map(Simd).collect()
    }

    /// This machine's best level.
    pub fn best() -> Simd {
        Simd::available()[0]
    }

    /// Runs plain loops, which the compiler vectorises for this level if `work` is
    /// `#[inline(always)]`.
    #[inline]
    pub(super) fn run<R>(self, work: impl FnOnce() -> R) -> R {
        match self.0 {
            // SAFETY: a `Simd` holds only a level that was detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { avx512(work) },
            // SAFETY: a `Simd` holds only a level that was detected.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { avx2(work) },
            _ => work(),
        }
    }

    /// Runs `job` on floats of `dtype`, or on i64.
    pub(super) fn dispatch<J: Job>(self, dtype: DType, job: J) -> J::Output {
        match dtype {
            DType::F32 => self.in_floats(Stored(job, PhantomData::<f32>)),
            DType::F16 => self.in_floats(Stored(job, PhantomData::<f16>)),
            DType::BF16 => self.in_floats(Stored(job, PhantomData::<bf16>)),
            DType::F64 => self.run(
                #[inline(always)]
                // SAFETY: arrays need no instructions of their own.
                || unsafe { job.run::<f64, [f64; 4]>() },
            ),
            // SAFETY: arrays need no instructions of their own.
            _ => unsafe { job.run::<i64, [i64; 4]>() },
        }
    }

    /// Runs `job` on this level's best packed dot instructions for bytes, of which one side is
    /// signed and the other not if they `are_mixed`.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub(super) fn in_dots(self, are_mixed: bool, job: impl DotJob) {
        // SAFETY: a `Simd` holds only a level that was detected, and VNNI is detected here.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Level::Avx512 if are_mixed && is_x86_feature_detected!("avx512vnni") => {
                    avx512_vnni(job)
                }
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 if are_mixed && is_x86_feature_detected!("avxvnni") => avx_vnni(job),
                #[cfg(target_arch = "x86_64")]
                Level::Avx512 => avx512(
                    #[inline(always)]
                    || job.run::<Pairs512>(),
                ),
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => avx2(
                    #[inline(always)]
                    || job.run::<Pairs256>(),
                ),
                _ => job.run::<[i32; 4]>(),
            }
        }
    }

    /// Runs `job` on this level's vectors of f32.
    pub(super) fn in_floats<J: FloatJob>(self, job: J) -> J::Output {
        // SAFETY: a `Simd` holds only a level that was detected.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Level::Avx512 => avx512(
                    #[inline(always)]
                    || job.run::<std::arch::x86_64::__m512>(),
                ),
                #[cfg(target_arch = "x86_64")]
                Level::Avx2 => avx2(
                    #[inline(always)]
                    || job.run::<std::arch::x86_64::__m256>(),
                ),
                #[cfg(target_arch = "aarch64")]
                Level::Neon => job.run::<std::arch::aarch64::float32x4_t>(),
                Level::Portable => job.run::<[f32; 4]>(),
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
fn avx512<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
fn avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,avx512f,avx512bw,avx512vl,avx512vnni")]
fn avx512_vnni(job: impl DotJob) {
    // SAFETY: this function runs only with those instructions.
    unsafe { job.run::<Quads512>() }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,avxvnni")]
fn avx_vnni(job: impl DotJob) {
    // SAFETY: this function runs only with those instructions.
    unsafe { job.run::<Quads256>() }
}

impl fmt::Display for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{:?}", self.0).to_lowercase())
    }
}
