//! A run's status: which assertion failed first, at which element, and that element's value.
//!
//! [`Port::Failure`] holds the assertion's number in its high word and the element's row-major
//! position in its low one, or else [`CLEAR`]. The value goes to the [`Port::Offender`] of its
//! dtype.

use gradloom_ir::{
    Binary, Builder, Compare, DType, Error, Expr, Formula, Op, Origin, Port, Reduction, Scalar,
    Type,
};
use indexmap::IndexMap;
use std::sync::Arc;

/// The failure code of a run in which every assertion holds.
const CLEAR: i64 = -1;
/// How many bits of a failure code hold the position, which is an i32.
const POSITION_BITS: u32 = 32;

/// What is needed to explain an assertion's failure.
#[derive(Clone, Debug)]
pub struct Assertion {
    /// What it says when it fails.
    pub message: Arc<str>,
    origin: Origin,
    /// The type of the value that it shows.
    ty: Type,
}

/// The error of the assertion that failed, if one did. `read` gives the value of a status port.
pub fn first_failure(assertions: &[Assertion], read: impl Fn(&Port) -> Scalar) -> Option<Error> {
    let code = read(&Port::Failure).to_i64();
    let number = usize::try_from(code >> POSITION_BITS).ok()?;
    let position = code as u32 as usize;
    let Assertion { message, origin, ty } = assertions.get(number)?;
    let error =
        Error::failed_assertion(message, read(&Port::Offender(ty.dtype)), &ty.index_of(position));
    Some(Error { origin: origin.clone(), ..error })
}

/// The status after the assertions so far.
#[derive(Default)]
pub(super) struct Status<'b> {
    assertions: Vec<Assertion>,
    code: Option<Expr<'b>>,
    /// Whether the code is [`CLEAR`].
    is_clear: Option<Expr<'b>>,
    offenders: IndexMap<DType, Expr<'b>>,
}

impl<'b> Status<'b> {
    /// Folds in the next assertion. An earlier failure stays.
    pub fn add(&mut self, message: &Arc<str>, shown: Expr<'b>, holds: Expr<'b>) {
        let ty = shown.ty();
        let count = ty.elements();
        if count == 0 {
            return;
        }
        let builder = shown.builder;
        let positions = builder.add(Op::Iota(count), &[]);
        let none = positions.like(count as f64);
        let first = holds.reshape(&[count]).select(none, positions).reduce(Reduction::Min, &[0]);
        let offender = element_at(shown.reshape(&[count]), first);

        let integer = |value: i64| {
            builder.add(Op::Fill(Scalar::integer(DType::I64, value), [1][..].into()), &[])
        };
        let number = self.assertions.len() as i64;
        let all_hold = first.compare(Compare::Eq, first.like(count as f64));
        let code = all_hold
            .select(integer(CLEAR), integer(number << POSITION_BITS) + first.cast(DType::I64));

        let was_clear = self.is_clear;
        let unless_failed = |new: Expr<'b>, old: Option<Expr<'b>>| match was_clear.zip(old) {
            Some((was_clear, old)) => was_clear.select(new, old),
            None => new,
        };
        self.code = Some(unless_failed(code, self.code));
        let offender = unless_failed(offender, self.offenders.get(&ty.dtype).copied());
        self.offenders.insert(ty.dtype, offender);
        self.is_clear =
            Some(was_clear.map_or(all_hold, |was_clear| was_clear.binary(Binary::And, all_hold)));
        self.assertions.push(Assertion {
            message: message.clone(),
            origin: builder.context().origin,
            ty,
        });
    }

    /// One bool: whether every assertion holds. There is none without assertions.
    pub fn is_clear(&self) -> Option<Expr<'b>> {
        self.is_clear
    }

    /// The values that a loop must carry if it has assertions of `dtypes`.
    pub fn values(&self, builder: &'b Builder, dtypes: &[DType]) -> Vec<Expr<'b>> {
        let or = |known: Option<Expr<'b>>, dtype: DType, value: f64| {
            known.unwrap_or_else(|| builder.fill(value, &Type::new(dtype, &[1])))
        };
        let offenders =
            dtypes.iter().map(|&dtype| or(self.offenders.get(&dtype).copied(), dtype, 0.0));
        [or(self.code, DType::I64, CLEAR as f64)].into_iter().chain(offenders).collect()
    }

    /// Goes on from such values.
    pub fn resume(&mut self, dtypes: &[DType], values: &[Expr<'b>]) {
        let code = values[0];
        self.code = Some(code);
        self.is_clear = Some(code.compare(Compare::Eq, code.like(CLEAR as f64)));
        self.offenders.extend(dtypes.iter().copied().zip(values[1..].iter().copied()));
    }

    /// Sends the status to its ports, and gives the assertions by number.
    pub fn finish(self) -> Vec<Assertion> {
        let code = self.code.map(|code| (Port::Failure, code));
        let offenders =
            self.offenders.into_iter().map(|(dtype, value)| (Port::Offender(dtype), value));
        for (port, value) in code.into_iter().chain(offenders) {
            value.builder.output(port, value);
        }
        self.assertions
    }
}

/// The element of a vector at `position`, which a reduction of a vector as long has found.
fn element_at<'b>(vector: Expr<'b>, position: Expr<'b>) -> Expr<'b> {
    let builder = vector.builder;
    let formula = Formula::of(&builder.graph(), &position.node());
    if !matches!(formula, Formula::Rows { .. }) {
        return vector.gather(0, position);
    }
    // A second reduction along the same row joins the first one's kernel. A gather would need its
    // own.
    let is_there = builder.iota(&vector.shape(), 0).compare(Compare::Eq, position);
    let reduction = if vector.dtype() == DType::Bool { Reduction::Max } else { Reduction::Sum };
    vector.only_where(is_there).reduce(reduction, &[0])
}
