//! Which axes a dot multiplies, keeps and sums.

use crate::{Axes, Band, MAX_RANK, Shape, Type, inverse};
use std::fmt;

/// A two-operand einsum, as a label for each axis.
///
/// Labels below `rank` are the result's axes. The others are summed, in row-major order of their
/// labels, so that transposing an operand or the result does not change the order of the sum.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Contraction {
    /// The label of each axis of the left operand.
    pub lhs: Axes,
    /// The label of each axis of the right operand.
    pub rhs: Axes,
    /// The result's rank.
    pub rank: usize,
    /// The terms that are not padding. A dot that is built from another must keep its bands.
    pub bands: Vec<Band>,
}

/// A contraction's labels by their part in a batched matrix product, each in ascending order.
#[derive(Clone, Debug)]
pub struct Labels {
    /// In both operands and the result.
    pub batch: Axes,
    /// In the left operand and the result.
    pub rows: Axes,
    /// In the right operand and the result.
    pub columns: Axes,
    /// In both operands only.
    pub summed: Axes,
}

impl Contraction {
    /// From any labels. Those that `result` lacks are summed in ascending order.
    pub fn new(lhs: &[usize], rhs: &[usize], result: &[usize]) -> Contraction {
        let mut summed: Axes =
            lhs.iter().chain(rhs).copied().filter(|label| !result.contains(label)).collect();
        summed.sort_unstable();
        summed.dedup();
        let rename = |label: &usize| {
            result.iter().chain(&summed).take_while(|&other| other != label).count()
        };
        Contraction {
            lhs: lhs.iter().map(rename).collect(),
            rhs: rhs.iter().map(rename).collect(),
            rank: result.len(),
            bands: Vec::new(),
        }
    }

    /// The same sums, with the result's axes in `order`.
    pub fn transposed(&self, order: &[usize]) -> Contraction {
        let positions = inverse(order);
        let moved = |&band: &Band| Band { window: positions[band.window], ..band };
        let bands = self.bands.iter().map(moved).collect();
        Contraction { bands, ..Contraction::new(&self.lhs, &self.rhs, order) }
    }

    /// `[.., m, k] x [.., k, n]`, or `[.., m, k] x [.., n, k]` if `transposed`, for operands of
    /// `rank` two or more.
    pub fn matmul(rank: usize, transposed: bool) -> Contraction {
        let m = rank - 2;
        let n = rank - 1;
        let k = rank;
        let rhs = if transposed { [n, k] } else { [k, n] };
        Contraction {
            lhs: (0..m).chain([m, k]).collect(),
            rhs: (0..m).chain(rhs).collect(),
            rank,
            bands: Vec::new(),
        }
    }

    /// The result's labels.
    pub fn result(&self) -> Axes {
        (0..self.rank).collect()
    }

    /// The number of labels.
    pub fn label_count(&self) -> usize {
        self.lhs.iter().chain(&self.rhs).map(|label| label + 1).max().unwrap_or(0)
    }

    /// The labels by their part.
    pub fn labels(&self) -> Labels {
        let kept = |left: bool, right: bool| {
            (0..self.rank)
                .filter(|l| (self.lhs.contains(l), self.rhs.contains(l)) == (left, right))
                .collect()
        };
        let summed = (self.rank..self.label_count()).collect();
        Labels {
            batch: kept(true, true),
            rows: kept(true, false),
            columns: kept(false, true),
            summed,
        }
    }

    /// The iteration space of valid operands: a type with an axis for each label.
    pub fn space(&self, lhs: &Type, rhs: &Type) -> Type {
        let mut shape = Shape::from_elem(0, self.label_count());
        for (&label, &length) in
            self.lhs.iter().zip(&lhs.shape).chain(self.rhs.iter().zip(&rhs.shape))
        {
            shape[label] = length;
        }
        Type { dtype: lhs.dtype, shape }
    }

    /// The sizes of the batched matrix product: batch, rows, columns and depth.
    pub fn sizes(&self, lhs: &Type, rhs: &Type) -> [usize; 4] {
        let space = self.space(lhs, rhs);
        let labels = self.labels();
        [labels.batch, labels.rows, labels.columns, labels.summed].map(|part| space.extent(&part))
    }

    pub(crate) fn infer(&self, lhs: &Type, rhs: &Type) -> Result<Type, String> {
        if (self.lhs.len(), self.rhs.len()) != (lhs.rank(), rhs.rank()) {
            return Err("each axis needs one label".into());
        }
        if self.lhs.iter().chain(&self.rhs).chain([&self.rank]).any(|&label| label >= 2 * MAX_RANK)
        {
            return Err("there are too many labels".into());
        }
        for label in 0..self.label_count().max(self.rank) {
            let count = |labels: &Axes| labels.iter().filter(|&&other| other == label).count();
            match (count(&self.lhs), count(&self.rhs)) {
                (1, 1) => {}
                (1, 0) | (0, 1) if label < self.rank => {}
                _ => {
                    return Err("each label must appear once in two or three of the operands and \
                                the result"
                        .into());
                }
            }
        }
        let is_valid = |band: &Band| {
            let is_summed = (self.rank..self.label_count()).contains(&band.tap);
            band.window < self.rank && is_summed && band.start <= band.end && lhs.dtype.is_float()
        };
        if !self.bands.iter().all(is_valid) {
            return Err("a band needs floats, a label of the result and a summed one".into());
        }
        let space = self.space(lhs, rhs);
        match self
            .lhs
            .iter()
            .zip(&lhs.shape)
            .find(|&(&label, &length)| space.shape[label] != length)
        {
            Some((&label, length)) => {
                Err(format!("paired axes have lengths {length} and {}", space.shape[label]))
            }
            None => Ok(Type::new(lhs.dtype, &space.shape[..self.rank])),
        }
    }
}

impl fmt::Display for Contraction {
    /// Einsum notation, such as `ac,cb->ab`. A band follows as `|a+2c=1..9`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = |&label: &usize| ('a'..='z').chain('A'..='Z').nth(label).unwrap_or('?');
        let word = |labels: &Axes| labels.iter().map(letter).collect::<String>();
        write!(f, "{},{}->{}", word(&self.lhs), word(&self.rhs), word(&self.result()))?;
        self.bands.iter().try_for_each(|Band { window, tap, dilation, start, end }| {
            write!(f, "|{}+{dilation}{}={start}..{end}", letter(window), letter(tap))
        })
    }
}
