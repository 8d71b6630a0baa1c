//! Judging the times, and listing the worst.

use super::ladder::RUNGS;
use super::timer::{Climb, Reading};
use std::fmt;

/// How many of the cases that are furthest from the roofline are listed.
const SHOWN: usize = 40;
/// From this growth a case is listed. A sort's logarithm stays below it, and a square gives 6.
const STEEP: f64 = 2.0;
/// This near the roofline, growth only shows that the smaller size fitted in a cache.
const NEAR: f64 = 4.0;
/// From this multiple of its operands and results, a case's memory is listed.
const WASTEFUL: f64 = 4.0;

pub const HEADINGS: &str = concat!(
    "                                                               ",
    "times the roofline     growth of\n",
    "case                                            N        ms",
    "   small  medium   large   time memory  memory kernels host",
);

/// A case and its readings. It prints as a line under [`HEADINGS`].
pub struct Row {
    pub name: String,
    pub climb: Climb,
}

impl Row {
    /// The greatest of a figure over the sizes.
    fn worst(&self, figure: fn(&Reading) -> f64) -> f64 {
        self.climb.readings.iter().map(figure).fold(0.0, f64::max)
    }

    /// The greatest factor by which a figure grows from one size to the next.
    fn growth(&self, figure: fn(&Reading) -> f64) -> f64 {
        let pairs = self.climb.readings.windows(2);
        pairs.map(|pair| figure(&pair[1]) / figure(&pair[0])).fold(0.0, f64::max)
    }

    fn distance(&self) -> f64 {
        self.worst(|reading| reading.distance)
    }

    /// How much faster than the work the time grows. The floor only makes it less.
    fn time_growth(&self) -> f64 {
        self.growth(|reading| reading.seconds / reading.least)
    }

    fn memory(&self) -> f64 {
        self.worst(|reading| reading.memory)
    }

    /// How much faster than the operands and results the memory grows.
    fn memory_growth(&self) -> f64 {
        self.growth(|reading| reading.memory)
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Climb { readings, stop } = &self.climb;
        let Some(last) = readings.last() else { return f.write_str(&self.name) };
        write!(f, "{:40}{:9}{:10.3}", self.name, last.length, last.seconds * 1e3)?;
        for rung in 0..RUNGS {
            match readings.get(rung) {
                Some(reading) => write!(f, "{:8.1}", reading.distance)?,
                None => write!(f, "{:>8}", "-")?,
            }
        }
        match readings.len() {
            1 => write!(f, "{:>7}{:>7}", "-", "-")?,
            _ => write!(f, "{:7.1}{:7.1}", self.time_growth(), self.memory_growth())?,
        }
        write!(f, "{:8.1}{:8}{:5}", self.memory(), last.kernels, last.host_kernels)?;
        stop.iter().try_for_each(|stop| write!(f, "  gave up: {stop}"))
    }
}

pub fn lists(rows: &[Row]) -> String {
    let ranked = |figure: fn(&Row) -> f64, least: f64| {
        let mut listed = Vec::from_iter(rows.iter().filter(|row| figure(row) >= least));
        listed.sort_by(|first, second| figure(second).total_cmp(&figure(first)));
        listed
    };
    let mut furthest = ranked(Row::distance, 0.0);
    furthest.truncate(SHOWN);
    let mut steep = ranked(Row::time_growth, STEEP);
    steep.retain(|row| row.distance() > NEAR);
    let lists = [
        ("Furthest from the roofline", furthest),
        ("Time grows faster than work", steep),
        ("Memory grows faster than operands and results", ranked(Row::memory_growth, STEEP)),
        ("Memory is many times the operands and results", ranked(Row::memory, WASTEFUL)),
    ];
    let list = |(title, rows): (&str, Vec<&Row>)| {
        if rows.is_empty() {
            return format!("\n{title}: none\n");
        }
        let lines = Vec::from_iter(rows.iter().map(ToString::to_string));
        format!("\n{title}:\n{HEADINGS}\n{}\n", lines.join("\n"))
    };
    lists.map(list).concat()
}
