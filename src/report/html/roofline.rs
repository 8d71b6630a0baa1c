//! Kernels' rates against the device's ceilings, on logarithmic axes.

use super::at;
use super::time::rate;
use maud::{Markup, html};

/// The plot's edges, in a picture of 400 by 250 that a phone shows at about its size.
const LEFT: f64 = 50.0;
const RIGHT: f64 = 375.0;
const TOP: f64 = 26.0;
const BOTTOM: f64 = 210.0;
/// The radius of a numbered mark, and of the dot at its point.
const MARK: f64 = 9.0;
const DOT: f64 = 2.5;
/// The distance between the places that are tried for a mark, and the least gap around one.
const PITCH: f64 = 2.0;
/// An axis has room for so many of the longest labels.
const MOST_TICKS: usize = 6;

pub(super) struct Point {
    /// Flops for each byte.
    pub intensity: f64,
    /// Flops a second.
    pub flops: f64,
    pub class: &'static str,
    pub rank: usize,
}

/// Powers of ten, spread over a range of pixels.
struct Axis {
    powers: [i32; 2],
    pixels: [f64; 2],
}

impl Axis {
    fn around(values: impl Iterator<Item = f64> + Clone, pixels: [f64; 2]) -> Axis {
        let least = values.clone().fold(f64::MAX, f64::min);
        let most = values.fold(f64::MIN, f64::max);
        let powers = [(least.log10() - 0.1).floor(), (most.log10() + 0.1).ceil()];
        Axis { powers: powers.map(|power| power as i32), pixels }
    }

    fn ends(&self) -> [f64; 2] {
        self.powers.map(|power| 10f64.powi(power))
    }

    fn place(&self, value: f64) -> f64 {
        let [least, most] = self.ends();
        let [from, to] = self.pixels;
        from + (to - from) * (value / least).ln() / (most / least).ln()
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        let powers = self.powers[0]..=self.powers[1];
        let step = powers.clone().count().div_ceil(MOST_TICKS);
        powers.step_by(step).map(|power| 10f64.powi(power))
    }
}

pub(super) fn chart(points: &[Point], [most_bytes, most_flops]: [f64; 2]) -> Markup {
    let ridge = most_flops / most_bytes;
    let x = Axis::around(points.iter().map(|point| point.intensity).chain([ridge]), [LEFT, RIGHT]);
    let [left, right] = x.ends();
    let rates = points.iter().map(|point| point.flops).chain([most_flops, left * most_bytes]);
    let y = Axis::around(rates, [BOTTOM, TOP]);
    let roof =
        [left, ridge, right].map(|own| [x.place(own), y.place(most_flops.min(own * most_bytes))]);
    let dots =
        Vec::from_iter(points.iter().map(|own| [x.place(own.intensity), y.place(own.flops)]));
    let marks = marks(&dots);
    html! {
        svg.chart viewBox="0 0 400 250" {
            @for tick in x.ticks() {
                @let x = x.place(tick);
                path.grid d=(line(&[[x, TOP], [x, BOTTOM]])) {}
                text.middle x=(at(x)) y=(BOTTOM + 14.0) {
                    @if (1e-3..1e5).contains(&tick) { (tick) } @else { (format!("{tick:.0e}")) }
                }
            }
            @for tick in y.ticks() {
                @let y = y.place(tick);
                path.grid d=(line(&[[LEFT, y], [RIGHT, y]])) {}
                text.end x=(LEFT - 6.0) y=(at(y)) { (rate(tick, "")) }
            }
            text x="0" y="8" { "FLOP/s" }
            text.middle x=((LEFT + RIGHT) / 2.0) y="241" { "flops for each byte moved" }
            path.roof d=(line(&roof)) {}
            @for (&dot, &mark) in dots.iter().zip(&marks) { path.leader d=(line(&[dot, mark])) {} }
            @for ((point, dot), mark) in points.iter().zip(&dots).zip(&marks) {
                circle.(point.class) cx=(at(dot[0])) cy=(at(dot[1])) r=(DOT) {}
                circle.(point.class) cx=(at(mark[0])) cy=(at(mark[1])) r=(MARK) {}
                text.middle.rank x=(at(mark[0])) y=(at(mark[1])) { (point.rank) }
            }
        }
    }
}

fn line(corners: &[[f64; 2]]) -> String {
    let corners = corners.iter().map(|&[x, y]| format!("{} {}", at(x), at(y)));
    format!("M{}", Vec::from_iter(corners).join("L"))
}

fn distance(a: [f64; 2], b: [f64; 2]) -> f64 {
    (a[0] - b[0]).hypot(a[1] - b[1])
}

/// For each dot, the nearest place in the plot where its mark covers no dot and no earlier mark.
fn marks(dots: &[[f64; 2]]) -> Vec<[f64; 2]> {
    let across = |from: f64, to: f64| {
        let places = (0..).map(move |step| from + MARK + PITCH * f64::from(step));
        places.take_while(move |place| place + MARK <= to)
    };
    let mut free =
        Vec::from_iter(across(LEFT, RIGHT).flat_map(|x| across(TOP, BOTTOM).map(move |y| [x, y])));
    free.retain(|&place| dots.iter().all(|&dot| distance(place, dot) >= MARK + DOT + PITCH));
    let take = |&dot: &[f64; 2]| {
        let nearest =
            free.iter().copied().min_by(|&a, &b| distance(a, dot).total_cmp(&distance(b, dot)))?;
        free.retain(|&place| distance(place, nearest) >= 2.0 * MARK + PITCH);
        Some(nearest)
    };
    dots.iter().map_while(take).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_stay_apart_and_in_the_plot_wherever_the_dots_are() {
        let row = Vec::from_iter((0..10).map(|step| [200.0 + 3.0 * f64::from(step), 100.0]));
        for dots in [vec![[LEFT, BOTTOM]; 10], vec![[RIGHT, TOP]; 10], row] {
            let marks = marks(&dots);
            assert_eq!(marks.len(), dots.len());
            for (number, &mark @ [x, y]) in marks.iter().enumerate() {
                assert!((LEFT + MARK..=RIGHT - MARK).contains(&x), "{marks:?}");
                assert!((TOP + MARK..=BOTTOM - MARK).contains(&y), "{marks:?}");
                assert!(marks[..number].iter().all(|&other| distance(mark, other) > 2.0 * MARK));
                assert!(dots.iter().all(|&dot| distance(mark, dot) > MARK + DOT));
            }
        }
    }

    #[test]
    fn a_long_axis_labels_only_some_powers() {
        let axis = Axis::around([1e-6, 1e9].into_iter(), [LEFT, RIGHT]);
        assert_eq!(axis.ticks().count(), MOST_TICKS);
    }
}
