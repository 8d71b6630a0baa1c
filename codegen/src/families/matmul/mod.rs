//! Dots, as batched matrix products `C = A * B`. A convolution is a dot of views, so it comes
//! here too, as an implicit GEMM.
//!
//! A has `rows x depth` elements and B has `depth x columns`: M, K and N in BLAS's terms. A *line*
//! is a row of A or a column of B. Code that is the same for both operands speaks of lines, and a
//! [`product::Factor`] says which operand it is at. The [glossary](crate#glossary) has the words
//! that all families share.
//!
//! | File | Holds |
//! |---|---|
//! | `product` | The dot's sizes, and where each element of A, B and C lies |
//! | `grid` | The grid of workgroups: tiles of C, and split-K |
//! | `runs` | The main loop, with its two-level summation |
//! | `tiles` | The kernel in f32 registers |
//! | `shapes`, `panels` | Its table of tile shapes, and its loads. The exact kernel shares both. |
//! | `bytes` | The same kernel for bytes, on packed dot instructions |
//! | `sliced` | The kernel for small products, which shares the depth out within a workgroup |
//! | `matrices` | The kernel on matrix units (tensor cores), and its table of tile shapes |
//! | `terms` | A dot as a line of terms for each element, without tiles |
//! | `matvec` | The fallback for narrow products and wider integers. The fast GEMV is the `vector` family. |

pub mod bytes;
pub mod grid;
pub mod matrices;
pub mod matvec;
pub mod panels;
pub mod product;
mod runs;
pub mod shapes;
pub mod sliced;
pub mod terms;
pub mod tiles;
