//! Remote atomics, and puts that signal.

use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::{Atomic, AtomicOp, AtomicType, Caps, Completion};

use super::Part;
use super::block::Mechanism;
use crate::base::CallSite;
use crate::base::{Progress, WaitPolicy};
use crate::context::fence;
use crate::observe::Flow;
use crate::rma::{Eager, Operation, Request, Target};
use crate::team::Private;
use crate::{Element, Error, Pending, Result, World};

/// An element that has atomics: a 32- or 64-bit integer or float. This trait is sealed.
pub trait AtomicElement: Element + PartialOrd {
    #[doc(hidden)]
    fn atomic_type(_: Private) -> AtomicType;
    #[doc(hidden)]
    fn to_word(self, _: Private) -> u64;
    #[doc(hidden)]
    fn from_word(bits: u64, _: Private) -> Self;
}

/// An [`AtomicElement`] that also has the bitwise atomics.
pub trait AtomicInteger: AtomicElement {}

macro_rules! atomic_element {
    ($($ty:ty: $kind:ident in $bits:ty $(, $integer:ident)?;)*) => {$(
        impl AtomicElement for $ty {
            #[inline(always)]
            fn atomic_type(_: Private) -> AtomicType {
                AtomicType::$kind
            }

            #[inline(always)]
            fn to_word(self, _: Private) -> u64 {
                bytemuck::cast::<$ty, $bits>(self).into()
            }

            #[inline(always)]
            fn from_word(bits: u64, _: Private) -> Self {
                bytemuck::cast(bits as $bits)
            }
        }

        $(impl $integer for $ty {})?
    )*};
}

atomic_element! {
    u32: U32 in u32, AtomicInteger;
    i32: I32 in u32, AtomicInteger;
    u64: U64 in u64, AtomicInteger;
    i64: I64 in u64, AtomicInteger;
    usize: U64 in u64, AtomicInteger;
    isize: I64 in u64, AtomicInteger;
    f32: F32 in u32;
    f64: F64 in u64;
}

#[inline(always)]
pub(super) fn request<T: AtomicElement>(op: AtomicOp, operand: T) -> Atomic {
    Atomic::new(T::atomic_type(Private), op, operand.to_word(Private))
}

/// An operation that the transport has and that does the same as `atomic`, if there is one.
fn native(caps: &Caps, mut atomic: Atomic) -> Option<Atomic> {
    if caps.atomic_op(atomic.ty, atomic.op) {
        return Some(atomic);
    }
    // Two's complement makes the sign matter only to comparisons, and subtraction an addition.
    if !atomic.ty.is_float() && atomic.op == AtomicOp::Sub {
        atomic = Atomic::new(atomic.ty, AtomicOp::Add, atomic.result(0));
    }
    if atomic.op.is_bitwise() || !atomic.ty.is_float() && matches!(atomic.op, AtomicOp::Add | AtomicOp::Mul) {
        atomic.ty = atomic.ty.unsigned();
    }
    caps.atomic_op(atomic.ty, atomic.op).then_some(atomic)
}

/// Which atomics are native. All of them work either way.
impl World {
    /// Whether atomics on `T` in the world's regions are done by the CPU or the network. If not, each is a request that
    /// the owner carries out.
    pub fn atomic_avail<T: AtomicElement>(&self) -> bool {
        self.atomic_op_avail::<T>(AtomicOp::CompareExchange)
    }

    /// Whether `op` on `T` in the world's regions is a single operation of the CPU or the network. If not, it is a
    /// compare-exchange loop over the network, or a request that the owner carries out.
    pub fn atomic_op_avail<T: AtomicElement>(&self, op: AtomicOp) -> bool {
        let rt = &self.rt;
        rt.all_mapped() || rt.rma.has_network_atomics && native(rt.transport.caps(), request(op, T::zeroed())).is_some()
    }
}

/// What a [`put_signal`](Part::put_signal) does to its signal word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Signal {
    /// Stores this value.
    Store(u64),
    /// Adds this value.
    Add(u64),
}

impl<T: Element> Part<'_, T> {
    /// [Puts](Self::put) `source` at `index`, and then updates the word at `signal_index` of `signals` atomically. A PE
    /// that sees the update, with [`wait_until`](crate::Local::wait_until) for example, finds the whole of the data.
    ///
    /// Both parts must be on the same PE. Both operations go through this part's context.
    #[inline]
    #[track_caller]
    pub fn put_signal(
        self,
        index: usize,
        source: &[T],
        signals: Part<'_, u64>,
        signal_index: usize,
        signal: Signal,
    ) -> Result<()> {
        self.put_signal_as(Eager::Signalled, (index, source), (signals, signal_index), signal)
    }

    #[inline]
    #[track_caller]
    pub(crate) fn put_signal_as(
        self,
        eager: Eager,
        (index, source): (usize, &[T]),
        (signals, signal_index): (Part<'_, u64>, usize),
        signal: Signal,
    ) -> Result<()> {
        let call = CallSite::new("put_signal");
        let signals = call.check(self.signal_target(signals, signal_index))?;
        call.check(Self::put_each([self], eager, index, source))?;
        self.signal(signals, signal_index, signal)
    }

    /// Starts a [`put_signal`](Self::put_signal), and gives `source` back when it is reusable. Where the transport cannot
    /// order the two operations without waiting, the call itself waits for the data to arrive.
    #[track_caller]
    pub fn put_signal_async(
        self,
        index: usize,
        source: Vec<T>,
        signals: Part<'_, u64>,
        signal_index: usize,
        signal: Signal,
    ) -> Pending<Vec<T>> {
        let call = CallSite::new("put_signal_async");
        Pending::start(&self.block.rt, || {
            let signals = call.check(self.signal_target(signals, signal_index))?;
            call.check(self.place(index, source.len()))?;
            let put = self.put_each_async(call, [self], Eager::Overlapped, index, source);
            self.signal(signals, signal_index, signal).map(|()| put)
        })
    }

    #[inline]
    fn signal_target<'s>(self, signals: Part<'s, u64>, index: usize) -> Result<Part<'s, u64>>
    where
        Self: 's,
    {
        let (data, signal) = (self.place(0, 0)?.route.segment.pe, signals.place(index, 1)?.route.segment.pe);
        if data != signal {
            return Err(Error::InvalidArgument(format!(
                "the data goes to PE {data}, so the signal must, not to PE {signal}"
            )));
        }
        Ok(signals.in_context_of(self))
    }

    #[inline]
    fn signal(self, signals: Part<'_, u64>, index: usize, signal: Signal) -> Result<()> {
        fence(&self.block.rt, self.stream()?)?;
        match signal {
            Signal::Store(value) => signals.store(index, value),
            Signal::Add(value) => signals.add(index, value),
        }
    }
}

impl<T: AtomicElement> Part<'_, T> {
    /// Each path builds the request for itself, so that on the CPU's it is a constant and becomes one instruction.
    #[inline(always)]
    fn fetch(self, call: CallSite, index: usize, atomic: impl Fn() -> Atomic) -> Result<T> {
        let place = call.check(self.access(Flow::Atomic, index, 1, 1))?;
        let bits = match self.on_cpu(place, atomic()) {
            Some(bits) => bits,
            None => self.fetch_remote(place, atomic())?,
        };
        Ok(T::from_word(bits, Private))
    }

    fn fetch_async(self, call: CallSite, index: usize, atomic: Atomic) -> Pending<T> {
        Pending::start(&self.block.rt, || {
            let (place, done) = (call.check(self.access(Flow::Atomic, index, 1, 1))?, Completion::new());
            match self.on_cpu(place, atomic) {
                Some(bits) => done.begin().finish_with(bits),
                None => self.start_remote(place, atomic, Some(&done))?,
            }
            Ok(self.pending(Ok(()), Some(done), (), |(), bits| T::from_word(bits, Private)))
        })
    }

    #[inline(always)]
    fn update(self, call: CallSite, index: usize, atomic: impl Fn() -> Atomic) -> Result<()> {
        let place = call.check(self.access(Flow::Atomic, index, 1, 1))?;
        if self.on_cpu(place, atomic()).is_some() { Ok(()) } else { self.start_remote(place, atomic(), None) }
    }
}

/// The ways that an atomic takes, to a word that has been checked.
impl<T: Element> Part<'_, T> {
    #[inline(always)]
    pub(super) fn on_cpu(self, place: Target<'_>, atomic: Atomic) -> Option<u64> {
        let word = place.direct().filter(|_| self.block.mechanism == Mechanism::Cpu)?;
        // SAFETY: a checked, aligned element; every handle to the region has elements of this width.
        Some(unsafe { atomic.apply(word) })
    }

    #[inline(never)]
    fn fetch_remote(self, place: Target<'_>, atomic: Atomic) -> Result<u64> {
        let done = Completion::new();
        self.start_remote(place, atomic, Some(&done))?;
        self.block.rt.settle("an atomic", &done)
    }

    #[inline(never)]
    pub(super) fn start_remote(self, place: Target<'_>, atomic: Atomic, fetch: Option<&Completion>) -> Result<()> {
        let (rt, stream) = (&*self.block.rt, self.stream()?);
        let is_by_owner = self.block.mechanism == Mechanism::Owner;
        if let Some(word) = place.direct() {
            // Where the transport schedules the PEs, a loop that reads a mapped word would never let its writer run.
            if is_by_owner && rt.wait_policy() != WaitPolicy::Sleep {
                // SAFETY: a checked, aligned element, on which all atomics are a CPU's and have this width.
                let bits = unsafe { atomic.apply(word) };
                // Such a loop may be waiting for a request to be served.
                return fetch.map_or(Ok(()), |fetch| rt.poll_transport().map(|()| fetch.begin().finish_with(bits)));
            }
            stream.mixed.store(true, Relaxed);
        }
        let (pe, native) = (place.route.segment.pe, native(rt.transport.caps(), atomic));
        if is_by_owner && !(fetch.is_some() && rt.rma.are_atomics_software && native.is_some() && rt.rma.take_lone(pe))
        {
            let request =
                Request { region: self.block.id(), target: place, operation: Operation::Atomic(atomic, fetch) };
            // SAFETY: it is no get.
            return rt.submit(pe, || unsafe { rt.rma.try_request(rt, stream, &request) });
        }
        if let Some(atomic) = native {
            // SAFETY: a checked, aligned element, whose memory is not reused before this PE has completed its operations.
            return unsafe { rt.rma.start_atomic(rt, stream, place, atomic, fetch) };
        }
        let mut old = 0;
        loop {
            let exchange = Atomic::compare_exchange(atomic.ty.unsigned(), old, atomic.result(old));
            let found = self.fetch_remote(place, exchange)?;
            // An operation that would not change the word takes effect when the word is seen.
            if std::mem::replace(&mut old, found) == found || atomic.result(found) == found {
                break;
            }
        }
        fetch.inspect(|fetch| fetch.begin().finish_with(old));
        Ok(())
    }
}

macro_rules! updates {
    ($($op:ident $what:literal: $name:ident, $fetch:ident, $fetch_async:ident;)*) => {$(
        #[doc = concat!($what, " It does not wait: like a put, it is complete after a [`quiet`](World::quiet).")]
        #[inline(always)]
        #[track_caller]
        pub fn $name(self, index: usize, value: T) -> Result<()> {
            let call = CallSite::new(stringify!($name));
            self.update(call, index, || request(AtomicOp::$op, value))
        }

        #[doc = concat!($what, " Returns the element's previous value.")]
        #[inline(always)]
        #[track_caller]
        pub fn $fetch(self, index: usize, value: T) -> Result<T> {
            let call = CallSite::new(stringify!($fetch));
            self.fetch(call, index, || request(AtomicOp::$op, value))
        }

        #[doc = concat!("Starts a [`", stringify!($fetch), "`](Self::", stringify!($fetch), ").")]
        #[track_caller]
        pub fn $fetch_async(self, index: usize, value: T) -> Pending<T> {
            let call = CallSite::new(stringify!($fetch_async));
            self.fetch_async(call, index, request(AtomicOp::$op, value))
        }
    )*};
}

/// Atomics. They are atomic with respect to each other from any PE, but not to puts and gets. Integers wrap.
impl<T: AtomicElement> Part<'_, T> {
    /// Reads the element.
    #[inline(always)]
    #[track_caller]
    pub fn load(self, index: usize) -> Result<T> {
        let call = CallSite::new("load");
        self.fetch(call, index, || request(AtomicOp::Load, T::zeroed()))
    }

    /// Starts a [`load`](Self::load).
    #[track_caller]
    pub fn load_async(self, index: usize) -> Pending<T> {
        let call = CallSite::new("load_async");
        self.fetch_async(call, index, request(AtomicOp::Load, T::zeroed()))
    }

    /// Replaces the element with `new` if its bits are those of `expected`. Returns its previous value either way.
    #[inline(always)]
    #[track_caller]
    pub fn compare_exchange(self, index: usize, expected: T, new: T) -> Result<T> {
        let call = CallSite::new("compare_exchange");
        self.fetch(call, index, || exchange(expected, new))
    }

    /// Starts a [`compare_exchange`](Self::compare_exchange).
    #[track_caller]
    pub fn compare_exchange_async(self, index: usize, expected: T, new: T) -> Pending<T> {
        let call = CallSite::new("compare_exchange_async");
        self.fetch_async(call, index, exchange(expected, new))
    }

    updates! {
        Store "Replaces the element with `value`.": store, swap, swap_async;
        Add "Adds `value` to the element.": add, fetch_add, fetch_add_async;
        Sub "Subtracts `value` from the element.": sub, fetch_sub, fetch_sub_async;
        Mul "Multiplies the element by `value`.": mul, fetch_mul, fetch_mul_async;
        Min "Replaces the element with `value` if that is less. A NaN loses to any number.": min, fetch_min, fetch_min_async;
        Max "Replaces the element with `value` if that is greater. A NaN loses to any number.": max, fetch_max, fetch_max_async;
    }
}

/// Bitwise atomics.
impl<T: AtomicInteger> Part<'_, T> {
    updates! {
        And "Clears the element's bits that `value` lacks.": and, fetch_and, fetch_and_async;
        Or "Sets the element's bits that `value` has.": or, fetch_or, fetch_or_async;
        Xor "Flips the element's bits that `value` has.": xor, fetch_xor, fetch_xor_async;
    }
}

#[inline(always)]
fn exchange<T: AtomicElement>(expected: T, new: T) -> Atomic {
    Atomic::compare_exchange(T::atomic_type(Private), expected.to_word(Private), new.to_word(Private))
}
