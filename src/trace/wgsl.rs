//! A user's own shader as an op.

use super::derivatives::exprs;
use super::{Tracer, Value};
use gradloom_ir::{Body, Composite, Defined, Op, OwnShader, Scalar};
use std::sync::Arc;

/// A compute shader of your own, for [`Tracer::wgsl`].
///
/// Its entry point is `main`. In group 0 it binds each operand as `var<storage, read>`, and then the
/// result as `var<storage, read_write>`. Each is an array of the tensor's elements in row-major order.
/// It must write every element of the result.
#[derive(Clone, Debug)]
#[must_use]
pub struct Wgsl {
    name: Arc<str>,
    source: String,
    workgroups: [usize; 2],
    error: f64,
}

/// A value of [`Wgsl::constant`]: a `bool`, `i32`, `i64`, `u32`, `u64`, `usize`, `f32` or `f64`.
pub trait WgslConstant: sealed::Literal {}

impl<T: sealed::Literal> WgslConstant for T {}

mod sealed {
    pub trait Literal {
        fn literal(self) -> String;
    }

    macro_rules! literals {
        ($($type:ty),*) => {$(
            impl Literal for $type {
                fn literal(self) -> String {
                    // Unlike `Display`, this keeps the point of a whole float.
                    format!("{self:?}")
                }
            }
        )*};
    }

    literals!(bool, i32, i64, u32, u64, usize, f32, f64);
}

impl Wgsl {
    /// A shader that runs in so many `workgroups` along x. Messages and plans call it `name`, so that of
    /// its file serves well.
    pub fn new(name: &str, source: &str, workgroups: usize) -> Wgsl {
        Wgsl { name: name.into(), source: source.into(), workgroups: [workgroups, 1], error: 1e-5 }
    }

    /// With so many workgroups along y too.
    pub fn workgroups_y(self, count: usize) -> Wgsl {
        Wgsl { workgroups: [self.workgroups[0], count], ..self }
    }

    /// With `const NAME = value;`, for a finite number or a bool. A float stays a float, even if it
    /// is whole. The declaration follows the source, whose lines keep their numbers.
    pub fn constant(self, name: &str, value: impl WgslConstant) -> Wgsl {
        let (source, value) = (self.source.trim_end(), value.literal());
        Wgsl { source: format!("{source}\nconst {name} = {value};\n"), ..self }
    }

    /// Its declared error, in place of 1e-5: a share of the natural scale of each op of its definition.
    /// It runs only under a posture that admits this, and `check` holds it to this.
    pub fn error(self, error: f64) -> Wgsl {
        Wgsl { error, ..self }
    }
}

impl Tracer {
    /// `definition(operands)`, which a GPU computes with `shader`.
    ///
    /// The definition is what the op means. It runs in the shader's place on the host, under Exact, under
    /// `vmap` and from a saved graph, and derivatives come from it. It is a trace of its own, so it can
    /// use only its arguments, and has no loop, branch, assertion or watch.
    ///
    /// ```
    /// use gradloom::{DType::F32, Wgsl};
    ///
    /// const CUBE: &str = "
    ///     @group(0) @binding(0) var<storage, read> x: array<f32>;
    ///     @group(0) @binding(1) var<storage, read_write> y: array<f32>;
    ///
    ///     @compute @workgroup_size(64)
    ///     fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    ///         if id.x < COUNT {
    ///             y[id.x] = x[id.x] * x[id.x] * x[id.x];
    ///         }
    ///     }";
    ///
    /// gradloom::trace(|t| {
    ///     let shader = Wgsl::new("cube", CUBE, 1000usize.div_ceil(64)).constant("COUNT", 1000);
    ///     t.output("y", t.wgsl(&shader, [t.input("x", F32, [1000])], |[x]| x * x * x));
    /// })?;
    /// # Ok::<(), gradloom::Error>(())
    /// ```
    #[track_caller]
    pub fn wgsl<'t, const N: usize>(
        &'t self,
        shader: &Wgsl,
        operands: [Value<'t>; N],
        definition: impl for<'d> FnOnce([Value<'d>; N]) -> Value<'d>,
    ) -> Value<'t> {
        self.op("wgsl", &operands, || {
            let Wgsl { name, source, workgroups, error } = shader.clone();
            require!(
                error > 0.0 && error.is_finite(),
                "its error must be above zero, unlike {error}"
            );
            let graph = crate::trace(|t| {
                let input = |at: usize| {
                    t.input(&at.to_string(), operands[at].dtype(), operands[at].shape())
                };
                t.output("0", definition(std::array::from_fn(input)));
            });
            let definition =
                Body::new(graph.map_err(|error| format!("in the definition, {error}"))?.ir)?;

            let workgroups = workgroups.map(|count| u32::try_from(count).unwrap_or(u32::MAX));
            let shader = OwnShader { source, workgroups, error: Scalar::real(error) };
            let result = definition[definition.outputs[0].value].ty.clone();
            let tensors =
                Vec::from_iter(operands.iter().map(|operand| operand.ty()).chain([result]));
            gradloom_codegen::check_own(&name, &shader, &tensors)?;
            let op = Defined { name, definition, shader: Some(Arc::new(shader)) };
            Ok(self.builder.add(Op::Composite(Composite::Defined(op)), &exprs(&operands)))
        })
    }
}
