//! A progress bar, and each step's loss as a table and a plot.

pub mod plot;

use crate::Result;
use indicatif::{ProgressBar, ProgressStyle};
use plot::Chart;
use std::fs;
use std::path::{Path, PathBuf};

pub struct Progress {
    bar: ProgressBar,
    folder: PathBuf,
    /// Steps count from one.
    losses: Vec<(usize, f32)>,
}

impl Progress {
    /// For a run that is to take `steps`. If it resumes after `done` of them, their losses are read
    /// back from `folder`.
    pub fn new(folder: impl AsRef<Path>, done: usize, steps: usize) -> Result<Progress> {
        let folder = folder.as_ref().to_owned();
        fs::create_dir_all(&folder).map_err(|cause| format!("{}: {cause}", folder.display()))?;
        let earlier = fs::read_to_string(folder.join("loss.csv")).unwrap_or_default();
        let row = |line: &str| {
            line.split_once(',').and_then(|(step, loss)| step.parse().ok().zip(loss.parse().ok()))
        };
        let losses = earlier.lines().filter_map(row).filter(|&(step, _)| step <= done).collect();
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left")?;
        Ok(Progress {
            bar: ProgressBar::new(steps as u64).with_style(style).with_position(done as u64),
            folder,
            losses,
        })
    }

    pub fn record(&mut self, loss: f32) {
        self.bar.set_message(format!("loss {loss:.3e}"));
        self.bar.inc(1);
        self.losses.push((self.bar.position() as usize, loss));
    }

    /// Writes `loss.csv` and `loss.svg`.
    pub fn save(&self) -> Result<()> {
        let rows =
            String::from_iter(self.losses.iter().map(|(step, loss)| format!("{step},{loss}\n")));
        fs::write(self.folder.join("loss.csv"), format!("step,loss\n{rows}"))?;
        let points = self.losses.iter().map(|&(step, loss)| (step as f32, loss)).collect();
        let chart = Chart::logarithmic("Loss", "step").line("loss", points);
        plot::save(self.folder.join("loss.svg"), &[chart])
    }

    pub fn finish(self) -> Result<()> {
        self.bar.finish_and_clear();
        self.save()?;
        if let Some(((_, first), (steps, last))) = self.losses.first().zip(self.losses.last()) {
            let plot = self.folder.join("loss.svg");
            println!(
                "in {steps} steps the loss went from {first:.3e} to {last:.3e}; see {}",
                plot.display()
            );
        }
        Ok(())
    }
}
