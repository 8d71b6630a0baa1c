//! Elements in buffers, which are laid out as on the host. What WGSL cannot address is packed into
//! words.

use super::Evaluator;
use super::casts::{narrow, word_kind};
use crate::Slot;
use crate::shader::{F32, Index, Kind, LONG, Memory, Place, U32, Val, vector, vectorised};
use gradloom_ir::{DType, Id};

impl<'s> Evaluator<'s> {
    /// An element of a buffer that the kernel does not change.
    pub fn load(&self, slot: Slot, dtype: DType, at: Index<'s>) -> Val<'s> {
        self.fetch(slot, dtype, at, |memory, at| memory.load(at))
    }

    /// What an element of a buffer holds now.
    pub fn read(&self, slot: Slot, dtype: DType, at: Index<'s>) -> Val<'s> {
        self.fetch(slot, dtype, at, |memory, at| memory.read("old", at))
    }

    fn fetch(
        &self,
        slot: Slot,
        dtype: DType,
        at: Index<'s>,
        get: impl Fn(Memory<'s>, Index<'s>) -> Val<'s>,
    ) -> Val<'s> {
        let shader = self.shader;
        let (memory, per_word) = self.memory(slot, dtype);
        if dtype == DType::I64 {
            return shader.construct(LONG, &[get(memory, at * 2), get(memory, at * 2 + 1)]);
        }
        if per_word == 1 {
            return get(memory, at).convert(word_kind(self.shader, dtype));
        }
        let bits = get(memory, at / per_word) >> (at % per_word * (32 / per_word)).val();
        match dtype {
            DType::F16 if shader.is_exact => bits.library("exact_decode_f16", &[]),
            DType::F16 => shader.library("decode_f16", F32, &[bits]),
            DType::BF16 => (bits << shader.word(16)).bitcast(shader.float_kind()),
            DType::Bool => !narrow(bits, DType::U8).is(0),
            DType::U32 => bits & shader.word(0xffff),
            _ => narrow(bits.convert(word_kind(self.shader, dtype)), dtype),
        }
    }

    /// Stores a value at each place that is inside. Four neighbours go as one.
    pub fn store(&self, slot: Slot, dtype: DType, places: &[Place<'s>], values: &[Val<'s>]) {
        if places.len() > 4 {
            return places
                .chunks(4)
                .zip(values.chunks(4))
                .for_each(|(places, values)| self.store(slot, dtype, places, values));
        }
        let shader = self.shader;
        let (memory, per_word) = self.memory(slot, dtype);
        let encoded: Vec<Val<'s>> = values.iter().map(|&value| self.encode(value, dtype)).collect();
        let first = places[0];
        let bits = 32 / per_word;
        let follows = |(lane, place): (usize, &Place<'s>)| {
            place.at == first.at + lane && place.inside == first.inside
        };
        if places.len() == 4 && first.at.is_multiple_of(4) && places.iter().enumerate().all(follows)
        {
            return shader.when(first.inside, || match dtype {
                DType::I64 => encoded.chunks(2).enumerate().for_each(|(half, pair)| {
                    let words = [0, 1, 2, 3].map(|word| pair[word / 2].lane(word % 2));
                    memory.store(first.at / 2 + half, shader.construct(Kind::U32.wide(4), &words));
                }),
                _ if per_word == 1 => memory.store(first.at / 4, vector(&encoded)),
                _ => vectorised(&encoded).chunks(per_word).enumerate().for_each(|(word, parts)| {
                    let joined = (1..per_word).fold(parts[0], |low, part| {
                        low | parts[part] << shader.word((part * bits) as u32)
                    });
                    memory.store(first.at / per_word + word, joined);
                }),
            });
        }
        for (&Place { at, inside }, value) in places.iter().zip(encoded) {
            shader.when(inside, || match dtype {
                DType::I64 => (0..2).for_each(|word| memory.store(at * 2 + word, value.lane(word))),
                _ if per_word == 1 => memory.store(at, value),
                _ => {
                    let shift = (at % per_word * bits).val();
                    memory.store_bits(
                        at / per_word,
                        shader.word((1 << bits) - 1) << shift,
                        value << shift,
                    );
                }
            });
        }
    }

    /// The buffer, and how many elements share one of its scalars.
    fn memory(&self, slot: Slot, dtype: DType) -> (Memory<'s>, usize) {
        // A half that is only moved is a word in registers alone.
        let region = self.job.region;
        let size = match (dtype, slot) {
            (DType::U32, Slot::Input(position)) => region[Id::new(position)].ty.dtype.size(),
            (DType::U32, Slot::Output(position)) => {
                region[region.outputs[position].value].ty.dtype.size()
            }
            _ => dtype.size(),
        };
        let (kind, per_word) = match size {
            _ if dtype == DType::F16 && self.has_native_f16() => (Kind::F16, 1),
            size @ (1 | 2) => (Kind::U32, 4 / size),
            _ => (word_kind(self.shader, dtype), 1),
        };
        (self.shader.storage(slot, kind), per_word)
    }

    /// Whether the device converts f16s. It may flush them or change a NaN, so not in exact shaders.
    fn has_native_f16(&self) -> bool {
        self.job.target.f16 && !self.shader.is_exact
    }

    fn encode(&self, value: Val<'s>, dtype: DType) -> Val<'s> {
        match dtype {
            DType::F16 if self.has_native_f16() => value.convert(Kind::F16),
            DType::F16 if self.shader.is_exact => value.library("exact_encode_f16", &[]),
            DType::F16 => self.shader.library("encode_f16", U32, &[value]),
            DType::BF16 => value.bitcast(Kind::U32) >> self.shader.word(16),
            DType::I8 | DType::Bool => narrow(value.convert(Kind::U32), DType::U8),
            _ => value,
        }
    }
}
