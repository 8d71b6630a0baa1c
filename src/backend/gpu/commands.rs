//! What a run asks of the GPU, and recording that.
//!
//! Outside loops a dispatch has one bind group. In a loop its state changes buffers and its slices
//! change offsets, so it has a group for each set of places that it meets.

use super::encoder::{Encoder, Watchdog};
use super::executable::{Argument, Executable};
use super::{Buffer, waves};
use crate::backend::places::{Place, Places};
use std::collections::HashMap;

/// The most groups for moved dispatches that are kept between submits. A recurrent network of a
/// thousand steps stays within it, and so makes its groups only once.
const MOST_MOVED_GROUPS: usize = 1 << 14;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Command {
    /// A dispatch by its position, with its own arguments.
    Dispatch(usize),
    /// One with others.
    Moved(usize, Vec<Argument>),
    Copy {
        from: Place,
        to: Place,
        bytes: usize,
    },
}

/// The bind group of each [`Command::Moved`].
#[derive(Default)]
pub(super) struct MovedGroups(HashMap<Command, wgpu::BindGroup>);

/// All that commands refer to.
pub(super) struct Recorder<'r> {
    pub executable: &'r Executable,
    pub buffers: &'r [Buffer],
    /// The group of each dispatch with its own arguments.
    pub groups: &'r [wgpu::BindGroup],
    pub moved: &'r MovedGroups,
}

impl Command {
    /// The dispatch at a position, on the present `places` of its buffers.
    pub fn dispatch(executable: &Executable, at: usize, places: &Places) -> Command {
        let own = &executable.dispatches[at].arguments;
        let moved = own.iter().map(|argument| {
            let Place { buffer, offset } = places.of(argument.buffer).after(argument.offset);
            Argument { buffer, offset, ..*argument }
        });
        if moved.clone().eq(own.iter().copied()) {
            Command::Dispatch(at)
        } else {
            Command::Moved(at, moved.collect())
        }
    }

    pub fn is_dispatch(&self) -> bool {
        !matches!(self, Command::Copy { .. })
    }
}

impl MovedGroups {
    /// Makes the groups that `commands` need and that are not there yet.
    pub fn bind(&mut self, executable: &Executable, commands: &[Command], buffers: &[Buffer]) {
        if self.0.len() > MOST_MOVED_GROUPS {
            self.0.clear();
        }
        for command in commands {
            if let Command::Moved(at, arguments) = command
                && !self.0.contains_key(command)
            {
                let group = executable.dispatches[*at].bind_to(&executable.gpu, arguments, buffers);
                self.0.insert(command.clone(), group);
            }
        }
    }

    /// Keeps the groups all of whose buffers are `unchanged`.
    pub fn retain(&mut self, unchanged: impl Fn(usize) -> bool) {
        self.0.retain(|command, _| match command {
            Command::Moved(_, arguments) => arguments.iter().all(|own| unchanged(own.buffer)),
            _ => false,
        });
    }
}

impl Recorder<'_> {
    /// Neighbouring dispatches share a pass, which a copy must end.
    pub fn record(&self, encoder: &mut Encoder<'_>, commands: &[Command]) {
        for alike in commands.chunk_by(|a, b| a.is_dispatch() && b.is_dispatch()) {
            match alike[0] {
                Command::Copy { from, to, bytes } => encoder.transfer(|raw| {
                    raw.copy_buffer_to_buffer(
                        &self.buffers[from.buffer],
                        from.offset as u64,
                        &self.buffers[to.buffer],
                        to.offset as u64,
                        bytes as u64,
                    )
                }),
                _ => encoder.pass(|pass, watchdog| {
                    // Nothing moves past a gate, as no binding shows which dispatches depend on it.
                    let between_gates = alike.chunk_by(|a, b| !self.is_gate(a) && !self.is_gate(b));
                    between_gates.for_each(|commands| self.fill(pass, watchdog, commands));
                }),
            }
        }
    }

    pub fn dispatch(&self, pass: &mut wgpu::ComputePass<'_>, command: &Command) {
        let (at, group) = match command {
            &Command::Dispatch(at) => (at, &self.groups[at]),
            &Command::Moved(at, _) => (at, &self.moved.0[command]),
            Command::Copy { .. } => unreachable!("a pass holds no copy"),
        };
        let dispatch = &self.executable.dispatches[at];
        let Some(&offset) = self.executable.gates.offsets.get(&at) else {
            return dispatch.encode(pass, group);
        };
        pass.set_pipeline(&dispatch.pipeline.pipeline);
        pass.set_bind_group(0, group, &[]);
        pass.dispatch_workgroups_indirect(&self.buffers[self.executable.grids()], offset as u64);
    }

    /// Only a gate binds the buffer for grids.
    fn is_gate(&self, command: &Command) -> bool {
        let (Command::Dispatch(at) | Command::Moved(at, _)) = command else { return false };
        let Executable { dispatches, .. } = self.executable;
        dispatches[*at].arguments.iter().any(|own| own.buffer == self.executable.grids())
    }

    fn fill(
        &self,
        pass: &mut wgpu::ComputePass<'_>,
        watchdog: &Watchdog<'_>,
        commands: &[Command],
    ) {
        let Executable { gpu, dispatches, overlaps, .. } = self.executable;
        let encode = |pass: &mut wgpu::ComputePass<'_>, command: &Command| {
            if watchdog.spares() && !gpu.countdown.omits_dispatch() {
                self.dispatch(pass, command);
            }
        };
        if !overlaps {
            return commands.iter().for_each(|command| encode(pass, command));
        }
        let calls = Vec::from_iter(commands.iter().map(|command| match command {
            &Command::Dispatch(at) => (&dispatches[at].arguments[..], dispatches[at].grid),
            Command::Moved(at, arguments) => (&arguments[..], dispatches[*at].grid),
            Command::Copy { .. } => unreachable!("a pass holds no copy"),
        }));
        for wave in waves::waves(&calls, self.buffers.len()) {
            if wave.len() > 1 {
                waves::begin(pass, wave.iter().flat_map(|&at| calls[at].0), self.buffers);
            }
            wave.into_iter().for_each(|at| encode(pass, &commands[at]));
        }
    }
}
