//! What runs kernels. The reference interpreter needs no state, and is called directly.

pub(crate) mod arrays;
pub(crate) mod cpu;
pub(crate) mod gpu;
pub(crate) mod places;
pub(crate) mod spares;
pub(crate) mod threads;
pub(crate) mod waiting;
