//! A tensor in a GGUF file, read as floats or as the parts of a quantised matrix. Nothing is read
//! until it is used.

use super::blocks::{Coefficient, Kind, Layout};
use super::header::Entry;
use crate::backend::arrays::written;
use crate::files::UnchangedFile;
use crate::models::checkpoint::Quantised;
use crate::trace::require;
use crate::{DType, Error, Result, Tensor};
use gradloom_ir::{Array, Type};
use rayon::prelude::*;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

/// The rows that a thread reads and repacks at a time. They then fit its cache.
const STRIP: usize = 64;

pub(super) struct Source {
    pub path: PathBuf,
    pub file: UnchangedFile,
}

#[derive(Clone)]
pub(super) struct Stored {
    source: Arc<Source>,
    offset: u64,
    kind: Kind,
    /// No axis is empty, and the last is whole blocks.
    pub shape: Vec<usize>,
}

impl Stored {
    /// The tensor of `entry`, if its type is supported and the file has all of it.
    pub fn new(source: &Arc<Source>, entry: &Entry) -> Result<Stored, String> {
        let Entry { name, shape, kind, offset } = entry;
        let kind = Kind::numbered(*kind).map_err(|cause| format!("in tensor {name:?}, {cause}"))?;
        // The limit leaves room to count its bytes.
        let elements = shape.iter().try_fold(1usize, |count, &length| {
            count.checked_mul(length.try_into().ok()?).filter(|&own| own <= usize::MAX / 8)
        });
        require!(
            elements.is_some_and(|count| count > 0),
            "tensor {name:?} has the impossible shape {shape:?}"
        );
        let shape = Vec::from_iter(shape.iter().map(|&length| length as usize));
        let stored = Stored { source: source.clone(), offset: *offset, kind, shape };
        let [weights, _] = kind.block();
        require!(
            stored.width().is_multiple_of(weights),
            "the rows of tensor {name:?} are not whole blocks of {weights}"
        );
        let (end, length) = (stored.end(), source.file.length());
        require!(
            end <= length,
            "it is cut short: tensor {name:?} ends at byte {end}, and the file has {length}"
        );
        Ok(stored)
    }

    /// The offset after its last byte.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.bytes_of(self.shape.iter().product()) as u64)
    }

    fn width(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    fn rows(&self) -> usize {
        self.shape[..self.shape.len() - 1].iter().product()
    }

    /// The bytes of so many `weights` in whole blocks.
    fn bytes_of(&self, weights: usize) -> usize {
        let [weights_each, bytes_each] = self.kind.block();
        weights / weights_each * bytes_each
    }

    /// The matrices of a stack of them. Anything else has none.
    pub fn slices(&self) -> impl Iterator<Item = Stored> {
        let count = if self.shape.len() == 3 { self.shape[0] } else { 0 };
        (0..count).map(|number| {
            let shape = self.shape[1..].to_vec();
            let skipped = number * self.bytes_of(shape.iter().product());
            Stored { offset: self.offset + skipped as u64, shape, ..self.clone() }
        })
    }

    /// Fills `bytes` with the blocks from the weight `first` on.
    fn read(&self, first: usize, bytes: &mut [u8]) -> Result<()> {
        let Source { path, file } = &*self.source;
        file.read_exact_at(bytes, self.offset + self.bytes_of(first) as u64)
            .map_err(|cause| Error::file(path, cause))
    }

    /// The blocks of a range of `weights`, which must be whole.
    fn blocks(&self, weights: Range<usize>) -> Result<Array> {
        let ty = Type::new(DType::U8, &[self.bytes_of(weights.len())]);
        written(&ty, |bytes| self.read(weights.start, bytes))
    }

    /// Floats as they are stored, and quantised weights in f32.
    pub fn floats(&self) -> Result<Tensor, String> {
        let own = self.clone();
        let tensor = match self.kind {
            Kind::Float(dtype) => Tensor::in_pieces(dtype, &self.shape, move |range| {
                written(&Type::new(dtype, &[range.len()]), |bytes| own.read(range.start, bytes))
            }),
            Kind::Quantised(layout) => {
                Tensor::in_pieces(DType::F32, &self.shape, move |range| own.decoded(layout, range))
            }
        };
        tensor.map_err(unfit)
    }

    fn decoded(&self, layout: &Layout, range: Range<usize>) -> Result<Array> {
        let each = layout.weights();
        let whole = range.start / each * each..range.end.next_multiple_of(each);
        let blocks = self.blocks(whole.clone())?;
        let mut weights = vec![0.0; whole.len()];
        (blocks.view().par_chunks(layout.bytes).zip(weights.par_chunks_mut(each)))
            .for_each(|(block, weights)| layout.decode(block, weights));
        Tensor::new(&weights[range.start - whole.start..][..range.len()], [range.len()])?.array()
    }

    /// If it is quantised, the matrix that has each of its rows for a column.
    pub fn quantised(&self) -> Result<Option<Quantised>, String> {
        let Kind::Quantised(layout) = self.kind else { return Ok(None) };
        let mut parts = vec![("words", self.words(layout).map_err(unfit)?)];
        for own in layout.coefficients {
            parts.push((own.name, self.coefficients(layout, own).map_err(unfit)?));
        }
        Ok(Some(Quantised { format: layout.format, parts, order: None }))
    }

    fn words(&self, layout: &'static Layout) -> Result<Tensor> {
        let (format, depth) = (layout.format, self.width());
        let row_bytes = self.bytes_of(depth);
        let height = depth / format.block() * format.block_words();
        self.in_strips(DType::I32, height, move |rows, count| {
            format.pack([depth, count], |row, codes| {
                let blocks = rows[row * row_bytes..][..row_bytes].chunks(layout.bytes);
                for (block, codes) in blocks.zip(codes.chunks_mut(layout.weights())) {
                    (layout.codes)(block, codes);
                }
            })
        })
    }

    fn coefficients(&self, layout: &'static Layout, own: &'static Coefficient) -> Result<Tensor> {
        let row_bytes = self.bytes_of(self.width());
        let height = self.width() / layout.weights() * own.count;
        let size = own.dtype.size();
        self.in_strips(own.dtype, height, move |rows, count| {
            Array::build(Type::new(own.dtype, &[height, count]), |strip: &mut [u8]| {
                let mut column = vec![0; height * size];
                for (number, row) in rows.chunks(row_bytes).enumerate() {
                    let fields = column.chunks_mut(own.count * size);
                    row.chunks(layout.bytes)
                        .zip(fields)
                        .for_each(|(from, to)| (own.read)(from, to));
                    let places = strip[number * size..].chunks_mut(count * size);
                    for (place, value) in places.zip(column.chunks(size)) {
                        place.iter_mut().zip(value).for_each(|(to, from)| *to = *from);
                    }
                }
            })
        })
    }

    /// A part with `height` rows, and a column for each of its own rows. `repack` is given the
    /// bytes of some rows and their number, and makes those columns.
    fn in_strips(
        &self,
        dtype: DType,
        height: usize,
        repack: impl Fn(&[u8], usize) -> Array + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let (own, columns, width) = (self.clone(), self.rows(), self.width());
        Tensor::deferred(dtype, &[height, columns], move || {
            let strip = |first: usize| {
                let count = STRIP.min(columns - first);
                Ok(repack(own.blocks(first * width..(first + count) * width)?.view(), count))
            };
            written(&Type::new(dtype, &[height, columns]), |bytes| {
                let firsts = (0..columns).into_par_iter().step_by(STRIP);
                let strips = firsts.map(strip).collect::<Result<Vec<_>>>()?;
                bytes.par_chunks_mut(columns * dtype.size()).enumerate().for_each(
                    |(row, bytes)| {
                        for (to, strip) in bytes.chunks_mut(STRIP * dtype.size()).zip(&strips) {
                            to.copy_from_slice(&strip.view()[row * to.len()..][..to.len()]);
                        }
                    },
                );
                Ok(())
            })
        })
    }
}

/// What to say of a tensor that is too large.
pub(super) fn unfit(error: Error) -> String {
    format!("cannot be held: {error}")
}
