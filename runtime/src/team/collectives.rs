//! The public face of the collectives.

use super::{Data, DataMut, Element, Op, Private, Reducible, Team, collective};
use crate::{Pending, Result, Wire};

/// Collectives. Every PE of the team must make the same calls in the same order, with the same lengths, types, roots and
/// operators. If they do not, all of them get [`Error::Mismatch`](crate::Error::Mismatch), and the team stays usable.
/// Calls from several threads at once have no order, and fail with
/// [`Error::ConcurrentCollectives`](crate::Error::ConcurrentCollectives).
///
/// No PE finishes a collective before all have started it. Those that keep the length of their [`Data`] work in place
/// and hand it back, so one call serves a number, a vector, a mutable slice and a region; after an error its contents
/// are unspecified, as are those of the target of an `_into` form. An `_async` form takes its place in the order when it is
/// called, and runs in the background. Give handlers that start collectives a team of their own, and
/// [`quiesce`](crate::World::quiesce) before the program ends.
impl Team {
    /// Combines the PEs' data element by element, and gives every PE the same bits. It also takes a `bool` or a
    /// [tuple](crate::Scalar).
    ///
    /// ```
    /// use lamellae::{And, Min, Sum};
    ///
    /// # lamellae::run(|world| {
    /// assert_eq!(world.all_reduce(1, Sum)?, world.num_pes());
    /// let mut range = [0.5, 2.0];
    /// world.all_reduce(&mut range, |a: f64, b: f64| a.max(b))?;
    /// assert!(world.all_reduce(range[0] < 1.0, And)?);
    /// let (least, owner) = world.all_reduce((range[1], world.my_pe()), Min)?;
    /// assert_eq!((least, owner), (2.0, 0));
    /// # Ok::<(), lamellae::Error>(()) }).unwrap();
    /// ```
    #[inline]
    #[track_caller]
    pub fn all_reduce<D: Reducible, O: Op<D::Item>>(&self, data: D, op: O) -> Result<D> {
        data.all_reduce(self, op, Private)
    }

    /// Starts an [`all_reduce`](Self::all_reduce).
    #[track_caller]
    pub fn all_reduce_async<D: Reducible + Send + 'static, O: Op<D::Item> + Send>(&self, data: D, op: O) -> Pending<D> {
        data.all_reduce_async(self, op, Private)
    }

    collective! {
        /// Completes the puts and atomics of all of this PE's contexts, and then waits for every PE of the team. It does
        /// not wait for active messages; [`World::quiesce`](crate::World::quiesce) does.
        fn barrier, barrier_async []() -> () = barrier_quickly;

        /// Waits for every PE of the team, and completes nothing.
        fn sync, sync_async []() -> () = sync_quickly;

        /// Replaces `data` with the root's.
        fn broadcast, broadcast_async [D: DataMut](root: usize, data: D) -> D = broadcast_quickly;

        /// An [`all_reduce`](Self::all_reduce) of `source` whose result goes to `target`.
        fn all_reduce_into, all_reduce_into_async
            [S: Data, D: DataMut<Element = S::Element>, O: Op<S::Element>](source: S, target: D, op: O) -> D;

        /// An [`all_reduce`](Self::all_reduce) whose result only the root gets. The others' data is left as it is.
        fn reduce, reduce_async [D: DataMut, O: Op<D::Element>](root: usize, data: D, op: O) -> Option<D>;

        /// Combines the PEs' data, and gives each its share of the result, cut as by [`scatter`](Self::scatter).
        fn reduce_scatter, reduce_scatter_async [D: Data, O: Op<D::Element>](data: D, op: O) -> Vec<D::Element>;

        /// Combines the data of the PEs up to and including this one, in order.
        fn scan, scan_async [D: DataMut, O: Op<D::Element>](data: D, op: O) -> D;

        /// Combines the data of the PEs before this one, in order. PE 0 gets `None`.
        fn exclusive_scan, exclusive_scan_async [D: DataMut, O: Op<D::Element>](data: D, op: O) -> Option<D>;

        /// Gives the root every PE's data, joined in order.
        fn gather, gather_async [D: Data](root: usize, data: D) -> Option<Vec<D::Element>>;

        /// A [`gather`](Self::gather) whose result goes to the root's `target`. The others' is left as it is, and may be empty.
        fn gather_into, gather_into_async [S: Data, D: DataMut<Element = S::Element>](root: usize, source: S, target: D) -> D;

        /// Gives the root every PE's data, whose lengths may differ.
        fn gather_varying, gather_varying_async [D: Data](root: usize, data: D) -> Option<Vec<Vec<D::Element>>>;

        /// Gives every PE every PE's data, joined in order.
        fn all_gather, all_gather_async [D: Data](data: D) -> Vec<D::Element> = all_gather_quickly;

        /// An [`all_gather`](Self::all_gather) whose result goes to `target`.
        fn all_gather_into, all_gather_into_async [S: Data, D: DataMut<Element = S::Element>](source: S, target: D) -> D
            = all_gather_into_quickly;

        /// Gives every PE every PE's data, whose lengths may differ.
        fn all_gather_varying, all_gather_varying_async [D: Data](data: D) -> Vec<Vec<D::Element>>;

        /// Cuts the root's data into a share for each PE; if it does not divide evenly, the first shares are one element
        /// longer. The data of the other PEs is ignored, and may be empty.
        fn scatter, scatter_async [D: Data](root: usize, data: D) -> Vec<D::Element>;

        /// A [`scatter`](Self::scatter) whose result goes to `target`, which must be as long as this PE's share.
        fn scatter_into, scatter_into_async [S: Data, D: DataMut<Element = S::Element>](root: usize, source: S, target: D) -> D;

        /// Cuts `data` into an equal block for each PE, and returns the blocks that were meant for this one, joined.
        fn all_to_all, all_to_all_async [D: Data](data: D) -> Vec<D::Element> = all_to_all_quickly;

        /// An [`all_to_all`](Self::all_to_all) whose result goes to `target`.
        fn all_to_all_into, all_to_all_into_async [S: Data, D: DataMut<Element = S::Element>](source: S, target: D) -> D
            = all_to_all_into_quickly;

        /// Sends each PE its block, of any length, and returns the block from each.
        fn all_to_all_varying, all_to_all_varying_async [T: Element](blocks: Vec<Vec<T>>) -> Vec<Vec<T>>;

        /// Gives every PE the root's value, which may hold handles. The other PEs pass `None`.
        fn broadcast_value, broadcast_value_async
            [T: Wire](root: usize, value: Option<T>) -> T;

        /// Gives the root every PE's value, which may hold handles.
        fn gather_value, gather_value_async
            [T: Wire](root: usize, value: T) -> Option<Vec<T>>;

        /// Gives every PE every PE's value, which may hold handles.
        fn all_gather_value, all_gather_value_async [T: Wire](value: T) -> Vec<T>;
    }
}
