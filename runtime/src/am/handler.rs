//! Running the messages of one run.

use std::any::type_name;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::Am;
use super::reply::{Caller, answer, answer_fault};
use crate::base::{TaskKind, catching, take_message};
use crate::error::ThinResult;
use crate::messaging::table::{self, Handler, Run};
use crate::messaging::wire::{SEND, tag, take_record};
use crate::messaging::{AtDepth, Deferred, Fault, Spares};
use crate::observe::Kind;
use crate::runtime::Runtime;
use crate::team::Private;
use crate::{World, codec};

/// A place for a handler's future. It is reused for as long as handlers finish on their first poll.
type Place<A, F> = Pin<Box<Started<A, F>>>;

/// It is aligned as [`Spares`] wants.
#[repr(align(16))]
struct Started<A, F>(Option<F>, PhantomData<fn(A)>);

impl<A, F> Started<A, F> {
    #[inline(always)]
    fn future(self: Pin<&mut Self>) -> Pin<&mut Option<F>> {
        // SAFETY: the field is reached in no other way, and the type has no `Drop` or `Unpin` of its own.
        unsafe { self.map_unchecked_mut(|started| &mut started.0) }
    }
}

/// `Box::pin` would copy a whole future's worth of bytes, and stall on the tag that was just written among them.
#[inline(always)]
fn take_place<A, F>(spares: &Spares) -> Place<A, F> {
    Box::into_pin(Box::write(spares.take(), Started(None, PhantomData)))
}

/// The place must hold no future.
#[inline(always)]
fn leave_place<A, F>(place: Place<A, F>, spares: &Spares) {
    assert!(place.0.is_none());
    // SAFETY: it holds no future.
    spares.leave(unsafe { Pin::into_inner_unchecked(place) });
}

/// The tag of a run of `A`s, whose `KIND` is [`SEND`] or `CALL`.
#[inline(always)]
pub(super) fn tag_of<A: Am, const KIND: u32>() -> u32 {
    tag(KIND, table::id::<HandlerOf<A, KIND>>())
}

struct HandlerOf<A, const KIND: u32>(PhantomData<A>);

impl<A: Am, const KIND: u32> Handler for HandlerOf<A, KIND> {
    type Message = A;

    #[inline(always)]
    fn handle(run: &Run<'_>) -> ThinResult<()> {
        // SAFETY: only a pass of the runtime runs handlers. One cannot tell that its borrow is `'static`, and its future
        // is dropped either before this returns or, inside a `Suspended`, before that lets go of the runtime.
        let world: &'static World = unsafe { World::from_context(run.context) };
        let (rt, start) = (&*world.rt, |message: A| message.run(world));
        if const { KIND == SEND } { run_sends(rt, run, start) } else { run_calls(rt, run, start) }
    }
}

#[inline(always)]
fn check_all_read<A>(records: &[u8]) -> ThinResult<()> {
    if records.is_empty() { Ok(()) } else { Err(codec::left_over(records.len(), type_name::<A>()).into()) }
}

/// Whether a handler is left to the workers, instead of running where it is received.
#[inline(always)]
fn needs_worker(run: &Run<'_>, is_serial: bool) -> bool {
    run.has_workers && !is_serial
}

#[inline(always)]
fn run_sends<A: Am, F: Future<Output = A::Output> + Send + 'static>(
    rt: &Runtime,
    run: &Run<'_>,
    start: impl Fn(A) -> F,
) -> ThinResult<()> {
    let (mut place, mut records) = (take_place(run.spares), run.records);
    let needs_worker = needs_worker(run, A::IS_SERIAL);
    for _ in 0..run.count {
        execute::<A, F>(rt, run, needs_worker, &mut place, start(codec::decode(&mut records)?), None)?;
    }
    leave_place(place, run.spares);
    check_all_read::<A>(records)
}

/// A panic goes to its caller, and the next call runs.
#[inline(always)]
fn run_calls<A: Am, F: Future<Output = A::Output> + Send + 'static>(
    rt: &Runtime,
    run: &Run<'_>,
    start: impl Fn(A) -> F,
) -> ThinResult<()> {
    let (mut left, mut records, mut caller) = (run.count, run.records, None);
    let needs_worker = needs_worker(run, A::IS_SERIAL);
    loop {
        let until_panic = AssertUnwindSafe(|| {
            let mut place = take_place(run.spares);
            while left > 0 {
                left -= 1;
                let (ticket, _, message) = take_record(&mut records)?;
                let _depth = AtDepth::of(ticket);
                caller = Some(Caller { pe: run.from, ticket, is_last: run.is_last && left == 0 });
                match A::decode_call(message, Private) {
                    Ok(message) => execute::<A, F>(rt, run, needs_worker, &mut place, start(message), caller.as_ref())?,
                    Err(error) => answer_fault(rt, caller, error.into(), type_name::<A>())?,
                }
            }
            leave_place(place, run.spares);
            check_all_read::<A>(records)
        });
        match catch_unwind(until_panic) {
            Ok(result) => return result,
            Err(panic) => answer_fault(rt, caller, Fault::Panicked(take_message(panic)), type_name::<A>())?,
        }
    }
}

/// Polls a handler once, here, and makes a task of it only if it suspends. With workers it is a task from the start.
/// It leaves `place` as it must find it, with no future, unless it panics.
#[inline(always)]
fn execute<A: Am, F: Future<Output = A::Output> + Send + 'static>(
    rt: &Runtime,
    run: &Run<'_>,
    needs_worker: bool,
    place: &mut Place<A, F>,
    future: F,
    caller: Option<&Caller>,
) -> ThinResult<()> {
    // SAFETY: the place holds no future, so none is moved or goes without its drop.
    unsafe { std::ptr::from_mut(place.as_mut().future().get_unchecked_mut()).write(Some(future)) };
    let may_start = rt.messaging.may_start(caller.map(|caller| caller.ticket));
    if may_start
        && !needs_worker
        && let Poll::Ready(answered) = place.as_mut().resume(&mut Context::from_waker(&rt.waker), rt, caller)
    {
        return answered;
    }
    let started = std::mem::replace(place, take_place(run.spares));
    suspend(rt, run, started, caller, may_start)
}

#[cold]
fn suspend(
    rt: &Runtime,
    run: &Run<'_>,
    started: Pin<Box<dyn Resume>>,
    caller: Option<&Caller>,
    may_start: bool,
) -> ThinResult<()> {
    // Replies from tasks gather until the PE is idle.
    let caller = caller.map(|caller| Caller { is_last: false, ..*caller });
    let (bytes, is_serial) = (size_of_val(&*started) + run.records.len() / run.count as usize, started.is_serial());
    let needs_worker = needs_worker(run, is_serial);
    let mut handler = Suspended { started, rt: rt.share(), thread: None, bytes };
    rt.messaging.charge(bytes)?;
    if may_start && !needs_worker {
        rt.messaging.follow_task(&mut handler.thread);
    }
    let (task, ticket) = (Box::pin(handler.finish(caller, needs_worker)), caller.map(|caller| caller.ticket));
    match may_start {
        true => rt.tasks.spawn(TaskKind::Work, task),
        false => rt.messaging.defer(Deferred { ticket, is_serial, needs_worker, task }),
    }
    Ok(())
}

/// A handler's future, whatever its type.
trait Resume: Send {
    fn name(&self) -> &'static str;
    fn is_serial(&self) -> bool;

    /// Polls it. When it finishes, this drops it and answers its caller.
    fn resume(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        rt: &Runtime,
        caller: Option<&Caller>,
    ) -> Poll<ThinResult<()>>;
}

impl<A: Am, F: Future<Output = A::Output> + Send> Resume for Started<A, F> {
    fn name(&self) -> &'static str {
        type_name::<A>()
    }

    fn is_serial(&self) -> bool {
        A::IS_SERIAL
    }

    #[inline(always)]
    fn resume(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        rt: &Runtime,
        caller: Option<&Caller>,
    ) -> Poll<ThinResult<()>> {
        let mut future = self.future();
        let output = ready!(future.as_mut().as_pin_mut().expect("a handler that runs has a future").poll(cx));
        future.set(None);
        Poll::Ready(answer::<A>(rt, caller, output))
    }
}

/// The future borrows from the runtime, so it is declared, and dropped, first.
struct Suspended {
    started: Pin<Box<dyn Resume>>,
    rt: Arc<Runtime>,
    /// The thread that polled it last.
    thread: Option<usize>,
    /// What flow control counts it as.
    bytes: usize,
}

impl Suspended {
    async fn finish(mut self, caller: Option<Caller>, is_on_worker: bool) {
        let (rt, name, ticket) = (&*self.rt, self.started.name(), caller.map(|caller| caller.ticket));
        if let Some(ticket) = ticket.filter(|_| is_on_worker) {
            rt.messaging.room_for_a_reply(ticket).await;
        }
        let step = poll_fn(|cx| {
            let (_span, _depth) = (rt.observer.span(Kind::Handler, name, None, 0), ticket.map(AtDepth::of));
            rt.messaging.follow_task(&mut self.thread);
            self.started.as_mut().resume(cx, rt, caller.as_ref())
        });
        let answered =
            catching(step).await.unwrap_or_else(|panic| answer_fault(rt, caller, Fault::Panicked(panic), name));
        rt.messaging.release(self.bytes);
        if let Err(error) = answered {
            rt.fail(error.into());
        }
    }
}
