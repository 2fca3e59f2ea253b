//! Running the messages of one run.

use std::any::type_name;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use super::Am;
use super::reply::{Caller, answer};
use crate::base::{TaskKind, catching, take_message};
use crate::error::ThinResult;
use crate::messaging::table::{self, Handler, Run};
use crate::messaging::wire::{tag, take_record};
use crate::messaging::{AtDepth, Deferred, Fault};
use crate::observe::Kind;
use crate::runtime::Runtime;
use crate::team::Private;
use crate::{World, codec};

/// A place for a handler's future. It is reused for as long as handlers finish on their first poll.
type Place<F> = Pin<Box<Option<F>>>;

/// `Box::pin(None)` would copy a whole future's worth of bytes, and stall on the tag that was just written among them.
#[inline(always)]
fn empty_place<F>() -> Place<F> {
    Box::into_pin(Box::write(Box::new_uninit(), None))
}

/// The tag of a run of sends or calls of `A`.
#[inline(always)]
pub(super) fn tag_of<A: Am>(kind: u32) -> u32 {
    tag(kind, table::id::<HandlerOf<A>>())
}

struct HandlerOf<A>(PhantomData<A>);

impl<A: Am> Handler for HandlerOf<A> {
    #[inline(always)]
    fn handle(run: &Run<'_>) -> ThinResult<()> {
        // SAFETY: only a pass of the runtime runs handlers. One cannot tell that its borrow is `'static`, and its future
        // is dropped either before this returns or, inside a `Suspended`, before that lets go of the runtime.
        let world: &'static World = unsafe { World::of(run.base) };
        let _span = world.rt.observer.span(Kind::Handler, type_name::<A>(), Some(run.from), run.count as usize);
        let mut rest = Rest { rt: &world.rt, run, count: run.count, records: run.records };
        world.rt.stalls.handling::<A, _>(|| rest.handle(|message: A| message.run(world)))
    }
}

/// The records of a run that have yet to be handled.
struct Rest<'a> {
    rt: &'a Runtime,
    run: &'a Run<'a>,
    count: u32,
    records: &'a [u8],
}

impl Rest<'_> {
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
                Err(panic) => answer::<A>(self.rt, caller, Err(Fault::Panicked(take_message(panic))))?,
            }
        }
    }

    #[inline(always)]
    fn handle_until_panic<A: Am, F: Future<Output = A::Output> + Send + 'static>(
        &mut self,
        caller: &mut Option<Caller>,
        start: &impl Fn(A) -> F,
    ) -> ThinResult<()> {
        let (rt, run, mut place) = (self.rt, self.run, empty_place());
        let needs_worker = rt.settings.workers > 0 && !A::IS_SERIAL;
        if !run.wants_reply {
            let mut records = self.records;
            for _ in 0..self.count {
                execute::<A, F>(rt, run, needs_worker, &mut place, start(codec::decode(&mut records)?), None)?;
            }
            self.records = records;
            return Ok(());
        }
        while self.count > 0 {
            self.count -= 1;
            let (ticket, _, message) = take_record(&mut self.records)?;
            let _depth = AtDepth::of(ticket);
            *caller = Some(Caller { pe: run.from, ticket, is_last: run.is_last && self.count == 0 });
            match A::decode_call(message, Private) {
                Ok(message) => execute::<A, F>(rt, run, needs_worker, &mut place, start(message), *caller)?,
                Err(error) => answer::<A>(rt, *caller, Err(error.into()))?,
            }
        }
        Ok(())
    }
}

/// Polls a handler once, here, and makes a task of it only if it suspends. With workers it is a task from the start.
#[inline(always)]
fn execute<A: Am, F: Future<Output = A::Output> + Send + 'static>(
    rt: &Runtime,
    run: &Run<'_>,
    needs_worker: bool,
    place: &mut Place<F>,
    future: F,
    caller: Option<Caller>,
) -> ThinResult<()> {
    place.set(Some(future));
    let may_start = rt.messaging.may_start(caller.map(|caller| caller.ticket));
    if may_start
        && !needs_worker
        && let Some(future) = place.as_mut().as_pin_mut()
        && let Poll::Ready(output) = future.poll(&mut Context::from_waker(&rt.waker))
    {
        place.set(None);
        return answer::<A>(rt, caller, Ok(output));
    }
    suspend::<A, F>(rt, run, std::mem::replace(place, empty_place()), caller, may_start, needs_worker)
}

#[cold]
fn suspend<A: Am, F: Future<Output = A::Output> + Send + 'static>(
    rt: &Runtime,
    run: &Run<'_>,
    future: Place<F>,
    caller: Option<Caller>,
    may_start: bool,
    needs_worker: bool,
) -> ThinResult<()> {
    // Replies from tasks gather until the PE is idle.
    let caller = caller.map(|caller| Caller { is_last: false, ..caller });
    let bytes = size_of::<F>() + run.records.len() / run.count as usize;
    let mut handler = Suspended { future, rt: rt.share(), thread: None, bytes };
    rt.messaging.charge(bytes)?;
    if may_start && !needs_worker {
        rt.messaging.follow_task(&mut handler.thread);
    }
    let (task, ticket) = (Box::pin(handler.finish::<A>(caller, needs_worker)), caller.map(|caller| caller.ticket));
    match may_start {
        true => rt.tasks.spawn(TaskKind::Work, task),
        false => rt.messaging.defer(Deferred { ticket, is_serial: A::IS_SERIAL, needs_worker, task }),
    }
    Ok(())
}

/// The future borrows from the runtime, so it is declared, and dropped, first.
struct Suspended<F> {
    future: Place<F>,
    rt: Arc<Runtime>,
    /// The thread that polled it last.
    thread: Option<usize>,
    /// What flow control counts it as.
    bytes: usize,
}

impl<F: Future> Suspended<F> {
    async fn finish<A: Am<Output = F::Output>>(mut self, caller: Option<Caller>, is_on_worker: bool) {
        let (rt, thread, ticket) = (&*self.rt, &mut self.thread, caller.map(|caller| caller.ticket));
        let handled = async {
            if let Some(ticket) = ticket.filter(|_| is_on_worker) {
                rt.messaging.room_for_a_reply(ticket).await;
            }
            let mut future = self.future.as_mut().as_pin_mut().expect("a suspended handler has a future");
            let step = poll_fn(move |cx| {
                let (_span, _depth) =
                    (rt.observer.span(Kind::Handler, type_name::<A>(), None, 0), ticket.map(AtDepth::of));
                rt.messaging.follow_task(thread);
                future.as_mut().poll(cx)
            });
            let output = step.await;
            self.future.set(None);
            answer::<A>(rt, caller, Ok(output))
        };
        let answered =
            catching(pin!(handled)).await.unwrap_or_else(|panic| answer::<A>(rt, caller, Err(Fault::Panicked(panic))));
        rt.messaging.release(self.bytes);
        if let Err(error) = answered {
            rt.fail(error.into());
        }
    }
}
