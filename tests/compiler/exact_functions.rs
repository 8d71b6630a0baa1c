//! Under Exact, a GPU's float functions and casts give the interpreter's bits.

use super::{gpu, gpus, is_on_gpu};
use gradloom::DType::{BF16, Bool, F16, F32, I8, I32, I64, U8, U32};
use gradloom::suite::{Coverage, check_functions};
use gradloom::{DType, Device, Limits, Numerics, Tensor, trace};

/// Every dtype that a GPU holds.
const DTYPES: [DType; 9] = [F32, F16, BF16, I64, I32, U32, I8, U8, Bool];

fn assert_functions_exact(limits: Limits) {
    let device = gpu().limits(limits).open().unwrap();
    let tallies = check_functions(&device, &[], Coverage::Sample, 2, |_, _| ()).unwrap();
    assert_eq!(tallies.len(), 32);
    for tally in tallies {
        assert!(tally.link.starts_with("gpu"), "{tally}");
        assert!(tally.checked > 100_000 && tally.wrong == 0, "{tally}");
    }
}

#[test]
fn functions_give_the_interpreters_bits() {
    assert_functions_exact(Limits::Adapter);
}

#[test]
fn functions_give_the_interpreters_bits_without_a_fused_fma() {
    assert_functions_exact(Limits::WebGpu);
}

#[test]
fn functions_are_picked_by_their_whole_names() {
    let check = |names: &[&str]| {
        let names = Vec::from_iter(names.iter().map(|&name| name.to_owned()));
        check_functions(&Device::reference(), &names, Coverage::Sample, 1, |_, _| ())
    };
    let tallies = check(&["div", "sin"]).unwrap();
    let found = Vec::from_iter(tallies.iter().map(|tally| (tally.name, tally.wrong)));
    assert_eq!(found, [("sin", 0), ("div", 0)]);
    let error = check(&["sine"]).err().unwrap().to_string();
    assert!(error.starts_with("there is no function \"sine\", only neg, abs"), "{error}");
}

/// Operands at which casts round, saturate or wrap.
fn cast_operands(dtype: DType) -> Tensor {
    let around = |centre: u64| [centre.wrapping_sub(1), centre, centre.wrapping_add(1)];
    let patterns: Vec<u64> = match dtype {
        // Every sign and exponent, at and beside the ties of both half types.
        F32 => {
            let ties = |top: u64| [0, 0x1000, 0x3000, 0x8000, 0xf000].map(|low| (top << 16) | low);
            let tops = (0..1 << 16).filter(|top| matches!(top & 0x7f, 0 | 1 | 0x20 | 0x40 | 0x7f));
            tops.flat_map(ties).flat_map(around).collect()
        }
        F16 | BF16 => (0..1 << 16).collect(),
        Bool => vec![0, 1, 1, 0],
        I8 | U8 => (0..256).collect(),
        // Two bits at every distance make the ties of every float type, and a third an odd one.
        _ => {
            let width = 8 * dtype.size() as u32;
            let pairs = (0..width).flat_map(|high| (0..=high).map(move |low| (high, low)));
            let ties = pairs.flat_map(|(high, low)| [1, 3].map(|bits| (1 << high) | (bits << low)));
            ties.flat_map(around).flat_map(|bits| [bits, bits.wrapping_neg()]).collect()
        }
    };
    let bytes = patterns.iter().flat_map(|bits| bits.to_le_bytes().into_iter().take(dtype.size()));
    Tensor::from_bytes(dtype, [patterns.len()], &Vec::from_iter(bytes)).unwrap()
}

#[test]
fn casts_between_all_dtypes_give_the_interpreters_bits() {
    let devices = gpus();
    for from in DTYPES {
        let x = cast_operands(from);
        let graph = trace(|t| {
            let x = t.input("x", from, x.shape());
            DTYPES.iter().for_each(|&to| t.output(&to.to_string(), x.cast(to)));
        })
        .unwrap();
        let compile = |device: &Device| graph.compile(device, Numerics::Exact).unwrap();
        let expected = compile(&Device::reference()).run([("x", &x)]).unwrap();
        for device in &devices {
            let program = compile(device);
            assert!(!is_on_gpu(&program.plan()).contains(&false), "{}", program.plan());
            for (to, got) in program.run([("x", &x)]).unwrap().iter() {
                let size = got.dtype().size();
                let got = got.to_bytes().unwrap();
                let wanted = expected.get(to).unwrap().to_bytes().unwrap();
                let wrong = got.chunks(size).zip(wanted.chunks(size)).position(|(a, b)| a != b);
                assert_eq!(wrong, None, "from {from} to {to} on {device}");
            }
        }
    }
}
