//! A run's values on the host, in buffers that the next run reuses.

use crate::backend::arrays::{written, zeros};
use crate::backend::places::{Place, Places};
use crate::backend::spares::Spares;
use crate::plan::Home;
use crate::{Plan, Result};
use gradloom_ir::{Array, DType, Id, Type};
use smallvec::SmallVec;

pub(super) struct Frame<'p> {
    plan: &'p Plan,
    /// By their position in the plan. One is missing only while it is being written.
    blocks: Vec<Option<Block>>,
    pub places: Places,
    spares: Spares<Array>,
}

/// The bytes of an array from `start` on.
pub(super) struct Block {
    pub array: Array,
    pub start: usize,
}

/// Blocks that are out of their frame, each with its value's place there and bytes.
pub(super) struct Taken(SmallVec<[(Place, Block, usize); 4]>);

impl Taken {
    pub fn places(&mut self) -> SmallVec<[&mut [u8]; 4]> {
        let places = self.0.iter_mut().map(|(place, Block { array, start }, bytes)| {
            let all = array.bytes_mut().expect("a run has its buffers to itself");
            &mut all[*start + place.offset..][..*bytes]
        });
        places.collect()
    }
}

impl<'p> Frame<'p> {
    /// Takes or allocates every buffer. `spares` are arranged for `plan`, and `leaf` knows where
    /// stored values are.
    pub fn new(
        plan: &'p Plan,
        mut spares: Spares<Array>,
        leaf: impl Fn(Id) -> Result<Block>,
    ) -> Result<Frame<'p>> {
        let buffers = &plan.memory.host.buffers;
        let block = |((&home, &bytes), made): ((&Home, &usize), &mut Vec<Array>)| match home {
            Home::Leaf(id) => leaf(id),
            Home::Output(id) => Ok(Block { array: spare(made, &plan.graph[id].ty)?, start: 0 }),
            Home::Shared(_) | Home::Moving(_) => {
                Ok(Block { array: spare(made, &Type::new(DType::U8, &[bytes]))?, start: 0 })
            }
        };
        let blocks = buffers
            .iter()
            .zip(&mut spares.made)
            .map(|pair| block(pair).map(Some))
            .collect::<Result<_>>()?;
        Ok(Frame { plan, blocks, places: Places::default(), spares })
    }

    pub fn bytes(&self, id: Id) -> &[u8] {
        let place = self.place(id);
        let Block { array, start } = self.block(place);
        &array.view()[*start + place.offset..][..self.plan.graph[id].ty.bytes()]
    }

    /// A value that later steps do not change. It is a copy only if it is not an array of its own.
    pub fn array(&self, id: Id) -> Array {
        let array = &self.block(self.place(id)).array;
        let ty = &self.plan.graph[id].ty;
        let host = &self.plan.memory.host;
        let is_shared = matches!(
            host.buffers.get_index(host.values[&id]),
            Some((Home::Shared(_) | Home::Moving(_), _))
        );
        if array.ty() == ty && !is_shared {
            return array.clone();
        }
        Array::build(ty.clone(), |copy| copy.copy_from_slice(self.bytes(id)))
    }

    /// Gives `new` the elements of `old`, in a buffer that nothing else sees. If they have one
    /// buffer and that is so already, this costs nothing.
    pub fn inherit(&mut self, old: Id, new: Id) -> Result<()> {
        let buffer = self.place(new).buffer;
        if buffer != self.place(old).buffer {
            self.write(&[new], |host, new| new[0].copy_from_slice(host.bytes(old)));
        } else if self.blocks[buffer].as_mut().is_some_and(|own| own.array.bytes_mut().is_none()) {
            let copy = |bytes: &mut [u8]| {
                bytes.copy_from_slice(self.bytes(old));
                Ok(())
            };
            self.blocks[buffer] =
                Some(Block { array: written(&self.plan.graph[old].ty, copy)?, start: 0 });
        }
        Ok(())
    }

    /// Lets `fill` overwrite some values while it reads others.
    pub fn write<T>(&mut self, ids: &[Id], fill: impl FnOnce(&Self, &mut [&mut [u8]]) -> T) -> T {
        let mut taken = self.take(ids);
        let outcome = fill(self, &mut taken.places());
        self.put_back(taken);
        outcome
    }

    /// Lends out the buffers of some values, to be overwritten.
    pub fn take(&mut self, ids: &[Id]) -> Taken {
        let take = |id: &Id| {
            let place = self.place(*id);
            Some((place, self.blocks[place.buffer].take()?, self.plan.graph[*id].ty.bytes()))
        };
        Taken(ids.iter().filter_map(take).collect())
    }

    pub fn put_back(&mut self, taken: Taken) {
        taken.0.into_iter().for_each(|(place, block, _)| self.blocks[place.buffer] = Some(block));
    }

    /// The buffers for a later run.
    pub fn finish(mut self) -> Spares<Array> {
        for ((home, block), made) in
            self.plan.memory.host.buffers.keys().zip(self.blocks).zip(&mut self.spares.made)
        {
            if let (Home::Output(_) | Home::Shared(_) | Home::Moving(_), Some(block)) =
                (home, block)
            {
                made.insert(0, block.array);
                made.truncate(2);
            }
        }
        self.spares
    }

    fn place(&self, id: Id) -> Place {
        self.places.of(self.plan.memory.host.values[&id])
    }

    fn block(&self, place: Place) -> &Block {
        self.blocks[place.buffer].as_ref().expect("no kernel reads a buffer that it writes")
    }
}

fn spare(made: &mut Vec<Array>, ty: &Type) -> Result<Array> {
    let free = made.iter_mut().position(|array| array.bytes_mut().is_some());
    free.map_or_else(|| zeros(ty), |at| Ok(made.remove(at)))
}
