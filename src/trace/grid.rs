//! Sampling an image at places that are data, as PyTorch's `grid_sample` does.

use super::{Interpolation, Keep, Value};
use crate::DType::I32;

/// The options of [`Value::grid_sample`]. By default it is linear, with zeros outside the image, and
/// -1 and 1 are the image's outer edges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Grid {
    interpolation: Interpolation,
    outside: Outside,
    aligns_corners: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Outside {
    Zeros,
    Border,
    Reflection,
}

impl Default for Grid {
    fn default() -> Grid {
        Grid {
            interpolation: Interpolation::Linear,
            outside: Outside::Zeros,
            aligns_corners: false,
        }
    }
}

/// The elements along one axis that a place reads, each with its weight.
type Taps<'t> = Vec<(Value<'t>, Value<'t>)>;

impl Grid {
    /// The defaults.
    pub fn new() -> Grid {
        Grid::default()
    }

    /// Another interpolation. `Nearest` rounds a tie to the even element.
    pub fn interpolation(self, interpolation: Interpolation) -> Grid {
        Grid { interpolation, ..self }
    }

    /// Outside the image, its edges repeat.
    pub fn border(self) -> Grid {
        Grid { outside: Outside::Border, ..self }
    }

    /// Outside the image, it is mirrored at -1 and 1.
    pub fn reflect(self) -> Grid {
        Grid { outside: Outside::Reflection, ..self }
    }

    /// Makes -1 and 1 the centres of the first and the last element.
    pub fn align_corners(self) -> Grid {
        Grid { aligns_corners: true, ..self }
    }

    /// Where -1 lies among `length` elements whose centres are the whole numbers, and the distance to 1.
    fn extent(self, length: usize) -> (f64, f64) {
        if self.aligns_corners { (0.0, length as f64 - 1.0) } else { (-0.5, length as f64) }
    }

    /// A place brought into the image, unless there are zeros outside it.
    fn inside(self, place: Value<'_>, length: usize) -> Value<'_> {
        let (start, width) = self.extent(length);
        let place = match self.outside {
            Outside::Zeros => return place,
            Outside::Reflection if width > 0.0 => {
                let phase = (place - start).abs() % (2.0 * width);
                phase.less(width).select(phase, 2.0 * width - phase) + start
            }
            Outside::Reflection | Outside::Border => place,
        };
        let last = length as f64 - 1.0;
        place.less_equal(0.0).select(0.0, place.greater_equal(last).select(last, place))
    }

    fn taps<'t>(self, coordinate: Value<'t>, length: usize) -> Taps<'t> {
        let (start, width) = self.extent(length);
        let place = (coordinate + 1.0) * (width / 2.0) + start;
        let within = self.inside(place, length);
        match self.interpolation {
            Interpolation::Nearest => vec![(within.round(), within.is_nan().select(within, 1.0))],
            Interpolation::Linear => {
                let fraction = within - within.floor();
                vec![(within.floor(), 1.0 - fraction), (within.floor() + 1.0, fraction)]
            }
            Interpolation::Cubic => {
                const A: f64 = -0.75;
                let near = |x: Value<'t>| ((A + 2.0) * x - (A + 3.0)) * x * x + 1.0;
                let far = |x: Value<'t>| ((A * x - 5.0 * A) * x + 8.0 * A) * x - 4.0 * A;
                let x = place - place.floor();
                let weights = [far(x + 1.0), near(x), near(1.0 - x), far(2.0 - x)];
                let element = |step: i32| self.inside(place.floor() + step, length);
                (-1..3).map(element).zip(weights).collect()
            }
        }
    }
}

impl<'t> Value<'t> {
    /// This `[batch, channels, ..]` image of `d` spatial axes, at the `[batch, .., d]` `places`. The
    /// result has the channels, and then the middle axes of `places`.
    ///
    /// As in PyTorch, a place lists the last axis first, as `(x, y)`, and each runs from -1 to 1.
    #[track_caller]
    pub fn grid_sample(self, places: Value<'t>, options: Grid) -> Value<'t> {
        self.tracer.op("grid_sample", &[self, places], || {
            require!(self.dtype() == places.dtype(), "the dtypes differ; cast one operand");
            require!((3..=5).contains(&self.rank()), "the image needs one to three spatial axes");
            let (shape, given) = (self.shape(), places.shape());
            let (batch, sides) = (shape[0], &shape[2..]);
            require!(
                given.len() >= 2 && given[0] == batch && given[given.len() - 1] == sides.len(),
                "the places must be [{batch}, .., {}]",
                sides.len()
            );
            let size = i32::try_from(sides.iter().product::<usize>());
            let size =
                size.ok().filter(|&size| size > 0).ok_or("an image needs 1 to 2^31 elements")?;
            let grid = &given[1..given.len() - 1];
            let places = places.widened()?.reshape([batch, 1, grid.iter().product(), sides.len()]);

            // Each axis adds one of taps, before those of the places.
            let t = self.tracer;
            let mut positions = t.full(I32, [batch, 1, 1, 1], 0);
            let mut weights = t.full(places.dtype(), [batch, 1, 1, 1], 1.0);
            let mut are_inside = positions.equal(0);
            for (axis, &side) in sides.iter().enumerate() {
                let coordinate = places.at(-1, (sides.len() - 1 - axis) as isize);
                let (elements, shares): (Vec<_>, Vec<_>) =
                    options.taps(coordinate, side).into_iter().unzip();
                let [elements, shares] = [elements, shares].map(|all| t.stack(&all, 2));
                let is_inside = elements.greater_equal(0.0) & elements.less(side as f64);
                positions = by_taps(positions * side as i32 + elements.cast(I32));
                weights = by_taps(weights * shares);
                are_inside = by_taps(are_inside & is_inside);
            }
            let positions = are_inside.select(positions, size).flatten(1).unsqueeze(1);
            let read = self.widened()?.flatten(2).gather(2, positions);
            let terms = read.reshape([batch, shape[1], weights.dim(1), weights.dim(3)])
                * weights.transpose(1, 2);
            Ok(terms.sum(Keep(2)).reshape([&shape[..2], grid].concat()).cast(self.dtype()))
        })
    }
}

/// `[batch, earlier taps, new taps, places]` as `[batch, taps, 1, places]`.
fn by_taps(x: Value<'_>) -> Value<'_> {
    let [batch, earlier, new, places] = x.dims();
    x.reshape([batch, earlier * new, 1, places])
}
