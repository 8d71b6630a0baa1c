//! Quantised formats: how a `[depth, columns]` matrix is stored in a few bits for each weight.
//!
//! A weight is a *code*, which is an unsigned integer, and a *group* of consecutive rows shares the
//! *coefficients* that turn codes into numbers. A matrix is stored as these *parts*, each of which
//! has an entry for every column:
//!
//! | Part | Dtype | Rows | Present |
//! |---|---|---|---|
//! | words | i32 | `bits` for every 32 | always |
//! | scales | a float, or i8 with superblocks | one for each group | always |
//! | zeros | u8 | one for each group | with [`Offset::Zero`] |
//! | minimums | as the scales | one for each group | with [`Offset::Minimum`] |
//! | factors of the scales, then of any minimums | a float | one for each superblock | with superblocks |
//!
//! A *block* is the fewest rows, eight or more, whose codes fill whole words. Its first words hold
//! the low bits of its codes, with the first code lowest. Codes of five or six bits keep four
//! there, and the rest in one more word. So four bits are laid out as GPTQ has them.
//!
//! Files lay their blocks out in many ways, and a reader [packs](Format::pack) their codes anew.
//! Decoding fixes Exact's bits, so it must never change.

use crate::elementwise::named;
use crate::infer::require;
use crate::{Array, Binary, DType, Expr, Span, Type};

const WORD_BITS: usize = 32;

named! {
    /// What is subtracted on the way from a code to a weight.
    Offset {
        /// `(code - 2^(bits - 1)) * scale`.
        Centre = "centre",
        /// `(code - zero) * scale`.
        Zero = "zero",
        /// `code * scale - minimum`.
        Minimum = "minimum",
    }
}

/// A way to store weights. See the [module](self).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Format {
    /// The bits of a code: one of [`Format::BITS`].
    pub bits: usize,
    /// The rows in a group. The last group may have fewer.
    pub group: usize,
    /// What a code is measured from.
    pub offset: Offset,
    /// If the scales and minimums are themselves integers, the rows that share a factor for them.
    pub superblock: Option<usize>,
}

/// Some bits of every code of a block, side by side in whole words.
#[derive(Clone, Copy, Debug)]
pub struct Plane {
    /// The first of those bits in a code.
    pub lowest: usize,
    /// How many they are.
    pub width: usize,
    /// The plane's first word in the block.
    start: usize,
}

impl Plane {
    /// The word of a block that has the bits of its code `number`, and their shift in that word.
    pub fn locate(self, number: usize) -> (usize, usize) {
        (self.start + number * self.width / WORD_BITS, number * self.width % WORD_BITS)
    }

    /// The mask of one code's bits, once they are shifted down.
    pub fn mask(self) -> u32 {
        (1 << self.width) - 1
    }
}

impl Format {
    /// The sizes that a code may have.
    pub const BITS: [usize; 5] = [2, 4, 5, 6, 8];
    /// The fewest rows in a block. Every block is a multiple of it.
    pub const LEAST_BLOCK: usize = 8;

    /// A format with no superblocks.
    pub const fn new(bits: usize, group: usize, offset: Offset) -> Format {
        Format { bits, group, offset, superblock: None }
    }

    /// The rows in a block.
    pub fn block(self) -> usize {
        // The narrowest plane is the lowest set bit of `bits`, and it must fill a word.
        (WORD_BITS >> self.bits.trailing_zeros()).max(Format::LEAST_BLOCK)
    }

    /// The words of a block, in each column.
    pub fn block_words(self) -> usize {
        self.block() * self.bits / WORD_BITS
    }

    /// The rows of weights in so many rows of words.
    pub fn depth(self, word_rows: usize) -> usize {
        word_rows / self.block_words() * self.block()
    }

    /// The zero point of [`Offset::Centre`].
    pub fn centre(self) -> u8 {
        1 << (self.bits - 1)
    }

    /// The plane of the low bits, and then that of any others.
    pub fn planes(self) -> impl Iterator<Item = Plane> {
        let low = 1 << self.bits.ilog2();
        let high =
            Plane { lowest: low, width: self.bits - low, start: self.block() * low / WORD_BITS };
        [Plane { lowest: 0, width: low, start: 0 }, high].into_iter().filter(|own| own.width > 0)
    }

    /// The parts that have a row for each group.
    fn coefficient_count(self) -> usize {
        if self.offset == Offset::Centre { 1 } else { 2 }
    }

    /// The words of a matrix. `fill` gets a column's number and writes its `depth` codes. Zeros
    /// complete the last block.
    pub fn pack(
        self,
        [depth, columns]: [usize; 2],
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> Array {
        /// The columns whose words share a cache line.
        const TOGETHER: usize = 16;
        let blocks = depth.div_ceil(self.block());
        let ty = Type::new(DType::I32, &[blocks * self.block_words(), columns]);
        let mut codes = vec![vec![0; blocks * self.block()]; TOGETHER];
        Array::build(ty, |words: &mut [u32]| {
            for first in (0..columns).step_by(TOGETHER) {
                let codes = &mut codes[..TOGETHER.min(columns - first)];
                for (at, column) in codes.iter_mut().enumerate() {
                    fill(first + at, &mut column[..depth]);
                }
                for plane in self.planes() {
                    let count = WORD_BITS / plane.width;
                    let append = |word: u32, &code: &u8| {
                        word << plane.width | (u32::from(code) >> plane.lowest) & plane.mask()
                    };
                    for start in (0..blocks * self.block()).step_by(count) {
                        let (within, _) = plane.locate(start % self.block());
                        let row = start / self.block() * self.block_words() + within;
                        for (word, column) in words[row * columns + first..].iter_mut().zip(&*codes)
                        {
                            *word = column[start..start + count].iter().rev().fold(0, append);
                        }
                    }
                }
            }
        })
    }

    /// The `[depth, columns]` weights in `parts`, computed in `dtype`.
    pub fn decode<'b>(self, parts: &[Expr<'b>], dtype: DType) -> Expr<'b> {
        let (plain, parts) = self.without_superblocks(parts, dtype);
        let codes = plain.codes(parts[0]).cast(dtype);
        let spread =
            |part: usize| repeat_rows(parts[part].cast(dtype), plain.group, codes.shape()[0]);
        let scales = spread(1);
        match plain.offset {
            Offset::Centre => (codes - f64::from(plain.centre())) * scales,
            Offset::Zero => (codes - spread(2)) * scales,
            Offset::Minimum => codes * scales - spread(2),
        }
    }

    /// The same weights with their coefficients multiplied out, in `dtype`.
    pub(crate) fn without_superblocks<'b>(
        self,
        parts: &[Expr<'b>],
        dtype: DType,
    ) -> (Format, Vec<Expr<'b>>) {
        let (own, factors) = parts.split_at(1 + self.coefficient_count());
        let mut own = own.to_vec();
        let groups_each = self.superblock.unwrap_or(self.group) / self.group;
        for (integers, factors) in own[1..].iter_mut().zip(factors) {
            let factors = repeat_rows(factors.cast(dtype), groups_each, integers.shape()[0]);
            *integers = factors * integers.cast(dtype);
        }
        (Format { superblock: None, ..self }, own)
    }

    /// The i32 `[depth, columns]` codes in `words`.
    fn codes(self, words: Expr<'_>) -> Expr<'_> {
        let (rows, columns) = (words.shape()[0], words.shape()[1]);
        let blocks = rows / self.block_words();
        let planes = self.planes().map(|plane| {
            let count = self.block() * plane.width / WORD_BITS;
            let own = match count == self.block_words() {
                true => words,
                false => (words.reshape(&[blocks, self.block_words(), columns]))
                    .slice(1, Span::new(plane.start, count)),
            };
            let own = own.reshape(&[blocks * count, 1, columns]);
            let own = own.broadcast(&[blocks * count, WORD_BITS / plane.width, columns]);
            let shifts = words.builder.iota(&own.shape(), 1) * plane.width as f64;
            let bits = own.binary(Binary::Shr, shifts);
            let bits = bits.binary(Binary::And, own.like(plane.mask().into()));
            let bits = bits.reshape(&[self.depth(rows), columns]);
            match plane.lowest {
                0 => bits,
                lowest => bits.binary(Binary::Shl, bits.like(lowest as f64)),
            }
        });
        planes.reduce(|low, high| low.binary(Binary::Or, high)).expect("a code has bits")
    }

    /// The depth and the columns of the matrix in `parts`, if those have the types of this format.
    pub(crate) fn check(self, parts: &[&Type]) -> Result<[usize; 2], String> {
        let Format { bits, group, offset, superblock } = self;
        require!(Format::BITS.contains(&bits), "a code has one of {:?} bits", Format::BITS);
        require!(group > 0, "a group needs a row");
        require!(
            superblock.is_none_or(|rows| rows > 0 && rows.is_multiple_of(group)),
            "a superblock must be whole groups"
        );
        let float_count = if offset == Offset::Minimum { 2 } else { 1 };
        let count = 1 + self.coefficient_count() + superblock.map_or(0, |_| float_count);
        require!(parts.len() == count, "the weights must be in {count} parts");

        let words = parts[0];
        require!(
            words.dtype == DType::I32
                && matches!(words.shape[..], [rows, _] if rows.is_multiple_of(self.block_words())),
            "the words must be i32 [rows, outputs], with {} rows for every {} inputs",
            self.block_words(),
            self.block()
        );
        let (blocks, columns) = (words.shape[0] / self.block_words(), words.shape[1]);
        Type::new(DType::F32, &[blocks, self.block(), columns]).check()?;
        let depth = self.depth(words.shape[0]);
        // Decoding fills whole groups and superblocks, which can be deeper than the weights.
        for rows in [group, superblock.unwrap_or(group)] {
            Type::new(DType::F32, &[depth.div_ceil(rows), rows.min(depth), columns]).check()?;
        }
        let check = |name: &str, part: &Type, dtype: Option<DType>, rows_each: usize| {
            let shape = [depth.div_ceil(rows_each), columns];
            let kind = dtype.map_or("floats of ".into(), |dtype| dtype.to_string());
            require!(
                dtype.map_or(part.dtype.is_float(), |own| own == part.dtype)
                    && *part.shape == shape,
                "in groups of {rows_each}, the {name} must be {kind}{shape:?}"
            );
            Ok(())
        };
        let of_scales = superblock.map(|_| DType::I8);
        match offset {
            Offset::Centre => {}
            Offset::Zero => check("zeros", parts[2], Some(DType::U8), group)?,
            Offset::Minimum => check("minimums", parts[2], of_scales, group)?,
        }
        check("scales", parts[1], of_scales, group)?;
        for factors in &parts[1 + self.coefficient_count()..] {
            check("factors", factors, None, superblock.unwrap_or(group))?;
        }
        Ok([depth, columns])
    }
}

/// Each of the `rows` so many `times`, up to `count` rows in all.
fn repeat_rows(rows: Expr<'_>, times: usize, count: usize) -> Expr<'_> {
    let (own, columns) = (rows.shape()[0], rows.shape()[1]);
    let times = times.min(count);
    let all = rows.reshape(&[own, 1, columns]).broadcast(&[own, times, columns]);
    all.reshape(&[own * times, columns]).slice(0, Span::new(0, count))
}

#[test]
fn codes_of_every_size_decode_as_they_were_packed() {
    use crate::{Graph, interpreter};
    let [depth, columns] = [64, 19];
    for bits in Format::BITS {
        let format = Format::new(bits, 16, Offset::Centre);
        let code = |row: usize, column: usize| (row * 37 + column * 11) % (1 << bits);
        let words = format.pack([depth, columns], |column, codes| {
            codes.iter_mut().enumerate().for_each(|(row, own)| *own = code(row, column) as u8);
        });
        assert_eq!(words.ty().bytes() * 8, depth * columns * bits);
        let decode =
            Graph::function(&[words.ty().clone()], |_, words| vec![format.codes(words[0])]);
        let codes = interpreter::run(&decode.unwrap(), &[words]).unwrap().remove(0);
        let expected = (0..depth * columns).map(|at| code(at / columns, at % columns) as i32);
        assert_eq!(codes.view::<i32>(), Vec::from_iter(expected), "{bits} bits");
    }
}
