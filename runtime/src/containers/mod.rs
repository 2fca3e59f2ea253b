//! What programs would otherwise write by hand on maps, arrays and messages.

mod counter;
mod counts;
mod join;
mod pool;
mod set;
mod sort;

pub use counter::Counter;
pub use pool::Tasks;
pub use set::DistributedSet;

use crate::array::Layout;
use crate::team::Call;
use crate::{Array, Element, Result, Sum, Team};

impl Team {
    /// Makes an array of every PE's `elements`, joined in order, in the [`Block`](Layout::Block) layout. They may differ in
    /// number. Collective.
    #[track_caller]
    pub fn array_from_local<T: Element>(&self, elements: &[T]) -> Result<Array<T>> {
        let call = Call::new("array_from_local").of::<T>();
        self.meet(call)?;
        self.join_into_array(call, elements, Layout::Block)
    }

    #[track_caller]
    pub(crate) fn join_into_array<T: Element>(&self, call: Call, own: &[T], layout: Layout) -> Result<Array<T>> {
        let start = self.exclusive_scan(own.len(), Sum)?.unwrap_or(0);
        let array = self.array(self.all_reduce(own.len(), Sum)?, layout)?;
        self.settle(call, call.name, array.put(start, own)).map(|()| array)
    }
}
