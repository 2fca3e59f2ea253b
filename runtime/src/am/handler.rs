//! Running the messages of one run.

use std::any::type_name;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use lamellae_core::Pe;

use super::Am;
use super::reply::{Caller, Fault};
use super::wire::take_record;
use crate::error::ThinResult;
use crate::observe::Kind;
use crate::progress::{Duty, catching, take_message};
use crate::runtime::Runtime;
use crate::{World, codec};

/// The records of a run that have yet to be handled.
pub(super) struct Run<'a> {
    pub(super) rt: &'a Runtime,
    pub(super) from: Pe,
    pub(super) wants_reply: bool,
    /// No messages follow in the frame.
    pub(super) is_last: bool,
    pub(super) count: u32,
    pub(super) records: &'a [u8],
}

/// A place for a handler's future. It is reused for as long as handlers finish on their first poll.
type Place<F> = Pin<Box<Option<F>>>;

/// `Box::pin(None)` would copy a whole future's worth of bytes, and stall on the tag that was just written among them.
#[inline(always)]
fn empty_place<F>() -> Place<F> {
    Box::into_pin(Box::write(Box::new_uninit(), None))
}

/// What the handler table holds for `A`.
pub(super) fn entry<A: Am>(run: &mut Run<'_>) -> ThinResult<()> {
    // SAFETY: the world lives as long as the runtime. A handler cannot tell that its borrow is `'static`, and its future
    // is dropped either before this returns or, inside a `Suspended`, before that lets go of the runtime.
    let world: &'static World = unsafe { &*std::ptr::from_ref(run.rt.world()) };
    let _span = world.rt.observer.span(Kind::Handler, type_name::<A>(), Some(run.from), run.count as usize);
    world.rt.stalls.handling::<A, _>(|| run.handle(|message: A| message.run(world)))
}

impl Run<'_> {
    #[inline(always)]
    fn handle<A: Am, F: Future<Output = A::Output> + Send + 'static>(
        &mut self,
        start: impl Fn(A) -> F,
    ) -> ThinResult<()> {
        let mut caller = None;
        loop {
            match catch_unwind(AssertUnwindSafe(|| self.handle_until_panic(&mut caller, &start))) {
                Ok(Ok(())) if !self.records.is_empty() => {
                    return Err(codec::left_over(self.records.len(), type_name::<A>()).into());
                }
                Ok(result) => return result,
                // A panic with no caller is an error here, so the position in a run of sends does not matter.
                Err(panic) => self.rt.answer::<A>(caller, Err(Fault::Panicked(take_message(panic))))?,
            }
        }
    }

    #[inline(always)]
    fn handle_until_panic<A: Am, F: Future<Output = A::Output> + Send + 'static>(
        &mut self,
        caller: &mut Option<Caller>,
        start: &impl Fn(A) -> F,
    ) -> ThinResult<()> {
        let (rt, mut place) = (self.rt, empty_place());
        if !self.wants_reply {
            let mut records = self.records;
            for _ in 0..self.count {
                execute::<A, F>(rt, &mut place, start(codec::decode(&mut records)?), None)?;
            }
            self.records = records;
            return Ok(());
        }
        while self.count > 0 {
            self.count -= 1;
            let (ticket, _, message) = take_record(&mut self.records)?;
            *caller = Some(Caller { pe: self.from, ticket, is_last: self.is_last && self.count == 0 });
            match codec::decode_whole(message) {
                Ok(message) => execute::<A, F>(rt, &mut place, start(message), *caller)?,
                Err(error) => rt.answer::<A>(*caller, Err(error.into()))?,
            }
        }
        Ok(())
    }
}

/// Polls a handler once, here, and makes a task of it only if it suspends. With workers it is a task from the start.
#[inline(always)]
fn execute<A: Am, F: Future<Output = A::Output> + Send + 'static>(
    rt: &Runtime,
    place: &mut Place<F>,
    future: F,
    caller: Option<Caller>,
) -> ThinResult<()> {
    place.set(Some(future));
    let start = if rt.has_workers && !A::IS_SERIAL {
        Start::OnAWorker
    } else if rt.ams.line.is_empty() && (caller.is_none() || rt.has_room_for_replies()) {
        if let Some(future) = place.as_mut().as_pin_mut()
            && let Poll::Ready(output) = future.poll(&mut Context::from_waker(&rt.waker))
        {
            place.set(None);
            return rt.answer::<A>(caller, Ok(output));
        }
        Start::Done
    } else {
        Start::FromTheLine
    };
    suspend::<A, F>(rt, std::mem::replace(place, empty_place()), caller, start);
    Ok(())
}

/// Where a handler gets its first poll.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    Done,
    FromTheLine,
    OnAWorker,
}

#[cold]
fn suspend<A: Am, F: Future<Output = A::Output> + Send + 'static>(
    rt: &Runtime,
    future: Place<F>,
    caller: Option<Caller>,
    start: Start,
) {
    // Replies from tasks gather until the PE is idle.
    let caller = caller.map(|caller| Caller { is_last: false, ..caller });
    let mut thread = None;
    if start == Start::Done {
        rt.follow_task(&mut thread);
    }
    let task = Suspended { future, rt: rt.share(), thread }.finish::<A>(caller, start);
    if start == Start::FromTheLine { rt.join_line(caller.is_some(), task) } else { rt.tasks.spawn(Duty::Work, task) }
}

/// The future borrows from the runtime, so it is declared, and dropped, first.
struct Suspended<F> {
    future: Place<F>,
    rt: Arc<Runtime>,
    /// The thread that polled it last.
    thread: Option<usize>,
}

impl<F: Future> Suspended<F> {
    async fn finish<A: Am<Output = F::Output>>(mut self, caller: Option<Caller>, start: Start) {
        let handled = async {
            if start == Start::OnAWorker && caller.is_some() {
                self.rt.room_for_a_reply().await;
            }
            let mut future = self.future.as_mut().as_pin_mut().expect("a suspended handler has a future");
            let (rt, thread) = (&self.rt, &mut self.thread);
            let step = poll_fn(move |cx| {
                let _span = rt.observer.span(Kind::Handler, type_name::<A>(), None, 0);
                rt.follow_task(thread);
                future.as_mut().poll(cx)
            });
            let output = step.await;
            self.future.set(None);
            self.rt.answer::<A>(caller, Ok(output))
        };
        let answered =
            catching(handled).await.unwrap_or_else(|panic| self.rt.answer::<A>(caller, Err(Fault::Panicked(panic))));
        if let Err(error) = answered {
            self.rt.fail(error.into());
        }
    }
}
