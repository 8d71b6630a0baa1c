//! Ops that compute each element from the same position of their operands.

use crate::{DType, Scalar};

/// Declares a fieldless enum with the names that the text form uses.
macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $(#[doc = concat!("`", $text, "`.")] $(#[$variant_doc])* $variant,)*
        }

        impl $name {
            /// Every variant.
            pub const ALL: &[$name] = &[$($name::$variant),*];

            /// The name in the text form.
            pub fn name(self) -> &'static str {
                match self { $($name::$variant => $text,)* }
            }
        }
    };
}
pub(crate) use named;

named! {
    /// Functions of one number. Integers wrap.
    Unary {
        Neg = "neg",
        Abs = "abs",
        /// -1, 0 or 1, and NaN for NaN.
        Sign = "sign",
        /// The maximum with zero, but with derivative zero at zero.
        Relu = "relu",
        /// Bitwise on integers, logical on bools.
        Not = "not",
        Floor = "floor",
        Ceil = "ceil",
        /// Ties go to the even neighbour.
        Round = "round",
        Sqrt = "sqrt",
        Exp = "exp",
        Expm1 = "expm1",
        Log = "log",
        Log1p = "log1p",
        Sin = "sin",
        Cos = "cos",
        Tan = "tan",
        Asin = "asin",
        Acos = "acos",
        Atan = "atan",
        Sinh = "sinh",
        Cosh = "cosh",
        Tanh = "tanh",
        Asinh = "asinh",
        Acosh = "acosh",
        Atanh = "atanh",
        Erf = "erf",
        /// 1 / (1 + exp(-x)), computed in f64 and then rounded.
        Sigmoid = "sigmoid",
    }
}

named! {
    /// Functions of two numbers of one dtype. Integers wrap.
    Binary {
        Add = "add",
        Sub = "sub",
        Mul = "mul",
        /// Integers truncate, and give zero for a zero divisor.
        Div = "div",
        /// Has the dividend's sign. Integers give zero for a zero divisor.
        Rem = "rem",
        /// C's `pow`. An integer to a negative power truncates, as `div` does.
        Pow = "pow",
        /// NaN if either operand is.
        Max = "max",
        /// NaN if either operand is.
        Min = "min",
        And = "and",
        Or = "or",
        Xor = "xor",
        /// A count outside the dtype's width shifts every bit out.
        Shl = "shl",
        /// Arithmetic for signed types. A count outside the dtype's width shifts every bit out.
        Shr = "shr",
    }
}

named! {
    /// Comparisons, which give bools. With a NaN, only `ne` holds.
    Compare {
        Eq = "eq",
        Ne = "ne",
        Lt = "lt",
        Le = "le",
    }
}

named! {
    /// Ways to combine many values into one.
    Reduction {
        Sum = "sum",
        Product = "product",
        Max = "max",
        Min = "min",
    }
}

/// An op whose operands and result all have one shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Elementwise {
    /// `(x)`.
    Unary(Unary),
    /// `(a, b)`.
    Binary(Binary),
    /// `(a, b)`.
    Compare(Compare),
    /// `(condition, if_true, if_false)`.
    Select,
    /// `(x)`, converted by the rules of [`Scalar::cast`].
    Cast(DType),
    /// `(key0, key1, counter0, counter1)`, all u32: the XOR of the two words of Threefry-2x32 with
    /// 20 rounds.
    Threefry,
}

impl Elementwise {
    /// The name in the text form.
    pub fn name(self) -> &'static str {
        match self {
            Elementwise::Unary(op) => op.name(),
            Elementwise::Binary(op) => op.name(),
            Elementwise::Compare(op) => op.name(),
            Elementwise::Select => "select",
            Elementwise::Cast(_) => "cast",
            Elementwise::Threefry => "threefry",
        }
    }

    /// The op called `name`, unless it needs an attribute.
    pub fn from_name(name: &str) -> Option<Elementwise> {
        let unary = Unary::ALL.iter().map(|&op| Elementwise::Unary(op));
        let binary = Binary::ALL.iter().map(|&op| Elementwise::Binary(op));
        let compare = Compare::ALL.iter().map(|&op| Elementwise::Compare(op));
        let others = [Elementwise::Select, Elementwise::Threefry];
        unary.chain(binary).chain(compare).chain(others).find(|op| op.name() == name)
    }
}

impl Unary {
    /// Whether the op is defined for `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Unary::Neg | Unary::Abs | Unary::Sign | Unary::Relu => dtype != DType::Bool,
            Unary::Not => !dtype.is_float(),
            _ => dtype.is_float(),
        }
    }
}

impl Binary {
    /// Whether the op is defined for `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Binary::Add | Binary::Sub | Binary::Mul | Binary::Div | Binary::Rem | Binary::Pow => {
                dtype != DType::Bool
            }
            Binary::Max | Binary::Min => true,
            Binary::And | Binary::Or | Binary::Xor => !dtype.is_float(),
            Binary::Shl | Binary::Shr => dtype.is_integer(),
        }
    }
}

impl Reduction {
    /// The op that combines two values.
    #[inline]
    pub fn binary(self) -> Binary {
        match self {
            Reduction::Sum => Binary::Add,
            Reduction::Product => Binary::Mul,
            Reduction::Max => Binary::Max,
            Reduction::Min => Binary::Min,
        }
    }

    /// The result for no values.
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Reduction::Sum => Scalar::integer(dtype, 0),
            Reduction::Product => Scalar::integer(dtype, 1),
            Reduction::Max if dtype == DType::Bool => Scalar::integer(dtype, 0),
            Reduction::Max => Scalar::float(dtype, f64::NEG_INFINITY),
            Reduction::Min => Scalar::float(dtype, f64::INFINITY),
        }
    }
}
