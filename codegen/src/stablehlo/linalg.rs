//! The factorisation, the solve and the transforms that StableHLO has.

use super::function::Value;
use super::syntax::{TensorType, list};
use gradloom_ir::{Fourier, Linalg, Type};

/// `None` if StableHLO has no such op.
pub fn routine<'f>(op: Linalg, args: &[Value<'f>], ty: &Type) -> Option<Value<'f>> {
    let function = args[0].function;
    let [rows, columns] = [ty.rank() - 2, ty.rank() - 1];
    match op {
        Linalg::Cholesky if ty.shape[rows] == ty.shape[columns] => {
            let text = format!("stablehlo.cholesky {}, lower = true", args[0]);
            let factor = function.op(text, ty.clone());
            // It leaves the upper triangle to the implementation.
            let positions = ty.with_dtype(gradloom_ir::DType::I32);
            let [row, column] = [rows, columns].map(|axis| function.iota(&positions, axis));
            Some(column.compare("LE", row).select(factor, factor.like(0)))
        }
        Linalg::Solve => {
            let text = format!(
                "\"stablehlo.triangular_solve\"({}) {{left_side = true, lower = true, \
                 transpose_a = #stablehlo<transpose NO_TRANSPOSE>, unit_diagonal = false}}",
                list(args)
            );
            Some(function.typed_op(&text, args, [ty.clone()])[0])
        }
        _ => None,
    }
}

/// Both results. The complex values between have names, but no type in the IR.
pub fn fourier<'f>(op: Fourier, args: &[Value<'f>]) -> Vec<Value<'f>> {
    let function = args[0].function;
    let parts = Vec::from_iter(args.iter().map(|arg| arg.widened()));
    let from = parts[0].ty();
    let length = from.shape[from.rank() - 1];
    let to = from.with_length(from.rank() - 1, op.bins(length));
    if to.elements() == 0 {
        return vec![function.zeros(&to.with_dtype(args[0].dtype())); 2];
    }
    let complex = |ty: &Type| {
        let dtype = ty.dtype.to_string();
        TensorType(ty).to_string().replace(&dtype, &format!("complex<{dtype}>"))
    };
    let (signal, signal_type, kind) = match op {
        Fourier::Real => (parts[0], TensorType(&from).to_string(), "RFFT"),
        Fourier::Complex => {
            let text = format!("stablehlo.complex {} : {}", list(&parts), complex(&from));
            (function.spelled_out(text, from.clone()), complex(&from), "FFT")
        }
    };
    let text = format!(
        "stablehlo.fft {signal}, type = {kind}, length = [{length}] : ({signal_type}) -> {}",
        complex(&to)
    );
    let spectrum = function.spelled_out(text, to.clone());
    let part = |name: &str| {
        let text =
            format!("stablehlo.{name} {spectrum} : ({}) -> {}", complex(&to), TensorType(&to));
        function.spelled_out(text, to.clone()).convert(args[0].dtype())
    };
    vec![part("real"), part("imag")]
}
