//! Progress bars on stderr, if that is a terminal.
//!
//! The library draws nothing. It logs events with the target [`TARGET`] and the fields `task`,
//! `done`, `total` and perhaps `in_bytes`.

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

pub const TARGET: &str = "gradloom::progress";

/// Often enough for a spinner to look alive.
const TICK: Duration = Duration::from_millis(100);
const SPINNER: &str = "{spinner} {elapsed} loading and running the model";
const BYTES: &str = "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes}, {eta} left";
const COUNT: &str = "{wide_bar} {pos}/{len} {msg}, {eta} left";

static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
/// The bar of the task that the library last told of, until it is done.
static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

pub fn is_shown() -> bool {
    !SCREEN.is_hidden()
}

/// Takes the bars off the screen while `write` writes to it.
pub fn suspend<T>(write: impl FnOnce() -> T) -> T {
    if is_shown() { SCREEN.suspend(write) } else { write() }
}

/// Removes the bar of a task that has failed.
pub fn clear() {
    *current() = None;
}

/// Shows the time that a model has taken to load and run, until it is dropped.
pub fn spinner() -> ProgressBar {
    let spinner = add(ProgressBar::new_spinner(), SPINNER);
    if is_shown() {
        spinner.enable_steady_tick(TICK);
    }
    spinner
}

/// Shows a [`spinner`] during `work`, which must not write to stdout.
pub fn during<T>(work: impl FnOnce() -> T) -> T {
    let _spinner = spinner();
    work()
}

fn add(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    SCREEN.add(bar.with_style(style).with_finish(ProgressFinish::AndClear))
}

fn current() -> MutexGuard<'static, Option<ProgressBar>> {
    BAR.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Draws the library's progress.
pub struct Bars;

impl<S: Subscriber> Layer<S> for Bars {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut report = Report::default();
        event.record(&mut report);
        let Report { task: Some(task), done, total, in_bytes } = report else { return };
        let mut current = current();
        current.take_if(|bar| done >= total || bar.message() != task);
        if done < total {
            let template = if in_bytes { BYTES } else { COUNT };
            let bar = current.get_or_insert_with(|| {
                let bar = add(ProgressBar::new(total), template);
                bar.set_message(task);
                bar
            });
            bar.set_position(done);
        }
    }
}

#[derive(Default)]
struct Report {
    task: Option<String>,
    done: u64,
    total: u64,
    in_bytes: bool,
}

impl Visit for Report {
    fn record_str(&mut self, field: &Field, value: &str) {
        if field.name() == "task" {
            self.task = Some(value.into());
        }
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "done" => self.done = value,
            "total" => self.total = value,
            _ => {}
        }
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.in_bytes |= field.name() == "in_bytes" && value;
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}
