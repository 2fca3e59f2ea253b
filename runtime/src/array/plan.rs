//! Routing a list of indices once, to gather from them or scatter to them many times.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use super::buckets::BLOCK;
use super::request::Load;
use super::routes::{Builder, Routes};
use super::shard::View;
use super::{Array, Index, Mode, Writable};
use crate::base::CallSite;
use crate::batch::Discard;
use crate::team::Private;
use crate::update::{Combine, Update};
use crate::{Element, Error, Pending, Result};

/// A list of indices that has been checked, rid of duplicates and sorted by owner. Make one with [`Array::plan`].
///
/// It serves every array of the same length and layout on as many PEs, whatever its type and mode. Clones share one list.
///
/// ```
/// use lamellae::array::Layout;
/// use lamellae::update::Add;
///
/// # lamellae::run(|world| {
/// let levels = world.array::<f64>(100, Layout::Block)?;
/// let plan = levels.plan([7, 93, 7])?;
/// for _step in 0..10 {
///     levels.scatter(Add, &plan, [0.5, 2.0, 0.5])?;
/// }
/// world.barrier()?;
/// let (mut found, pes) = ([0.0; 3], world.num_pes() as f64);
/// levels.gather(&plan, &mut found)?;
/// assert_eq!(found, [10.0 * pes, 20.0 * pes, 10.0 * pes]);
/// # Ok::<(), lamellae::Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
#[doc(alias = "VecScatter", alias = "inspector")]
pub struct Plan(Arc<Routes>);

impl Plan {
    /// How many indices it was made of.
    pub fn len(&self) -> usize {
        self.0.positions.len()
    }

    /// Whether that was none.
    pub fn is_empty(&self) -> bool {
        self.0.positions.is_empty()
    }

    /// How many different indices there are.
    pub fn distinct_len(&self) -> usize {
        self.0.offsets.len()
    }

    /// For each index, in order, where [`gather_distinct`](Array::gather_distinct) puts its element. A sparse matrix can
    /// use these as its column numbers.
    pub fn positions(&self) -> &[u32] {
        &self.0.positions
    }

    /// One operand for each distinct index, if two are as good as one.
    #[inline(never)]
    fn merge<T, U: Update<T, Operand: Element>>(
        &self,
        mut operands: impl Iterator<Item = U::Operand>,
    ) -> Result<Operands<U::Operand>> {
        // Naming the constant, instead of capturing it, lets its function be inlined.
        let merger = || U::COMBINE.or(U::ROUNDED.map(|rounded| rounded.combine));
        let Some(Combine { nothing, .. }) = merger() else {
            let each = Vec::from_iter(operands.take(self.len() + 1));
            return fits("operands", each.len(), self.len()).map(|()| Operands::Each(each));
        };
        let (mut totals, mut count, mut refusal) = (vec![nothing; self.distinct_len()], 0, None);
        let table = &mut totals[..];
        for (&position, operand) in self.positions().iter().zip(operands.by_ref()) {
            if let Some(Combine { combine, .. }) = merger() {
                table[position as usize] = combine(table[position as usize], operand);
            }
            (count, refusal) = (count + 1, refusal.or(U::refuse(&operand)));
        }
        if let Some(reason) = refusal {
            return Err(Error::InvalidArgument(format!("cannot scatter one of the operands: {reason}")));
        }
        fits("operands", count + operands.take(1).count(), self.len()).map(|()| Operands::Merged(totals))
    }
}

enum Operands<O> {
    Merged(Vec<O>),
    Each(Vec<O>),
}

fn fits(what: &str, given: usize, wanted: usize) -> Result<()> {
    // An iterator is not counted to its end.
    let count = || if given > wanted { "more".into() } else { format!("only {given}") };
    let cause = || Error::InvalidArgument(format!("the plan needs {wanted} {what}, and was given {}", count()));
    if given == wanted { Ok(()) } else { Err(cause()) }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan").field("len", &self.len()).field("distinct_len", &self.distinct_len()).finish()
    }
}

impl<T: Element> View<T> {
    fn check_plan(&self, plan: &Plan) -> Result<()> {
        self.rt().check()?;
        if plan.0.shape == (self.shard.spread, self.start..self.start + self.len) {
            return Ok(());
        }
        Err(Error::InvalidArgument(
            "the plan was made for an array of another length or layout, or for another range of one; make one for this".into(),
        ))
    }

    async fn gather_distinct(&self, plan: &Plan, target: &mut [T]) -> Result<()> {
        fits("places for distinct elements", target.len(), plan.distinct_len())?;
        self.check_plan(plan)?;
        self.replay::<Load, true>(&plan.0, &vec![(); target.len()], target).await
    }

    async fn gather_each(&self, plan: &Plan, target: &mut [T]) -> Result<()> {
        fits("places for elements", target.len(), plan.len())?;
        let mut distinct = bytemuck::zeroed_vec(plan.distinct_len());
        self.gather_distinct(plan, &mut distinct).await?;
        target.iter_mut().zip(plan.positions()).for_each(|(place, &position)| *place = distinct[position as usize]);
        Ok(())
    }

    async fn scatter<U: Update<T, Operand: Element>>(&self, plan: &Plan, operands: Operands<U::Operand>) -> Result<()> {
        self.check_plan(plan)?;
        let each = match operands {
            Operands::Merged(totals) => return self.replay::<U, false>(&plan.0, &totals, &mut []).await,
            Operands::Each(_) if const { U::COMBINE.is_some() || U::ROUNDED.is_some() } => unreachable!("they merge"),
            Operands::Each(each) => each,
        };
        let (Routes { offsets, owners, positions, .. }, mut indices) = (&*plan.0, vec![0; plan.distinct_len()]);
        for (pe, at) in owners.iter().flat_map(|(pe, all)| all.clone().map(|at| (*pe, at))) {
            indices[at] = self.shard.spread.index(pe, offsets.slice(at..at + 1).get(0)) - self.start;
        }
        let indices = Vec::from_iter(positions.iter().map(|&position| indices[position as usize]));
        self.batch::<U, false>(indices.into_iter().zip(each), &mut Discard).await
    }
}

/// Plans, for programs that use the same indices at every step. None of these calls is collective.
impl<T: Element, M: Mode> Array<T, M> {
    /// Makes a [`Plan`] of `indices`. It sends nothing, and keeps 4 bytes for each index and 4 for each distinct one.
    #[track_caller]
    pub fn plan(&self, indices: impl IntoIterator<Item: Index>) -> Result<Plan> {
        let (indices, call) = (indices.into_iter(), CallSite::new("plan"));
        let (mut builder, mut block) = (Builder::new(&self.view, indices.size_hint().0), [0; BLOCK]);
        let left = { indices }.try_fold(0, |at, index| {
            block[at] = index.widen(Private);
            if at + 1 < BLOCK { Ok(at + 1) } else { call.check(builder.add(&mut block)).map(|()| 0) }
        })?;
        call.check(builder.add(&mut block[..left])).map(|()| Plan(Arc::new(builder.finish())))
    }

    /// Fills `target` with the element at each of the plan's indices, in order. Each distinct element is read once.
    #[track_caller]
    pub fn gather(&self, plan: &Plan, target: &mut [T]) -> Result<()> {
        self.view.wait("gather", self.view.gather_each(plan, target))
    }

    /// Starts a [`gather`](Self::gather), and gives `target` back.
    #[track_caller]
    pub fn gather_async(&self, plan: &Plan, mut target: Vec<T>) -> Pending<Vec<T>> {
        let (view, plan) = (self.view.clone(), plan.clone());
        Pending::begin(self.view.rt(), async move { view.gather_each(&plan, &mut target).await.map(|()| target) })
    }

    /// Fills `target` with the plan's [distinct](Plan::distinct_len) elements, at their [positions](Plan::positions). It
    /// is quicker than [`gather`](Self::gather) if indices repeat.
    #[track_caller]
    pub fn gather_distinct(&self, plan: &Plan, target: &mut [T]) -> Result<()> {
        self.view.wait("gather_distinct", self.view.gather_distinct(plan, target))
    }

    /// Starts a [`gather_distinct`](Self::gather_distinct), and gives `target` back.
    #[track_caller]
    pub fn gather_distinct_async(&self, plan: &Plan, mut target: Vec<T>) -> Pending<Vec<T>> {
        let (view, plan) = (self.view.clone(), plan.clone());
        Pending::begin(self.view.rt(), async move { view.gather_distinct(&plan, &mut target).await.map(|()| target) })
    }
}

impl<T: Element, M: Writable> Array<T, M> {
    /// Updates the element at each of the plan's indices with the operand at the same place in `operands`. If there are
    /// too few or too many, it changes nothing.
    ///
    /// The operands for one element are [combined](Update::COMBINE) first if the update allows, and so are those of a
    /// floating-point `Add` or `Sub`. Otherwise it is a [`batch_update`](Self::batch_update).
    #[doc(alias = "scatter_add")]
    #[track_caller]
    pub fn scatter<U: Update<T, Operand: Element>>(
        &self,
        _update: U,
        plan: &Plan,
        operands: impl IntoIterator<Item: Borrow<U::Operand>>,
    ) -> Result<()> {
        let operands = plan.merge::<T, U>(operands.into_iter().map(|operand| *operand.borrow()))?;
        self.view.wait("scatter", self.view.scatter::<U>(plan, operands))
    }

    /// Takes the operands now, and starts a [`scatter`](Self::scatter).
    #[track_caller]
    pub fn scatter_async<U: Update<T, Operand: Element>>(
        &self,
        _update: U,
        plan: &Plan,
        operands: impl IntoIterator<Item: Borrow<U::Operand>>,
    ) -> Pending<()> {
        let operands = plan.merge::<T, U>(operands.into_iter().map(|operand| *operand.borrow()));
        let (view, plan) = (self.view.clone(), plan.clone());
        Pending::begin(self.view.rt(), async move { view.scatter::<U>(&plan, operands?).await })
    }
}
