//! Loading linear layers with 4-bit weights, as GPTQ (Frantar et al., 2023) and AutoRound (Cheng et
//! al., 2024) store them.
//!
//! A weight is `(integer - zero) * scale`, and a group of inputs shares a zero point and a scale.
//! `qweight` and `qzeros` pack eight integers into each 32-bit word. The weights stay packed, and
//! the zero points are unpacked to bytes. Under activation order, `g_idx` gives the group of each
//! input. The rows are then sorted by group as they load, and the layer permutes its input to
//! match.

use super::loader::{DEVIATION, Loader};
use crate::DType::{F16, I32, U8};
use crate::nn::{Linear, Packed};
use crate::trace::require;
use crate::{Result, Tensor};
use gradloom_ir::{Array, Format, Offset, Type};
use serde::Deserialize;
use serde_json::Value as Json;
use std::collections::BTreeMap;

/// The weights in a word.
const NIBBLES: usize = 8;
/// A one in each of them.
const ONES: u32 = 0x1111_1111;

/// A config's `quantization_config`.
#[derive(Deserialize)]
pub(super) struct Settings {
    quant_method: Option<String>,
    checkpoint_format: Option<String>,
    format: Option<String>,
    packing_format: Option<String>,
    /// What older releases of AutoRound call `packing_format`.
    backend: Option<String>,
    is_marlin_format: Option<bool>,
    rotation_config: Option<Json>,
    hadamard_config: Option<Json>,
    spinquant_config: Option<Json>,
    desc_act: Option<bool>,
    static_groups: Option<bool>,
    lm_head: Option<bool>,
    /// Its `quantizer` names the programs that wrote the checkpoint.
    meta: Option<Json>,
    #[serde(flatten)]
    scheme: Scheme,
    /// Layers with schemes of their own, by name or pattern: AutoRound's, and GPTQModel's.
    extra_config: Option<BTreeMap<String, Scheme>>,
    dynamic: Option<BTreeMap<String, Scheme>>,
}

#[derive(Deserialize)]
struct Scheme {
    bits: Option<f64>,
    group_size: Option<i64>,
    data_type: Option<String>,
    act_bits: Option<u32>,
}

impl Scheme {
    fn check(&self) -> Result<(), String> {
        let bits = self.bits.unwrap_or(4.0);
        let kind = self.data_type.as_deref().unwrap_or("int");
        require!(bits == 4.0, "quantisation to {bits} bits is not supported, only to 4");
        require!(
            matches!(kind, "int" | "int_sym" | "int_asym"),
            "data_type {kind:?} is not supported, only \"int\""
        );
        require!(
            self.act_bits.is_none_or(|bits| bits >= 16),
            "quantised activations (act_bits) are not supported"
        );
        require!(
            self.group_size.is_none_or(|size| size > 0 || size == -1),
            "group_size must be positive, or -1"
        );
        Ok(())
    }

    /// The inputs that share a scale.
    fn group(&self) -> Option<usize> {
        self.group_size.map(|size| usize::try_from(size).unwrap_or(usize::MAX))
    }
}

/// How a word holds eight zero points.
#[derive(Clone, Copy, PartialEq)]
enum Zeros {
    AsTheyAre,
    /// Each is one less, modulo 16.
    EachLowered,
    /// [`ONES`] was subtracted from the whole word, so a zero point of 0 borrowed from the next.
    WordLowered,
}

impl Zeros {
    /// The zero point at a position of a stored word.
    fn read(self, word: u32, at: usize) -> u32 {
        match self {
            Zeros::AsTheyAre => nibble(word, at),
            Zeros::EachLowered => (nibble(word, at) + 1) & 0xf,
            Zeros::WordLowered => nibble(word.wrapping_add(ONES), at),
        }
    }
}

/// How the quantised layers of a model are stored.
pub(super) struct Quantisation {
    zeros: Zeros,
    group: usize,
    /// The groups of layers that have their own, by name or pattern.
    exceptions: BTreeMap<String, usize>,
    /// Whether only `g_idx` can say which group an input is in.
    is_shuffled: bool,
    /// Whether a seeded model's language head is quantised too.
    pub has_head: bool,
}

impl Quantisation {
    pub fn new(settings: Settings) -> Result<Quantisation, String> {
        let format = match &*settings.quant_method.as_deref().unwrap_or("").to_lowercase() {
            "gptq" if settings.is_marlin_format == Some(true) => "marlin".into(),
            "gptq" => settings.checkpoint_format.or(settings.format).unwrap_or("gptq".into()),
            "auto-round" | "intel/auto-round" => {
                let old = settings.backend.filter(|backend| backend != "auto");
                settings.packing_format.or(old).unwrap_or("auto_round:auto_gptq".into())
            }
            other => {
                return Err(format!(
                    "quant_method {other:?} is not supported, only \"gptq\" and \"auto-round\""
                ));
            }
        };
        let writers = settings.meta.unwrap_or_default()["quantizer"].to_string().to_lowercase();
        let zeros = match &*format.to_lowercase() {
            "gptq" if writers.contains("gptqmodel") => Zeros::WordLowered,
            "gptq" | "auto_round:auto_gptq" | "auto_round:gptq" => Zeros::EachLowered,
            "gptq_v2" | "auto_round" | "auto_round:gptqmodel" => Zeros::AsTheyAre,
            _ => {
                return Err(format!("the packing format {format:?} is not supported, only GPTQ's"));
            }
        };
        let is_rotated = settings
            .rotation_config
            .or(settings.hadamard_config)
            .or(settings.spinquant_config)
            .is_some();
        require!(
            !is_rotated,
            "rotated weights (rotation_config, hadamard_config, spinquant_config) are not \
             supported"
        );
        settings.scheme.check()?;
        let mut exceptions = BTreeMap::new();
        let layers = settings.extra_config.into_iter().chain(settings.dynamic).flatten();
        for (name, scheme) in
            layers.filter(|(_, scheme)| scheme.bits.is_none_or(|bits| bits < 16.0))
        {
            scheme.check().map_err(|cause| format!("for {name:?}, {cause}"))?;
            exceptions.extend(scheme.group().map(|group| (name, group)));
        }
        let group = settings.scheme.group().unwrap_or(128);
        let has_head = settings.lm_head == Some(true);
        let is_shuffled = settings.desc_act == Some(true) && settings.static_groups != Some(true);
        Ok(Quantisation { zeros, group, exceptions, is_shuffled, has_head })
    }

    /// Patterns are in Python's dialect, so a layer that no name matches gets the group that fits
    /// its scales.
    fn group(&self, layer: &Loader<'_>, inputs: usize) -> usize {
        let scales = layer.stored("scales");
        let fits = |group: &&usize| {
            scales.iter().all(|scales| scales.shape().first() == Some(&inputs.div_ceil(**group)))
        };
        let own = self.exceptions.get(layer.name("").trim_end_matches('.'));
        let group =
            own.or_else(|| [&self.group].into_iter().chain(self.exceptions.values()).find(fits));
        inputs.min(*group.unwrap_or(&self.group)).max(1)
    }
}

/// A linear layer with no bias, whose matrix stays packed.
pub(super) fn linear(
    layer: &Loader<'_>,
    quantisation: &Quantisation,
    inputs: usize,
    outputs: usize,
) -> Result<Linear> {
    let group = quantisation.group(layer, inputs);
    let offset = i32::from(quantisation.zeros != Zeros::AsTheyAre);
    let rows = [inputs.div_ceil(NIBBLES), outputs];
    let groups = [inputs.div_ceil(group), outputs];
    let packed = [groups[0], outputs.div_ceil(NIBBLES)];
    // Seeded nibbles are even over 0..16, with a deviation of 4.6, and their zero points are 7 or
    // 8.
    let unit = DEVIATION as f32 / 4.6;
    let middle = move |seed| {
        let choices = Tensor::integers(packed, 0..i32::MAX, seed)?.to_vec::<i32>()?;
        let least = 0x1111_1111 * (7 - offset);
        Tensor::new(
            &Vec::from_iter(choices.iter().map(|bits| least.wrapping_add(bits & 0x1111_1111))),
            packed,
        )
    };
    let scale = move |seed| Tensor::uniform(groups, unit * 0.5..unit * 1.5, seed)?.cast(F16);
    let mut words = layer.tensor("qweight", I32, &rows, move |seed| {
        Tensor::integers(rows, i32::MIN..i32::MAX, seed)
    })?;
    let zeros =
        unpacked(layer.tensor("qzeros", I32, &packed, middle)?, outputs, quantisation.zeros)?;
    let scales = layer.tensor("scales", F16, &groups, scale)?;
    if quantisation.is_shuffled && group < inputs && layer.has("qweight") && !layer.has("g_idx") {
        layer.complain(format!(
            "tensor {:?} is missing, and desc_act needs it",
            layer.name("g_idx")
        ))?;
    }
    let order = match order(layer, inputs, group)? {
        Some(order) => {
            let indices = layer.keep("order", Tensor::new(&order, [inputs])?, false)?;
            words = reordered(words, order)?;
            Some(indices)
        }
        None => None,
    };
    let words = layer.keep("qweight", words, false)?;
    let scales = layer.keep("scales", scales, false)?;
    let zeros = layer.keep("zeros", zeros, false)?;
    let format = Format::new(4, group, Offset::Zero);
    Ok(Linear::from_packed(Packed { format, parts: vec![words, scales, zeros], order }))
}

fn nibble(word: u32, at: usize) -> u32 {
    word >> (at % NIBBLES * 4) & 0xf
}

/// A byte for each zero point.
fn unpacked(words: Tensor, outputs: usize, form: Zeros) -> Result<Tensor> {
    let ty = Type::new(U8, &[words.shape()[0], outputs]);
    Tensor::deferred(ty.dtype, &ty.shape.clone(), move || {
        let words = words.passing_array()?;
        let width = outputs.div_ceil(NIBBLES);
        Ok(Array::build(ty.clone(), |zeros: &mut [u8]| {
            let words = words.view();
            for (at, zero) in zeros.iter_mut().enumerate() {
                let row = at / outputs;
                let column = at % outputs;
                *zero = form.read(words[row * width + column / NIBBLES], column) as u8;
            }
        }))
    })
}

/// The inputs sorted by their groups, unless they are so already.
fn order(layer: &Loader<'_>, inputs: usize, group: usize) -> Result<Option<Vec<i32>>> {
    if !layer.has("g_idx") {
        return Ok(None);
    }
    let regular = move || (0..inputs).map(move |input| (input / group) as i32);
    let groups = layer.tensor("g_idx", I32, &[inputs], move |_| {
        Tensor::new(&Vec::from_iter(regular()), [inputs])
    })?;
    let groups = groups.to_vec::<i32>()?;
    let mut order = Vec::from_iter(0..inputs as i32);
    order.sort_by_key(|&input| groups[input as usize]);
    if !order.iter().map(|&input| groups[input as usize]).eq(regular()) {
        layer.complain(format!(
            "tensor {:?} does not put {group} inputs in each group",
            layer.name("g_idx")
        ))?;
    }
    Ok((!order.is_sorted()).then_some(order))
}

/// The words with their rows of nibbles in `order`.
fn reordered(words: Tensor, order: Vec<i32>) -> Result<Tensor> {
    Tensor::deferred(I32, &words.ty().shape.clone(), move || {
        let old = words.passing_array()?;
        let width = words.shape()[1];
        Ok(Array::build(words.ty().clone(), |new: &mut [u32]| {
            for (to, from) in order.iter().map(|&from| from as usize).enumerate() {
                let new = &mut new[to / NIBBLES * width..][..width];
                let old = &old.view()[from / NIBBLES * width..];
                new.iter_mut()
                    .zip(old)
                    .for_each(|(new, &old)| *new |= nibble(old, from) << (to % NIBBLES * 4));
            }
        }))
    })
}
