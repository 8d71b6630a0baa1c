//! Where a run finds each of a plan's buffers, which loops change between their steps.

/// The bytes of a buffer from an offset on. Buffers go by their position in the plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub buffer: usize,
    pub offset: usize,
}

/// The place that stands for each buffer. Until a loop moves it, that is the buffer itself.
#[derive(Default)]
pub(crate) struct Places(Vec<Place>);

impl Place {
    pub fn start_of(buffer: usize) -> Place {
        Place { buffer, offset: 0 }
    }

    /// The place so many bytes further on.
    pub fn after(self, bytes: usize) -> Place {
        Place { offset: self.offset + bytes, ..self }
    }
}

impl Places {
    pub fn of(&self, buffer: usize) -> Place {
        self.0.get(buffer).copied().unwrap_or(Place::start_of(buffer))
    }

    pub fn set(&mut self, buffer: usize, place: Place) {
        self.0.extend((self.0.len()..=buffer).map(Place::start_of));
        self.0[buffer] = place;
    }

    pub fn swap(&mut self, a: usize, b: usize) {
        let [of_a, of_b] = [self.of(a), self.of(b)];
        self.set(a, of_b);
        self.set(b, of_a);
    }
}
