//! Charts of lines and dots, side by side in an SVG file.

#![allow(dead_code, reason = "each example uses a part")]

use crate::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use std::ops::Range;
use std::path::Path;

/// The width and the height of one chart, in pixels.
const SIZE: (u32, u32) = (560, 380);
/// From Okabe and Ito's palette, whose colours look distinct to the colour-blind too.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(0, 0, 0), RGBColor(0, 158, 115)];
/// The room around the data, as a share of its range.
const MARGIN: f32 = 0.04;

pub struct Chart {
    title: &'static str,
    x_label: &'static str,
    is_logarithmic: bool,
    series: Vec<Series>,
}

struct Series {
    name: &'static str,
    is_line: bool,
    points: Vec<(f32, f32)>,
}

/// `values` against their positions, counted from `first`.
pub fn numbered(first: usize, values: &[f32]) -> Vec<(f32, f32)> {
    (first..).zip(values).map(|(position, &value)| (position as f32, value)).collect()
}

/// Writes `charts` in a row.
pub fn save(path: impl AsRef<Path>, charts: &[Chart]) -> Result<()> {
    let page = SVGBackend::new(&path, (SIZE.0 * charts.len() as u32, SIZE.1)).into_drawing_area();
    page.fill(&WHITE)?;
    for (chart, area) in charts.iter().zip(page.split_evenly((1, charts.len()))) {
        chart.draw(&area)?;
    }
    Ok(page.present()?)
}

impl Chart {
    pub fn new(title: &'static str, x_label: &'static str) -> Chart {
        Chart { title, x_label, is_logarithmic: false, series: Vec::new() }
    }

    /// A chart whose vertical axis is logarithmic. It leaves out what is not positive.
    pub fn logarithmic(title: &'static str, x_label: &'static str) -> Chart {
        Chart { is_logarithmic: true, ..Chart::new(title, x_label) }
    }

    pub fn line(self, name: &'static str, points: Vec<(f32, f32)>) -> Chart {
        self.with(Series { name, is_line: true, points })
    }

    pub fn dots(self, name: &'static str, points: Vec<(f32, f32)>) -> Chart {
        self.with(Series { name, is_line: false, points })
    }

    fn with(mut self, mut series: Series) -> Chart {
        if self.is_logarithmic {
            series.points.iter_mut().for_each(|(_, y)| *y = y.log10());
        }
        series.points.retain(|(x, y)| x.is_finite() && y.is_finite());
        self.series.push(series);
        self
    }

    fn draw(&self, area: &DrawingArea<SVGBackend<'_>, Shift>) -> Result<()> {
        let points = || self.series.iter().flat_map(|series| &series.points);
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, ("sans-serif", 20))
            .margin(14)
            .x_label_area_size(40)
            .y_label_area_size(56)
            .build_cartesian_2d(around(points().map(|p| p.0)), around(points().map(|p| p.1)))?;
        let power = |y: &f32| format!("{:.1e}", 10f32.powf(*y));
        let mut mesh = chart.configure_mesh();
        mesh.x_label_formatter(&f32::to_string);
        if self.is_logarithmic {
            mesh.y_label_formatter(&power);
        }
        mesh.x_desc(self.x_label).label_style(("sans-serif", 15)).max_light_lines(0).draw()?;

        for (series, &colour) in self.series.iter().zip(COLOURS.iter().cycle()) {
            let points = series.points.iter().copied();
            let (stroke, dot) =
                (colour.stroke_width(2), move |at| Circle::new(at, 3, colour.filled()));
            if series.is_line {
                let drawn = chart.draw_series(LineSeries::new(points, stroke))?;
                let sample = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], stroke);
                drawn.label(series.name).legend(sample);
            } else {
                let drawn =
                    chart.draw_series(points.map(|at| Circle::new(at, 3, colour.filled())))?;
                drawn.label(series.name).legend(move |(x, y)| dot((x + 10, y)));
            }
        }
        if self.series.len() > 1 {
            let mut legend = chart.configure_series_labels();
            legend.position(SeriesLabelPosition::LowerMiddle).label_font(("sans-serif", 15));
            legend.background_style(WHITE).border_style(BLACK.mix(0.3)).draw()?;
        }
        Ok(())
    }
}

/// The range of an axis that shows all of `values`.
fn around(values: impl Iterator<Item = f32> + Clone) -> Range<f32> {
    let low = values.clone().reduce(f32::min).unwrap_or(0.0);
    let high = values.reduce(f32::max).unwrap_or(0.0);
    let margin = MARGIN * if high > low { high - low } else { low.abs().max(1.0) };
    low - margin..high + margin
}
