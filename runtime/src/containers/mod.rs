//! What programs would otherwise write by hand on maps, arrays and messages.

mod counter;
mod join;
mod pool;
mod set;
mod sort;

pub use counter::Counter;
pub use pool::Tasks;
pub use set::DistributedSet;

use crate::array::Layout;
use crate::base::check_may_wait;
use crate::team::Call;
use crate::{Array, Element, Result, Sum, Team};

/// Meets the other PEs, and fails on all if `outcome`, which is that of `what`, is a failure on any.
#[track_caller]
pub(crate) fn agree<T>(team: &Team, what: &'static str, outcome: Result<T>) -> Result<T> {
    team.run(what, async |coll| coll.settle(Call::new(what), what, outcome).await)
}

/// Fails unless every PE makes `call` with `arguments` that read alike.
#[cfg(any(feature = "files", feature = "grid"))]
#[track_caller]
pub(crate) fn check_same(team: &Team, call: &str, arguments: &str) -> Result<()> {
    let mine = format!("PE {} called {call} with {arguments}", team.my_pe());
    let first = team.broadcast_value(0, Some(mine.clone()))?;
    let differs = first.split_once(" called ").map(|it| it.1) != mine.split_once(" called ").map(|it| it.1);
    match team.all_reduce(if differs { team.my_pe() } else { 0 }, crate::Max)? {
        0 => Ok(()),
        other => Err(crate::Error::Mismatch { first, second: team.broadcast_value(other, Some(mine))? }),
    }
}

impl Team {
    /// Makes an array of every PE's `elements`, joined in order, in the [`Block`](Layout::Block) layout. They may differ in
    /// number. Collective.
    #[track_caller]
    pub fn array_from_local<T: Element>(&self, elements: &[T]) -> Result<Array<T>> {
        self.join_into_array("array_from_local", elements, Layout::Block)
    }

    #[track_caller]
    pub(crate) fn join_into_array<T: Element>(
        &self,
        call: &'static str,
        own: &[T],
        layout: Layout,
    ) -> Result<Array<T>> {
        check_may_wait(call)?;
        let start = self.exclusive_scan(own.len(), Sum)?.unwrap_or(0);
        let array = self.array(self.all_reduce(own.len(), Sum)?, layout)?;
        agree(self, call, array.put(start, own)).map(|()| array)
    }
}
