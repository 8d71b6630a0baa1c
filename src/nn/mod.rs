//! Layers, losses and the weights that they are made from.
//!
//! A module is any struct of layers with a method that takes and gives [`Value`](crate::Value)s.
//!
//! ```
//! use gradloom::nn::{Linear, Weights, dropout};
//! use gradloom::{Result, Value};
//!
//! struct Perceptron {
//!     hidden: Linear,
//!     output: Linear,
//! }
//!
//! impl Perceptron {
//!     fn new(weights: &Weights) -> Result<Perceptron> {
//!         Ok(Perceptron {
//!             hidden: Linear::new(&weights.at("hidden"), 64, 128)?,
//!             output: Linear::new(&weights.at("output"), 128, 10)?,
//!         })
//!     }
//!
//!     fn forward<'t>(&self, x: Value<'t>) -> Value<'t> {
//!         self.output.forward(dropout(self.hidden.forward(x).relu(), 0.1))
//!     }
//! }
//!
//! let weights = Weights::seeded(0);
//! let model = Perceptron::new(&weights)?;
//! assert_eq!(weights.trainable()[0].name(), "hidden.weight");
//! # Ok::<(), gradloom::Error>(())
//! ```

mod convolution;
mod embedding;
mod init;
mod linear;
pub mod loss;
mod norms;
mod packed;
mod recurrent;
mod rotary;
mod training;
mod transformer;
mod weights;

pub use convolution::{Convolution, TransposedConvolution};
pub use embedding::Embedding;
pub use init::Init;
pub use linear::Linear;
pub(crate) use linear::Storage;
pub use norms::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub(crate) use packed::Packed;
pub use recurrent::{Gru, Lstm, Recurrence};
pub use rotary::Rotary;
pub(crate) use rotary::turn;
pub use training::dropout;
pub(crate) use transformer::by_head;
pub use transformer::{MultiHeadAttention, TransformerBlock};
pub use weights::Weights;
pub(crate) use weights::{Formerly, Stored, Watcher, is_training_state};
