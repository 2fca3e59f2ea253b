//! Streaming a long series of small requests to their owners in bounded memory, with the answers in order.

use std::collections::VecDeque;
use std::task::Poll;

use crate::progress::may_wait;
use crate::runtime::Runtime;
use crate::{Error, Pending, Result, Team};

/// Sorts requests by owner, one *round* at a time.
pub(crate) trait Dealer {
    /// An owner's answers, in the order of its requests.
    type Answers: IntoIterator<IntoIter: Default>;

    /// How many rounds may be under way. With one, each owner gets its requests in order.
    const WINDOW: usize;

    /// Whether there are any answers.
    const FETCHES: bool;

    /// Takes requests until an owner has enough for a message, and returns whether there may be more. If they have
    /// answers, it lists the owner of each. After an error, those taken before it are still to be sent.
    fn deal(&mut self, owners: &mut Vec<u32>) -> Result<bool>;

    /// Sends `pe` its requests, if it has any.
    fn send(&mut self, pe: usize) -> Option<Pending<Self::Answers>>;
}

struct Round<A> {
    owners: Vec<u32>,
    calls: Vec<(usize, Pending<A>)>,
}

type Answer<D> = <<D as Dealer>::Answers as IntoIterator>::Item;

/// Runs a batch. Even if it fails, nothing is under way when it returns.
pub(crate) async fn stream<D: Dealer>(team: &Team, mut dealer: D, results: &mut impl Extend<Answer<D>>) -> Result<()> {
    let (me, pes) = (team.my_pe(), team.num_pes());
    let (mut rounds, mut spare) = (VecDeque::with_capacity(D::WINDOW), Vec::new());
    let mut failure = None;
    let dealt = loop {
        let mut owners = std::mem::take(&mut spare);
        owners.clear();
        let more = dealer.deal(&mut owners);
        if rounds.len() == D::WINDOW
            && let Some(oldest) = rounds.pop_front()
        {
            spare = finish::<D>(oldest, pes, &mut failure, results).await;
        }
        if failure.is_some() {
            break Ok(());
        }
        // Each PE starts with its neighbour, and does its own share while the others' travel.
        let mut calls: Vec<_> = (me + 1..pes).chain(0..me).filter_map(|pe| Some((pe, dealer.send(pe)?))).collect();
        let flushed = team.rt.flush();
        calls.extend(dealer.send(me).map(|call| (me, call)));
        rounds.push_back(Round { owners, calls });
        match flushed.and(more) {
            Ok(true) => failure = breathe(&team.rt).await.err(),
            over => break over.map(drop),
        }
    };
    for round in rounds {
        finish::<D>(round, pes, &mut failure, results).await;
    }
    failure.map_or(dealt, Err)
}

/// Awaits a round and, unless something has failed, passes on its answers. Returns its list of owners for reuse.
async fn finish<D: Dealer>(
    Round { owners, calls }: Round<D::Answers>,
    pes: usize,
    failure: &mut Option<Error>,
    results: &mut impl Extend<Answer<D>>,
) -> Vec<u32> {
    let mut answers = Vec::with_capacity(calls.len());
    for (pe, call) in calls {
        match call.await {
            Ok(answer) => answers.push((pe, answer)),
            Err(error) => drop(failure.get_or_insert(error)),
        }
    }
    if D::FETCHES && failure.is_none() {
        let mut queues: Vec<_> = (0..pes).map(|_| Default::default()).collect();
        answers.into_iter().for_each(|(pe, answer)| queues[pe] = answer.into_iter());
        results.extend(owners.iter().map(|&pe| queues[pe as usize].next().expect("an owner answers every request")));
    }
    owners
}

/// Lets this PE serve others in the middle of a long piece of work.
pub(crate) async fn breathe(rt: &Runtime) -> Result<()> {
    if may_wait() {
        return rt.poll_in_passing();
    }
    let mut has_yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(rt.engine.check());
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
