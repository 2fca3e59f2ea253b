//! Streaming a long series of small requests to their owners in bounded memory, with the answers in order.

use std::collections::VecDeque;
use std::task::Poll;

use crate::base::{Progress, may_wait};
use crate::runtime::Runtime;
use crate::{Pending, Result, Team};

/// Sorts requests by owner, one *round* at a time.
pub(crate) trait Sorter {
    /// The answer to one request, and an owner's answers in the order of its requests.
    type Answer;
    type Answers: Default;

    /// How many rounds may be under way. With one, each owner gets its requests in order.
    fn window() -> usize;

    /// Takes requests until an owner has enough for a call, and returns whether there may be more. If they have
    /// answers, it notes in `order` where each went. After an error, those taken before it are still to be sent.
    fn sort_round(&mut self, order: &mut Vec<u32>) -> Result<bool>;

    /// Sends `pe` its requests, if it has any. Before the last round, it may keep a few that have no answers.
    fn send(&mut self, pe: usize) -> Option<Pending<Self::Answers>>;

    /// Passes on the answers that each PE gave to a round, in the order of the requests.
    fn merge(&self, order: &[u32], answers: Vec<Self::Answers>, results: &mut impl Extend<Self::Answer>);
}

struct Round<A> {
    order: Vec<u32>,
    calls: Vec<(usize, Pending<A>)>,
    /// The answers to its earlier calls, by PE.
    answers: Vec<(usize, A)>,
}

/// A round goes to this many PEs at a time, so that the calls under way do not grow with the job.
const FAN: usize = 512;

/// Runs a batch. Even if it fails, nothing is under way when it returns.
pub(crate) async fn stream<D: Sorter>(team: &Team, mut sorter: D, results: &mut impl Extend<D::Answer>) -> Result<()> {
    let (me, pes) = (team.my_pe(), team.num_pes());
    let (mut rounds, mut spare) = (VecDeque::<Round<D::Answers>>::with_capacity(D::window()), Vec::new());
    // The next round, once it has been sorted; whether there may be more after it; and the first call that failed.
    let (mut sorted, mut more, mut failure) = (None, Ok(true), None);
    loop {
        if sorted.is_none() && failure.is_none() && more == Ok(true) {
            spare.clear();
            more = sorter.sort_round(&mut spare);
            sorted = Some(std::mem::take(&mut spare));
        }
        if let Some(order) = sorted.take_if(|_| rounds.len() < D::window() && failure.is_none()) {
            // Each PE starts with its neighbour, and does its own share while the others' travel.
            let (mut calls, mut answers) = (Vec::new(), Vec::new());
            for first in (1..pes).step_by(FAN) {
                let some = (first..pes.min(first + FAN)).map(|distance| (me + distance) % pes);
                let earlier =
                    std::mem::replace(&mut calls, some.filter_map(|pe| Some((pe, sorter.send(pe)?))).collect());
                // The last calls of a batch in the background share their frames, as other messages of handlers do.
                if may_wait() || more == Ok(true) || pes > FAN {
                    failure = failure.or(team.rt.flush().err());
                }
                let keep = |pe, answer| answers.extend((!order.is_empty()).then_some((pe, answer)));
                failure = failure.or(finish_all(earlier, keep).await.err());
            }
            calls.extend(sorter.send(me).map(|call| (me, call)));
            rounds.push_back(Round { order, calls, answers });
            if more == Ok(true) {
                failure = failure.or(yield_now(&team.rt).await.err());
            }
            continue;
        }
        let Some(Round { order, calls, answers: earlier }) = rounds.pop_front() else {
            return failure.map_or(more.map(drop), Err);
        };
        let mut answers: Vec<_> = (0..pes).map(|_| D::Answers::default()).collect();
        earlier.into_iter().for_each(|(pe, answer)| answers[pe] = answer);
        failure = failure.or(finish_all(calls, |pe, answer| answers[pe] = answer).await.err());
        if failure.is_none() {
            sorter.merge(&order, answers, results);
        }
        spare = order;
    }
}

/// How many bytes of requests a call should hold, when there are up to `waiting` for one PE.
///
/// Usually a call fits in one message. Over a network, a rendezvous costs about as much as three of those, so a call that can be
/// longer takes up to so many `messages`. A job that routes keeps its calls short, because a rendezvous goes direct;
/// and so does a batch in the background, whose calls count against the backlog limit.
pub(crate) fn call_size(rt: &Runtime, waiting: usize, messages: usize) -> usize {
    let one = rt.max_message * 15 / 16;
    if rt.all_mapped() || rt.routes.is_some() || !may_wait() || waiting < 3 * one { one } else { messages * one }
}

/// Awaits every call, even after one has failed, and passes each output to `take`.
pub(crate) async fn finish_all<K, R>(calls: Vec<(K, Pending<R>)>, mut take: impl FnMut(K, R)) -> Result<()> {
    let mut outcome = Ok(());
    for (key, call) in calls {
        outcome = outcome.and(call.await.map(|output| take(key, output)));
    }
    outcome
}

/// Lets this PE serve others in the middle of a long piece of work.
pub(crate) async fn yield_now(rt: &Runtime) -> Result<()> {
    if may_wait() {
        return rt.poll_in_passing();
    }
    let mut has_yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(rt.check());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

/// Takes the results of a batch that has none.
pub(crate) struct Discard;

impl<T> Extend<T> for Discard {
    fn extend<I: IntoIterator<Item = T>>(&mut self, _: I) {}
}
