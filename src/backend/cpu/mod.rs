//! The CPU backend. It has no kernels yet, and declines every region.

use gradloom_ir::Graph;
use std::fmt;

pub const ERROR: f64 = 5e-6;

#[derive(Clone, Copy, Debug)]
pub struct Simd;

#[derive(Default)]
pub struct Scratch;

pub enum Routine {}

impl Simd {
    pub fn available() -> Vec<Simd> {
        vec![Simd::best()]
    }

    pub fn best() -> Simd {
        Simd
    }
}

impl fmt::Display for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("scalar")
    }
}

impl Routine {
    pub fn new(_: &Graph, _: bool, _: Simd) -> Result<Routine, String> {
        Err("it is not built".into())
    }

    pub fn is_serial(&self) -> bool {
        match *self {}
    }

    pub fn run(&self, _: &[&[u8]], _: &mut [&mut [u8]], _: &mut Scratch) {
        match *self {}
    }
}
