//! ggml's types, and where a quantised one keeps the codes and coefficients of a block.
//!
//! A block is a run of consecutive weights in a row. Its fields follow each other in this order,
//! where a scale, a base or a factor is an f16:
//!
//! | Type | Weights | Fields |
//! |---|---|---|
//! | Q4_0 | 32 | scale, nibbles |
//! | Q4_1 | 32 | scale, base, nibbles |
//! | Q5_0 | 32 | scale, fifth bits, nibbles |
//! | Q5_1 | 32 | scale, base, fifth bits, nibbles |
//! | Q8_0 | 32 | scale, signed bytes |
//! | Q4_K | 256 | two factors, 8 scales and 8 minimums of six bits, nibbles |
//! | Q5_K | 256 | the same, with fifth bits before the nibbles |
//! | Q6_K | 256 | nibbles, pairs of high bits, 16 scales as signed bytes, a factor |

use crate::DType::{self, BF16, F16, F32, I8};
use gradloom_ir::{Format, Offset};
use half::f16;

/// The weights in a block of a K type.
const SUPERBLOCK: usize = 256;
/// The weights in any other block, and in a group of any type but Q6_K.
const GROUP: usize = 32;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Float(DType),
    Quantised(&'static Layout),
}

/// The types that are supported, by their numbers in `ggml_type`.
const SUPPORTED: [(u32, &str, Kind); 11] = [
    (0, "F32", Kind::Float(F32)),
    (1, "F16", Kind::Float(F16)),
    (30, "BF16", Kind::Float(BF16)),
    (2, "Q4_0", Kind::Quantised(&Q4_0)),
    (3, "Q4_1", Kind::Quantised(&Q4_1)),
    (6, "Q5_0", Kind::Quantised(&Q5_0)),
    (7, "Q5_1", Kind::Quantised(&Q5_1)),
    (8, "Q8_0", Kind::Quantised(&Q8_0)),
    (12, "Q4_K", Kind::Quantised(&Q4_K)),
    (13, "Q5_K", Kind::Quantised(&Q5_K)),
    (14, "Q6_K", Kind::Quantised(&Q6_K)),
];

/// The name of another type, for an error.
fn name_of_unsupported(number: u32) -> Option<&'static str> {
    Some(match number {
        9 => "Q8_1",
        10 => "Q2_K",
        11 => "Q3_K",
        15 => "Q8_K",
        16 => "IQ2_XXS",
        17 => "IQ2_XS",
        18 => "IQ3_XXS",
        19 => "IQ1_S",
        20 => "IQ4_NL",
        21 => "IQ3_S",
        22 => "IQ2_S",
        23 => "IQ4_XS",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        29 => "IQ1_M",
        34 => "TQ1_0",
        35 => "TQ2_0",
        39 => "MXFP4",
        40 => "NVFP4",
        41 => "Q1_0",
        _ => return None,
    })
}

impl Kind {
    pub fn numbered(number: u32) -> Result<Kind, String> {
        let found = SUPPORTED.iter().find(|(own, ..)| *own == number);
        found.map(|&(.., kind)| kind).ok_or_else(|| {
            let name = name_of_unsupported(number).map_or(number.to_string(), String::from);
            let known = SUPPORTED.map(|(_, name, _)| name).join(", ");
            format!("type {name} is not supported, only {known}")
        })
    }

    /// The weights in a block, and its bytes. A float is a block by itself.
    pub fn block(self) -> [usize; 2] {
        match self {
            Kind::Float(dtype) => [1, dtype.size()],
            Kind::Quantised(layout) => [layout.weights(), layout.bytes],
        }
    }
}

/// Writes one field of the block that it is given.
pub(super) type Read = fn(&[u8], &mut [u8]);

/// How a quantised type's blocks map to the parts of a [`Format`].
pub(super) struct Layout {
    pub format: Format,
    /// Those of a block.
    pub bytes: usize,
    /// Gives a byte for each weight.
    pub codes: Read,
    /// The format's parts after the words.
    pub coefficients: &'static [Coefficient],
}

pub(super) struct Coefficient {
    pub name: &'static str,
    pub dtype: DType,
    /// How many a block has.
    pub count: usize,
    pub read: Read,
}

impl Coefficient {
    const fn half(name: &'static str, read: Read) -> Coefficient {
        Coefficient { name, dtype: F16, count: 1, read }
    }

    const fn bytes(name: &'static str, count: usize, read: Read) -> Coefficient {
        Coefficient { name, dtype: I8, count, read }
    }

    /// The one for the `group` of a block.
    fn value(&self, block: &[u8], group: usize) -> f32 {
        // Q6_K's scales are the longest field.
        let mut field = [0; 16];
        (self.read)(block, &mut field[..self.count * self.dtype.size()]);
        match self.dtype {
            F16 => f16::from_le_bytes([field[0], field[1]]).to_f32(),
            _ => f32::from(field[group].cast_signed()),
        }
    }
}

impl Layout {
    /// Those in a block.
    pub fn weights(&self) -> usize {
        self.format.superblock.unwrap_or(self.format.group)
    }

    /// The `weights` of one block, with the bits that [`Format::decode`] gives.
    pub fn decode(&self, block: &[u8], weights: &mut [f32]) {
        let Format { group, offset, .. } = self.format;
        let mut codes = [0; SUPERBLOCK];
        (self.codes)(block, &mut codes[..weights.len()]);
        let (own, factors) =
            self.coefficients.split_at(if offset == Offset::Centre { 1 } else { 2 });
        for (number, weights) in weights.chunks_mut(group).enumerate() {
            let coefficient = |part: usize| {
                let factor = factors.get(part).map_or(1.0, |factor| factor.value(block, number));
                factor * own[part].value(block, number)
            };
            let scale = coefficient(0);
            let (centre, minimum) = match offset {
                Offset::Centre => (f32::from(self.format.centre()), 0.0),
                _ => (0.0, coefficient(1)),
            };
            for (weight, &code) in weights.iter_mut().zip(&codes[number * group..]) {
                *weight = (f32::from(code) - centre) * scale - minimum;
            }
        }
    }
}

const SCALE: Coefficient = Coefficient::half("scales", copy::<0>);
/// ggml adds a base, and a format subtracts a minimum, so the sign is flipped.
const BASE: Coefficient =
    Coefficient::half("minimums", |block, own| own.copy_from_slice(&[block[2], block[3] ^ 0x80]));
const SIX_BIT_COEFFICIENTS: &[Coefficient] = &[
    Coefficient::bytes("scales", 8, |block, own| six_bits(&block[4..16], 0, own)),
    Coefficient::bytes("minimums", 8, |block, own| six_bits(&block[4..16], 1, own)),
    Coefficient::half("scale_factors", copy::<0>),
    Coefficient::half("minimum_factors", copy::<2>),
];

const Q4_0: Layout = Layout {
    format: Format::new(4, GROUP, Offset::Centre),
    bytes: 18,
    codes: |block, codes| add_bits::<4, 16>(&block[2..], 0, codes),
    coefficients: &[SCALE],
};

const Q4_1: Layout = Layout {
    format: Format::new(4, GROUP, Offset::Minimum),
    bytes: 20,
    codes: |block, codes| add_bits::<4, 16>(&block[4..], 0, codes),
    coefficients: &[SCALE, BASE],
};

const Q5_0: Layout = Layout {
    format: Format::new(5, GROUP, Offset::Centre),
    bytes: 22,
    codes: |block, codes| five_bits(&block[2..], codes),
    coefficients: &[SCALE],
};

const Q5_1: Layout = Layout {
    format: Format::new(5, GROUP, Offset::Minimum),
    bytes: 24,
    codes: |block, codes| five_bits(&block[4..], codes),
    coefficients: &[SCALE, BASE],
};

const Q8_0: Layout = Layout {
    format: Format::new(8, GROUP, Offset::Centre),
    bytes: 34,
    codes: |block, codes| {
        codes.iter_mut().zip(&block[2..]).for_each(|(code, byte)| *code = byte.wrapping_add(128))
    },
    coefficients: &[SCALE],
};

const Q4_K: Layout = Layout {
    format: in_superblocks(4, GROUP, Offset::Minimum),
    bytes: 144,
    codes: |block, codes| add_bits::<4, 32>(&block[16..], 0, codes),
    coefficients: SIX_BIT_COEFFICIENTS,
};

const Q5_K: Layout = Layout {
    format: in_superblocks(5, GROUP, Offset::Minimum),
    bytes: 176,
    codes: |block, codes| {
        add_bits::<4, 32>(&block[48..], 0, codes);
        add_bits::<1, 32>(&block[16..48], 4, codes);
    },
    coefficients: SIX_BIT_COEFFICIENTS,
};

const Q6_K: Layout = Layout {
    format: in_superblocks(6, 16, Offset::Centre),
    bytes: 210,
    codes: |block, codes| {
        add_bits::<4, 64>(&block[..128], 0, codes);
        add_bits::<2, 32>(&block[128..192], 4, codes);
    },
    coefficients: &[
        Coefficient::bytes("scales", 16, copy::<192>),
        Coefficient::half("scale_factors", copy::<208>),
    ],
};

const fn in_superblocks(bits: usize, group: usize, offset: Offset) -> Format {
    Format { bits, group, offset, superblock: Some(SUPERBLOCK) }
}

/// A field that starts at byte `START`, as it is.
fn copy<const START: usize>(block: &[u8], field: &mut [u8]) {
    field.copy_from_slice(&block[START..START + field.len()]);
}

/// Gives each code `WIDTH` bits of `field`, from its bit `lowest` up. A lowest of zero starts anew.
///
/// The field is in runs of `RUN` bytes. The lowest bits of a run's bytes belong to `RUN`
/// consecutive codes, the next bits to the next codes, and so on.
fn add_bits<const WIDTH: usize, const RUN: usize>(field: &[u8], lowest: u32, codes: &mut [u8]) {
    for (run, codes) in field.chunks_exact(RUN).zip(codes.chunks_exact_mut(RUN * 8 / WIDTH)) {
        for (number, codes) in codes.chunks_exact_mut(RUN).enumerate() {
            for (code, byte) in codes.iter_mut().zip(run) {
                let bits = (byte >> (number * WIDTH)) & ((1 << WIDTH) - 1);
                *code = (*code & ((1 << lowest) - 1)) | (bits << lowest);
            }
        }
    }
}

/// The codes in four bytes of fifth bits, and the nibbles after them.
fn five_bits(fields: &[u8], codes: &mut [u8]) {
    add_bits::<4, 16>(&fields[4..], 0, codes);
    add_bits::<1, 1>(&fields[..4], 4, codes);
}

/// The eight scales (`half` 0) or minimums (`half` 1) in a `field` of twelve bytes.
///
/// Each has four bytes, whose low six bits are its first four values. Their top bits are the top
/// bits of the other four, which have the rest in one half of each of the field's last four bytes.
fn six_bits(field: &[u8], half: usize, values: &mut [u8]) {
    for at in 0..4 {
        let own = field[4 * half + at];
        values[at] = own & 0x3f;
        values[at + 4] = ((own >> 6) << 4) | ((field[8 + at] >> (4 * half)) & 0xf);
    }
}
