//! The table. Its rows are the arms of a `match` on `Op`, so a new op does not compile until it has
//! one.

use super::Case;
use crate::language::support::tensor;
use gradloom::Interpolation::{Cubic, Linear, Nearest};
use gradloom::fft::{fft, ifft, irfft, rfft};
use gradloom::{Attention, Combine, Conv, DType, Graph, Keep, Pool, Steps, Tracer, Value, Wgsl};
use gradloom_ir::Elementwise::{Binary, Cast, Compare, Select, Threefry, Unary};
use gradloom_ir::Op::{self, *};
use gradloom_ir::{
    Binary as B, Composite as C, Control as K, Fourier as F, Linalg as L, Mode, Reduction as R,
    Unary as U,
};
use std::ops::Range;

const ANY: Range<f64> = -2.0..2.0;
const ZERO: Range<f64> = 0.0..0.0;
const UNIT: Range<f64> = -0.9..0.9;
const SMALL: Range<f64> = -0.1..0.1;
const POSITIVE: Range<f64> = 0.3..2.5;
const ABOVE_ONE: Range<f64> = 1.3..3.0;

macro_rules! table {
    (
        $t:ident;
        without_derivative: $others:pat,
        $($op:pat => { $($name:ident($($x:ident $shape:tt $($range:ident)?),+) = $y:expr;)+ })*
    ) => {
        pub(super) fn all() -> Vec<Case> {
            let _is_exhaustive = |op: &Op| match op { $others => {} $($op => {})* };
            vec![$($(Case {
                name: stringify!($name),
                is_its_op: |op| matches!(op, $op),
                operands: vec![$((&$shape, table!(@range $($range)?))),+],
                function: |$t, operands| {
                    let (_, &[$($x),+]) = ($t, operands) else {
                        unreachable!("each operand has a shape")
                    };
                    $y
                },
            },)+)*]
        }
    };
    (@range) => { ANY };
    (@range $range:ident) => { $range };
}

table! {
    t;
    without_derivative:
        Input(..) | Parameter(..) | Constant(_) | Fill(..) | Iota(_) | Page { .. }
        | Result(..) | Pullback(_) | Assert(_) | Watch(_)
        | Map(Unary(U::Not) | Binary(B::And | B::Or | B::Xor | B::Shl | B::Shr) | Compare(_)),

    Map(Unary(U::Neg)) => { neg(x [6]) = -x; }
    Map(Unary(U::Abs)) => { abs(x [6]) = x.abs(); }
    Map(Unary(U::Sign)) => { sign(x [6]) = x.sign() * x; }
    Map(Unary(U::Relu)) => { relu(x [6]) = x.relu(); }
    Map(Unary(U::Floor)) => { floor(x [6]) = x.floor() * x; }
    Map(Unary(U::Ceil)) => { ceil(x [6]) = x.ceil() * x; }
    Map(Unary(U::Round)) => { round(x [6]) = x.round() * x; }
    Map(Unary(U::Sqrt)) => { sqrt(x [6] POSITIVE) = x.sqrt(); }
    Map(Unary(U::Exp)) => { exp(x [6]) = x.exp(); }
    Map(Unary(U::Expm1)) => { expm1(x [6]) = x.expm1(); }
    Map(Unary(U::Log)) => { log(x [6] POSITIVE) = x.log(); }
    Map(Unary(U::Log1p)) => {
        log1p(x [6] UNIT) = x.log1p();
        softplus(x [6]) = x.softplus();
    }
    Map(Unary(U::Sin)) => { sin(x [6]) = x.sin(); }
    Map(Unary(U::Cos)) => { cos(x [6]) = x.cos(); }
    Map(Unary(U::Tan)) => { tan(x [6] UNIT) = x.tan(); }
    Map(Unary(U::Asin)) => { asin(x [6] UNIT) = x.asin(); }
    Map(Unary(U::Acos)) => { acos(x [6] UNIT) = x.acos(); }
    Map(Unary(U::Atan)) => { atan(x [6]) = x.atan(); }
    Map(Unary(U::Sinh)) => { sinh(x [6]) = x.sinh(); }
    Map(Unary(U::Cosh)) => { cosh(x [6]) = x.cosh(); }
    Map(Unary(U::Tanh)) => { tanh(x [6]) = x.tanh(); }
    Map(Unary(U::Asinh)) => { asinh(x [6]) = x.asinh(); }
    Map(Unary(U::Acosh)) => { acosh(x [6] ABOVE_ONE) = x.acosh(); }
    Map(Unary(U::Atanh)) => { atanh(x [6] UNIT) = x.atanh(); }
    Map(Unary(U::Erf)) => { erf(x [6]) = x.erf(); }
    Map(Unary(U::Sigmoid)) => {
        sigmoid(x [6]) = x.sigmoid();
        silu(x [6]) = x.silu();
    }

    Map(Binary(B::Add)) => { add(a [2, 3], b [3]) = a + b; }
    Map(Binary(B::Sub)) => { sub(a [2, 1], b [1, 3]) = a - b; }
    Map(Binary(B::Mul)) => {
        mul(a [2, 3], b []) = a * b;
        square(x [6]) = x * x;
    }
    Map(Binary(B::Div)) => { div(a [2, 3], b [3] POSITIVE) = a / b; }
    Map(Binary(B::Rem)) => { rem(a [2, 3], b [3] POSITIVE) = a * 2.7 % b; }
    Map(Binary(B::Pow)) => {
        pow(a [2, 3] POSITIVE, b [3]) = a.pow(b);
        cube(x [6]) = x.pow(3.0);
    }
    Map(Binary(B::Max)) => {
        maximum(a [2, 3], b [3]) = a.maximum(b);
        clamp(x [8], low [] UNIT, high [] POSITIVE) = x.clamp(low, high);
    }
    Map(Binary(B::Min)) => { minimum(a [2, 3], b [3]) = a.minimum(b); }
    Map(Select) => { select(a [2, 3], b [3]) = a.less(b).select(a, b * 2.0); }
    Map(Cast(_)) => { cast(x [6]) = x.cast(DType::F32).cast(x.dtype()); }
    Map(Threefry) => { dropout(x [3, 4]) = x.dropout(&tensor(&[7u32, 9], &[2]), 0.25); }

    Reshape(_) => { reshape(x [2, 6]) = x.reshape([3, 2, 2]).flatten(1).unsqueeze(0); }
    Transpose(_) => { permute(x [2, 3, 4]) = x.permute([2, 0, 1]); }
    Broadcast(_) => {
        broadcast(x [3, 1]) = x.broadcast([2, 3, 4]);
        tile_and_repeat(x [2, 3]) = x.tile(0, 2).repeat(1, 3);
    }
    Slice(_) => {
        slice(x [3, 7]) = x.slice(1, 1..).step_by(1, 2).at(0, -1);
        split(x [2, 6]) = { let [a, _, c] = x.split(1); a * c };
        overlapping_slices(x [7]) = x.slice(0, 1..) * x.slice(0, ..6);
        diagonal(x [3, 3]) = t.einsum("ii->i", &[x]);
    }
    Reverse(_) => { flip(x [2, 3]) = x.flip(1); }
    Pad(..) => { pad(x [2, 3]) = x.pad(1, 2, 1, 1.5); }
    Concat(_) => {
        cumprod(x [5]) = x.cumprod(0);
        cummax(x [2, 6]) = x.cummax(1);
        log_cumsum_exp(x [5, 2]) = x.log_cumsum_exp(0);
        grid_sample(image [1, 2, 2, 3], places [1, 2, 2] SMALL) =
            image.grid_sample(places + 0.25, gradloom::Grid::new().interpolation(Cubic));
        concat(a [2, 3], b [2, 1]) = t.concat(&[a, b, a], 1);
        pad_with_a_value(x [2, 3], value []) = x.pad(0, 1, 2, value);
        scan(start [3], xs [4, 3], w [3, 3]) = {
            let (last, all) =
                t.scan(start, xs, |state, x| ((state.matmul(w) + x).tanh(), state * x));
            all + last
        };
    }
    Control(K::Scan(..)) => {
        for_loop(start [3], xs [3, 3], w [3, 3] UNIT) = {
            let (last, all) = t.for_loop(Steps::new(3).reversed(), start, xs, |state, x| {
                ((state.matmul(w) + x).tanh(), state * x)
            });
            all + last
        };
        nested_loops(start [2], rate [] UNIT) = {
            let steps = Steps::new(5).checkpointed();
            t.for_loop(steps, start, (), |x, ()| {
                (t.for_loop(2, x, (), |y, ()| ((y * rate).sin() + x, ())).0 * 0.5, x)
            }).1
        };
    }
    Control(K::While(..)) => {
        while_loop(start [2] POSITIVE, rate [] ABOVE_ONE) =
            t.while_loop(Some(6), start, |x| x.sum(..).less(9.0), |x| x * rate + x.sin() * 0.1);
    }
    Control(K::Cond(_)) => {
        cond(a [4], b [4]) = t.cond(a.at(0, 0).less(b.at(0, 1)), || a.sin() * b, || a * a);
    }
    Unfold(_) => {
        conv_1d(x [2, 2, 7], w [3, 2, 2]) =
            x.conv(w, Conv::new().stride([2]).dilation([3]).uneven_padding([2], [1]));
        conv_2d(x [1, 4, 4, 3], w [4, 2, 2, 2]) =
            x.conv(w, Conv::new().stride([2, 1]).padding([1]).groups(2));
        conv_3d(x [1, 1, 3, 3, 3], w [2, 1, 2, 1, 2]) = x.conv(w, Conv::new().dilation([1, 1, 2]));
        max_pool(x [2, 5, 4]) = x.max_pool(Pool::new([3, 2]).stride([2, 1]).padding([1, 0]));
        average_pool(x [2, 5, 4]) = x.average_pool(Pool::new([2, 3]).padding([0, 1]).ceil());
    }
    Fold(..) => {
        conv_transpose_1d(x [2, 2, 3], w [2, 3, 3]) =
            x.conv_transpose(w, Conv::new().stride([2]).output_padding([1]));
        conv_transpose_2d(x [1, 2, 2, 3], w [2, 2, 2, 2]) =
            x.conv_transpose(w, Conv::new().dilation([2, 1]).padding([1, 0]).groups(2));
    }

    Reduce(R::Sum, _) => {
        sum(x [2, 3, 4]) = x.sum([0, 2]);
        mean(x [2, 3]) = x.mean(Keep(-1));
        variance(x [4, 3]) = x.variance(0);
    }
    Reduce(R::Product, _) => {
        product(x [3, 2, 3]) = x.product([0, 2]);
        product_of_zeros(x [2, 3], one [1, 1] ZERO, two [1, 2] ZERO) = {
            let last = t.concat(&[one.pad(1, 0, 1, 1.5), two], 0);
            t.concat(&[x, last], 1).product(1) + 1.0
        };
    }
    Reduce(R::Max, _) => { max(x [2, 3, 4]) = x.max([0, 2]); }
    Reduce(R::Min, _) => { min(x [2, 3]) = x.min(..); }
    StopGradient => { log_sum_exp(x [3, 4]) = x.log_sum_exp(1); }
    CumSum(_) => { cumsum(x [4, 3]) = x.cumsum(0); }
    Dot(_) => {
        matmul(a [2, 1, 2, 3], b [2, 3, 2]) = a.matmul(b);
        matvec(a [2, 3], b [3]) = a.matmul(b);
        linear(x [2, 2, 3], w [4, 3]) = x.linear(w);
        gram(x [3, 2]) = x.matmul(x.transpose(0, 1));
        einsum(a [2, 3], b [3, 2, 2], c [2, 2]) = t.einsum("ij,jkl,li->ki", &[a, b, c]);
    }

    Gather(_) => {
        take(x [4, 3]) = x.take(0, &tensor(&[1, 1, -1, 9], &[2, 2]));
        gather(x [2, 4]) = x.gather(1, places(t));
        resize_nearest(x [2, 3]) = x.resize([3, 5], Nearest);
        resize_linear(x [3, 4]) = x.resize([5, 3], Linear);
        resize_cubic(x [2, 4]) = x.resize([7], Cubic);
    }
    Scatter(_, None) => {
        scatter_replace(x [2, 4], updates [2, 5]) =
            x.scatter(1, places(t), updates, Combine::Replace);
        put(x [4, 2], updates [3, 2]) =
            x.put(0, &tensor(&[2, 0, 2], &[3]), updates, Combine::Replace);
    }
    Scatter(_, Some(R::Sum)) => {
        segment_sum(x [4, 2]) = x.segment_sum(&tensor(&[2, -1, 0, 2], &[4]), 3);
        scatter_add(x [2, 4], updates [2, 5]) = x.scatter(1, places(t), updates, Combine::Add);
    }
    Scatter(_, Some(R::Product)) => {
        scatter_multiply(x [2, 4], updates [2, 5]) =
            x.scatter(1, places(t), updates, Combine::Multiply);
        scatter_multiply_by_zeros(x [2, 4], updates [2, 3], zeros [2, 2] ZERO) =
            x.scatter(1, places(t), t.concat(&[updates, zeros], 1).flip(1), Combine::Multiply)
                + 1.0;
    }
    Scatter(_, Some(R::Max)) => {
        scatter_max(x [2, 4], updates [2, 5]) = x.scatter(1, places(t), updates, Combine::Max);
    }
    Scatter(_, Some(R::Min)) => {
        scatter_min(x [2, 4], updates [2, 5]) = x.scatter(1, places(t), updates, Combine::Min);
    }
    ArgSort { .. } => {
        sort(x [4, 2]) = x.sort(0).0;
        top_k(x [2, 5]) = x.top_k(1, 2).0;
    }

    Composite(C::Softmax(_)) => { softmax(x [3, 4]) = x.softmax(0); }
    Composite(C::LogSoftmax(_)) => { log_softmax(x [3, 4]) = x.log_softmax(1); }
    Composite(C::LayerNorm(_)) => { layer_norm(x [3, 4]) = x.layer_norm(0.01); }
    Composite(C::RmsNorm(_)) => { rms_norm(x [3, 4]) = x.rms_norm(0.01); }
    Composite(C::Gelu) => { gelu(x [6]) = x.gelu(); }
    Composite(C::GeluTanh) => { gelu_tanh(x [6]) = x.gelu_tanh(); }
    Composite(C::CrossEntropy) => {
        cross_entropy(x [3, 4]) = x.cross_entropy(&tensor(&[2, -100, 0], &[3]));
    }
    Composite(C::Dense(..)) => {
        dense(x [2, 3], w [3, 2], bias [2, 2]) =
            written("dense %0 %1 %2 axes=ac,cb->ab activation=tanh", &[x, w, bias]);
    }
    Composite(C::Attention(_)) => {
        self_attention(x [3, 2]) = x.attention(x, x, Attention::new());
        grouped_causal_attention(q [4, 2, 2], k [2, 3, 2], v [2, 3, 1]) =
            q.attention(k, v, Attention::new().causal());
        attention_with_a_hidden_row(q [2, 2], k [3, 2], v [3, 2], bias [3]) = {
            let mask = t.constant(&tensor(&[true, false, true, false, false, false], &[2, 3]));
            q.attention(k, v, Attention::new().bias(bias).mask(mask).scale(0.6))
        };
    }
    Composite(C::AttentionGradients(_)) => {
        attention_gradients(q [3, 2], k [3, 2], v [3, 2]) = {
            let loss = q.attention(k, v, Attention::new().causal()).sin().sum(..);
            let [dq, dk, dv] = gradloom::grad(loss, [q, k, v]);
            dq + dk * dv
        };
    }
    Composite(C::AttentionTangent(_)) => {
        attention_tangent(q [3, 2], k [3, 2]) =
            gradloom::jvp(q.attention(k, k, Attention::new()), [q, k], [k, q]);
    }
    Composite(C::Quantised(_)) => {
        linear_int4(x [2, 16] UNIT, scales [3, 2] SMALL) = {
            let words = tensor(&[0x7654_3210, -0x0123_4568, 0x1f2e_3d4c, 0x0a0b_0c0d], &[2, 2]);
            x.linear_int4(&words, scales, &tensor(&[8u8, 0, 16, 7, 3, 9], &[3, 2]), 6)
        };
    }
    Composite(C::Delta) => {
        delta_rule(key [3, 2] UNIT, value [3, 2], gates [3] UNIT, state [2, 2]) = {
            let (outputs, state) = key.flip(0).delta_rule(key, value, gates, gates.flip(0), state);
            t.concat(&[outputs, state], 0)
        };
    }
    Composite(C::Fourier(F::Complex)) => {
        complex_fft(real [3, 2], imaginary [3, 2]) = t.concat(&fft([real, imaginary], [0]), 1);
        inverse_fft(real [2, 3], imaginary [2, 3]) = t.concat(&ifft([real, imaginary], [0, 1]), 1);
        inverse_real_fft(real [3], imaginary [3]) = irfft([real, imaginary], [0], 4);
    }
    Composite(C::Fourier(F::Real)) => { real_fft(x [2, 5]) = t.concat(&rfft(x, [1]), 1); }
    Composite(C::Defined(_)) => { own_shader(a [4], b [4]) = own_product(a, b); }

    Linalg(L::Cholesky) => { cholesky(a [2, 3, 3] UNIT) = regular(a).cholesky(); }
    Linalg(L::Solve) => {
        solve_lower(a [3, 3] UNIT, b [2, 3, 2]) = regular(a).solve_lower(b);
        solve_upper(a [2, 3, 3] UNIT, b [3]) = regular(a).solve_upper(b);
    }
    Linalg(L::Lu) => {
        solve(a [3, 3] UNIT, b [3, 2]) = regular(a).flip(0).solve(b);
        inverse(a [3, 3] UNIT) = regular(a).flip(0).inverse();
        log_determinant(a [3, 3] UNIT) = {
            let (sign, logarithm) = regular(a).flip(0).log_determinant();
            sign * logarithm
        };
    }
    Linalg(L::Householder) => {
        qr(a [4, 2] UNIT) = t.concat(&<[_; 2]>::from(regular(a).qr()), 0);
        wide_qr(a [2, 3] UNIT) = t.concat(&<[_; 2]>::from(regular(a).qr()), 1);
        least_squares(a [4, 2] UNIT, b [4]) = regular(a).least_squares(b);
    }
    Linalg(L::Eigh) => {
        eigh(a [3, 3] UNIT) = {
            let (values, vectors) = regular(a).eigh();
            vectors + values
        };
    }
    Linalg(L::Svd) => {
        svd(a [4, 2] UNIT) = {
            let (u, values, vt) = regular(a).svd();
            t.concat(&[u, vt + values], 0)
        };
    }

    Barrier => { barrier(x [6]) = written("barrier %0", &[x]); }
    Custom(Mode::Forward, _) => {
        with_jvp(a [4], b [4]) =
            (a * b.exp()).with_jvp([a, b], |y, [_, b], [da, db]| da * b.exp() + y * db);
        atan2(y [4], x [4] POSITIVE) = y.atan2(x) + x.atan2(y);
        lgamma_and_digamma(x [6] POSITIVE) = x.lgamma() * (x * 5.0).digamma();
        reflected_lgamma(x [4] SMALL) = (x - 1.5).lgamma();
        erfc(x [6]) = x.erfc();
        erfinv(x [6] UNIT) = (x * 0.8).erfinv();
        recompute(x [2, 3], w [3, 3]) = t.recompute(x, |x| x.matmul(w).tanh().matmul(w).softmax(1));
        nested_recompute(x [4], w [4]) = {
            let (a, b) = t.recompute(x, |x| (t.recompute(x * w, |x| x.sin()), x.exp()));
            a * b
        };
    }
    Custom(Mode::Reverse, _) => {
        with_vjp(a [4], b [4]) =
            (a * b.exp()).with_vjp([a, b], |y, [_, b], c| [c * b.exp(), c * y]);
    }
}

/// Small matrices, moved to have full rank and values that lie well apart.
fn regular(a: Value<'_>) -> Value<'_> {
    let [rows, columns] = [-2, -1].map(|axis| a.tracer().arange(a.dim(axis)));
    a + rows.unsqueeze(1).equal(columns).select((columns * 3 + 3).cast(a.dtype()), 0.0)
}

fn own_product<'t>(a: Value<'t>, b: Value<'t>) -> Value<'t> {
    let source = "
        @group(0) @binding(0) var<storage, read> a: array<vec4<Bits>>;
        @group(0) @binding(1) var<storage, read> b: array<vec4<Bits>>;
        @group(0) @binding(2) var<storage, read_write> y: array<vec4<Bits>>;
        alias Bits = u32;
        @compute @workgroup_size(1)
        fn main() { y[0] = bitcast<vec4<u32>>(bitcast<vec4<f32>>(a[0]) * exp(bitcast<vec4<f32>>(b[0]))); }";
    a.tracer().wgsl(&Wgsl::new("product", source, 1), [a, b], |[a, b]| a * b.exp())
}

/// Indices into an axis of four: repeated, negative and out of range.
fn places(t: &Tracer) -> Value<'_> {
    t.constant(&tensor(&[1, -3, 1, 3, 4, 3, 0, 2, -1, -5], &[2, 5]))
}

/// An op that only the compiler makes, from its text form. The result has the last operand's type.
fn written<'t>(op: &str, operands: &[Value<'t>]) -> Value<'t> {
    let ty = |x: &Value<'t>| format!("{}{:?}", x.dtype(), x.shape());
    let (names, count) = (["a", "b", "c"], operands.len());
    let inputs = operands
        .iter()
        .enumerate()
        .map(|(at, x)| format!("%{at} = input name={:?} : {}\n", names[at], ty(x)));
    let (inputs, result) = (String::from_iter(inputs), ty(&operands[count - 1]));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        format!("gradloom 1\n{inputs}%{count} = {op} : {result}\noutput \"y\" %{count}\nend\n"),
    )
    .unwrap();
    operands[0]
        .tracer()
        .call(&Graph::load(&file).unwrap(), names.into_iter().zip(operands.iter().copied()))
        .get("y")
}
