//! What a device can do at best, measured on the spot.

use crate::tune::WARM_UP;
use crate::{DType, Device, Kernel, Numerics, Result, Tensor, Tracer, Value, trace};
use gradloom_ir::{Array, Type};
use std::time::Duration;

/// A ceiling is measured on work that takes at least this long, unless that would be too large.
const LONG_ENOUGH: Duration = Duration::from_millis(1);

/// The bytes a second of a copy, and the flops a second of a large f32 product: on the GPU, or on
/// the host if the device has none.
pub async fn ceilings(device: &Device) -> Result<Option<[f64; 2]>> {
    let copy = ceiling(device, 8192, |x| x, |kernel| kernel.traffic() as f64).await?;
    Ok(copy.zip(ceiling(device, 4096, |x| x.matmul(x), Kernel::flops).await?).map(Into::into))
}

/// The rate at which `function` of a square matrix gets its `amount` done, at the first size that
/// takes long enough.
///
/// There is none if the chain keeps that work off the GPU.
async fn ceiling(
    device: &Device,
    largest: usize,
    function: fn(Value<'_>) -> Value<'_>,
    amount: fn(&Kernel) -> f64,
) -> Result<Option<f64>> {
    let mut rate = None;
    for side in [512, largest / 2, largest] {
        let graph =
            trace(|t: &Tracer| t.output("y", function(t.input("x", DType::F32, [side; 2]))))?;
        let program = graph.compile_async(device, Numerics::default()).await?;
        let x = device.upload(&square(side)?)?;
        let compiled = program.compiled_plan(&[&x]).await?;
        if device.has_gpu() && !compiled.plan.kernels.iter().all(Kernel::is_on_gpu) {
            continue;
        }
        let profile =
            program.times(&[&x], if side > 512 { WARM_UP } else { Duration::ZERO }).await?;
        let time: Duration = profile.kernels().map(|(_, time)| time).sum();
        rate = (!time.is_zero())
            .then(|| profile.plan.kernels.iter().map(amount).sum::<f64>() / time.as_secs_f64());
        if time >= LONG_ENOUGH {
            break;
        }
    }
    Ok(rate)
}

/// Numbers from -1 to 1. They repeat, so that the host need not hold them all.
fn square(side: usize) -> Result<Tensor> {
    let period: Vec<f32> = Tensor::uniform([65_521], -1.0..1.0, 0)?.to_vec()?;
    Tensor::in_pieces(DType::F32, &[side; 2], move |range| {
        let fill = |piece: &mut [f32]| {
            piece.iter_mut().zip(range.clone()).for_each(|(x, at)| *x = period[at % period.len()])
        };
        Ok(Array::build(Type::new(DType::F32, &[range.len()]), fill))
    })
}
