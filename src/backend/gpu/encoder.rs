//! Recording the commands of one submit, with the marks that [prove](super::completion) its end.

use super::Gpu;
use super::completion::{Marker, Receipt};
use super::fault::Countdown;
use std::cell::Cell;

/// The commands of one submit.
pub(super) struct Commands {
    pub buffer: wgpu::CommandBuffer,
    pub marks: u32,
    pub receipt: Option<Receipt>,
}

pub(super) struct Encoder<'g> {
    raw: wgpu::CommandEncoder,
    marker: Option<&'g Marker>,
    marks: u32,
    receipt: Option<Receipt>,
    /// Whether a mark or a receipt follows all that has been recorded.
    is_vouched_for: bool,
    watchdog: Watchdog<'g>,
}

/// Plays [`Fault::Kill`](super::Fault::Kill): it leaves out one command and the rest of its submit.
pub(super) struct Watchdog<'g> {
    countdown: &'g Countdown,
    has_struck: Cell<bool>,
}

impl Watchdog<'_> {
    /// Whether the next command runs.
    pub fn spares(&self) -> bool {
        self.has_struck.set(self.has_struck.get() || self.countdown.kills_submit());
        !self.has_struck.get()
    }
}

impl Gpu {
    pub(super) fn record(&self, encode: impl FnOnce(&mut Encoder<'_>)) -> Commands {
        let mut encoder = Encoder {
            raw: self.device.create_command_encoder(&Default::default()),
            marker: self.marker(),
            marks: 0,
            receipt: None,
            is_vouched_for: false,
            watchdog: Watchdog { countdown: &self.countdown, has_struck: Cell::new(false) },
        };
        encode(&mut encoder);
        if !encoder.is_vouched_for {
            encoder.mark();
        }
        Commands { buffer: encoder.raw.finish(), marks: encoder.marks, receipt: encoder.receipt }
    }
}

impl Encoder<'_> {
    /// Records commands outside any pass, such as copies.
    pub fn transfer(&mut self, encode: impl FnOnce(&mut wgpu::CommandEncoder)) {
        self.is_vouched_for = false;
        if self.watchdog.spares() {
            encode(&mut self.raw);
        }
    }

    /// Records a pass with the dispatches of `fill`.
    pub fn pass(&mut self, fill: impl FnOnce(&mut wgpu::ComputePass<'_>, &Watchdog<'_>)) {
        let pass = &mut self.raw.begin_compute_pass(&Default::default());
        fill(pass, &self.watchdog);
        if let Some(marker) = self.marker {
            self.marks += 1;
            if self.watchdog.spares() {
                marker.mark(pass);
            }
        }
        self.is_vouched_for = true;
    }

    /// Records a pass with only a mark, if the GPU needs marks.
    pub fn mark(&mut self) {
        if self.marker.is_some() {
            self.pass(|_, _| ());
        }
    }

    /// Ends the submit with a receipt at the start of `staging`, whose reader must check it.
    pub fn end_with_receipt(&mut self, receipt: &Receipt, staging: &wgpu::Buffer) {
        if let Some(marker) = self.marker {
            self.transfer(|raw| marker.copy_count(raw, staging));
            self.receipt = Some(receipt.clone());
        }
        self.is_vouched_for = true;
    }

    /// Has all of `staging` mapped for reading once the submit is done.
    pub fn map_on_submit(
        &self,
        staging: &wgpu::Buffer,
        callback: impl FnOnce(Result<(), wgpu::BufferAsyncError>) + Send + 'static,
    ) {
        self.raw.map_buffer_on_submit(staging, wgpu::MapMode::Read, .., callback);
    }
}
