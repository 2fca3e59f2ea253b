//! How handles travel.
//!
//! A frame of messages carries one table of the objects that it mentions, and a handle is encoded as an index into that
//! table. Exports are counted per table, when the frame leaves, and imports when it arrives. So a handle in a hot loop
//! costs only a clone, and no failed, skipped or repeated encoding or decoding can upset a count.

use std::any::{Any, TypeId};
use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use lamellae_core::Pe;
use serde::ser;

use super::{Lease, Lifetimes};
use crate::base::{Base, ENCODING, ObjectId};
use crate::codec::{self, take, take_slice};
use crate::error::ThinResult;
use crate::members::Members;
use crate::{Result, Wire};

thread_local! {
    static DECODING: Cell<*const Imports<'static>> = const { Cell::new(std::ptr::null()) };
}

/// An entry is an object's id, and its descriptor after that one's length. A team's object has none.
const SHORTEST_ENTRY: usize = size_of::<ObjectId>() + 4;

/// The PEs that will each decode a frame once.
pub(crate) enum Recipients {
    One(Pe),
    All(Arc<Members>),
}

impl Recipients {
    fn pes(&self) -> &[Pe] {
        match self {
            Self::One(pe) => std::slice::from_ref(pe),
            Self::All(members) => &members.pes,
        }
    }
}

/// The table of a frame that is being written.
pub(crate) struct Exports {
    /// Tells this runtime's objects from those of another in the same process.
    home: usize,
    to: Recipients,
    leases: Vec<Arc<Lease>>,
}

/// While this lives, handles that this thread serializes go into a table.
pub(crate) struct Encoding<'a>(*mut (), PhantomData<&'a mut Exports>);

impl Drop for Encoding<'_> {
    #[inline]
    fn drop(&mut self) {
        // Unlike `set`, this is inlined.
        ENCODING.replace(self.0);
    }
}

impl Exports {
    pub(crate) fn new(objects: &Lifetimes, to: Recipients) -> Self {
        Self { home: Arc::as_ptr(&objects.deferred).addr(), to, leases: Vec::new() }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.leases.is_empty()
    }

    /// The guard must be dropped, not forgotten.
    #[inline]
    pub(crate) fn collect(&mut self) -> Encoding<'_> {
        Encoding(ENCODING.replace(std::ptr::from_mut(self).cast()), PhantomData)
    }

    /// Empties a table that will not be sent.
    pub(crate) fn discard(&mut self) {
        self.leases.clear();
    }

    /// Empties the table that this thread is writing, and returns whether it held anything.
    #[inline(always)]
    pub(crate) fn discard_any() -> bool {
        // SAFETY: as in `export_index`.
        let exports = unsafe { ENCODING.get().cast::<Self>().as_mut() };
        exports.filter(|exports| !exports.is_empty()).map(Self::discard).is_some()
    }

    /// About how many bytes `value` would take in a message.
    #[inline]
    pub(crate) fn measure<T: Wire>(lifetimes: &Lifetimes, value: &T) -> usize {
        let mut unsent = Self::new(lifetimes, Recipients::One(lifetimes.base.me));
        let _encoding = unsent.collect();
        codec::size(value)
    }

    /// The same, at no cost for a type that owns no memory. One that writes far more than its size, as an interned string does,
    /// only makes a message longer than was meant.
    #[inline(always)]
    pub(crate) fn weigh<T: Wire>(lifetimes: &Lifetimes, value: &T) -> usize {
        if const { std::mem::needs_drop::<T>() } { Self::measure(lifetimes, value) } else { size_of::<T>() }
    }

    /// Counts the exports, empties the table, and returns its bytes, which must reach every recipient.
    pub(crate) fn commit(&mut self, objects: &Lifetimes) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.leases.len() * SHORTEST_ENTRY);
        for lease in self.leases.drain(..) {
            objects.export(&lease, self.to.pes().len() as u64);
            let descriptor = lease.object.descriptor.lock();
            for part in [bytemuck::bytes_of(&lease.object.id), &(descriptor.len() as u32).to_le_bytes(), &descriptor] {
                bytes.extend_from_slice(part);
            }
        }
        bytes
    }

    #[cold]
    fn add(&mut self, lease: &Arc<Lease>) -> Result<usize, String> {
        if Arc::as_ptr(&lease.deferred).addr() != self.home {
            return Err("the handle belongs to another PE or an earlier job".into());
        }
        if let Some(members) = &lease.object.members
            && let Some(stranger) = self.to.pes().iter().find(|&&pe| members.rank_of(pe).is_none())
        {
            return Err(format!("the handle was made by a team that world PE {stranger} is not in"));
        }
        self.leases.push(lease.clone());
        Ok(self.leases.len() - 1)
    }
}

/// The index of `lease` in the table that this thread is writing. It is small, so that a message's encoder stays one function.
#[inline(always)]
pub(super) fn export_index<E: ser::Error>(lease: &Arc<Lease>) -> Result<u32, E> {
    #[inline(never)]
    fn search_or_refuse<E: ser::Error>(exports: Option<&mut Exports>, lease: &Arc<Lease>) -> Result<u32, E> {
        search(exports, lease).map_err(E::custom)
    }

    fn search(exports: Option<&mut Exports>, lease: &Arc<Lease>) -> Result<u32, String> {
        let outside = "a Lamellae handle can be serialized only as part of an active message or a collective";
        let exports = exports.ok_or_else(|| outside.to_owned())?;
        let recent = exports.leases.iter().enumerate().rev().take(8).find(|(_, known)| Arc::ptr_eq(known, lease));
        Ok(recent.map(|(index, _)| index).map_or_else(|| exports.add(lease), Ok)? as u32)
    }

    // SAFETY: a non-null pointer is to a table that a live `Encoding` on this thread borrows exclusively.
    match unsafe { ENCODING.get().cast::<Exports>().as_mut() } {
        Some(exports) if exports.leases.first().is_some_and(|first| Arc::ptr_eq(first, lease)) => Ok(0),
        exports => search_or_refuse(exports, lease),
    }
}

/// An object of an arrived frame.
struct Import {
    lease: Arc<Lease>,
    /// A reference that a handler has dropped, for the next to take.
    spare: Cell<Option<Arc<Lease>>>,
    /// The object's value and its type, if it has one here.
    value: Cell<Option<(NonNull<()>, TypeId)>>,
}

impl Import {
    #[inline(always)]
    fn keep(&self, lease: Arc<Lease>) {
        self.spare.replace(Some(lease)).into_iter().for_each(release);
    }
}

/// Its callers need no stack frame, since this is the last thing that they do.
#[inline(never)]
fn release(lease: Arc<Lease>) {
    drop(lease);
}

fn value_of(lease: &Lease) -> Option<(NonNull<()>, TypeId)> {
    let value: &dyn Any = &**lease.object.value.get()?;
    Some((NonNull::from(value).cast(), value.type_id()))
}

/// The table of a frame that has arrived. It holds each object until the frame has been dealt with.
pub(crate) struct Imports<'a> {
    base: &'a Base,
    leases: Option<Box<[Import]>>,
    /// It stands for the table that this thread is writing, instead of holding any objects.
    is_own: bool,
}

impl<'a> Imports<'a> {
    /// For a sender that decodes a copy of what it is encoding.
    pub(crate) fn own(lifetimes: &'a Lifetimes) -> Self {
        Self { base: &lifetimes.base, leases: None, is_own: true }
    }

    #[inline(always)]
    pub(crate) fn new(lifetimes: &'a Lifetimes, from: Pe, table: &[u8]) -> ThinResult<Self> {
        #[inline(never)]
        fn import(lifetimes: &Lifetimes, from: Pe, mut table: &[u8]) -> ThinResult<Box<[Import]>> {
            let mut leases = Vec::with_capacity(table.len() / SHORTEST_ENTRY);
            while !table.is_empty() {
                let (id, len) = (take(&mut table)?, take::<u32>(&mut table)?);
                let lease = lifetimes.import(from, id, take_slice(&mut table, len as usize)?)?;
                let value = Cell::new(value_of(&lease));
                leases.push(Import { lease, spare: Cell::new(None), value });
            }
            Ok(leases.into())
        }

        let leases = if table.is_empty() { None } else { Some(import(lifetimes, from, table)?) };
        Ok(Self { base: &lifetimes.base, leases, is_own: false })
    }

    #[inline(always)]
    fn leases(&self) -> &[Import] {
        self.leases.as_deref().unwrap_or_default()
    }

    /// Runs `decode`, in which handles resolve against this table.
    #[inline(always)]
    pub(crate) fn lend<R>(&self, decode: impl FnOnce() -> R) -> R {
        struct Restore(*const Imports<'static>);
        impl Drop for Restore {
            #[inline]
            fn drop(&mut self) {
                DECODING.replace(self.0);
            }
        }

        let _restore = Restore(DECODING.replace(std::ptr::from_ref(self).cast()));
        decode()
    }

    /// Calls `visit` on the base of the PE whose frame this thread is reading.
    pub(crate) fn with_base<R>(visit: impl FnOnce(&Base) -> R) -> Result<R, String> {
        with_table(|imports| Ok(visit(imports.base)))
    }
}

#[inline]
fn with_table<R>(visit: impl FnOnce(&Imports<'_>) -> Result<R, String>) -> Result<R, String> {
    // SAFETY: a non-null pointer is to a table that a call to `lend` further up this thread's stack borrows.
    match unsafe { DECODING.get().as_ref() } {
        Some(imports) => visit(imports),
        None => Err("a Lamellae handle can be deserialized only as part of an active message or a collective".into()),
    }
}

/// A handle's reference to its lease. Within one frame, each message takes over the reference that the last has dropped,
/// which saves both an atomic operation.
#[derive(Clone)]
pub(super) struct Counted(ManuallyDrop<Arc<Lease>>);

impl Counted {
    #[inline]
    pub(super) fn new(lease: Arc<Lease>) -> Self {
        Self(ManuallyDrop::new(lease))
    }
}

impl Deref for Counted {
    type Target = Arc<Lease>;

    #[inline]
    fn deref(&self) -> &Arc<Lease> {
        &self.0
    }
}

impl Drop for Counted {
    #[inline]
    fn drop(&mut self) {
        #[inline(never)]
        fn give_back(lease: Arc<Lease>) {
            // SAFETY: as in `with_table`.
            let leases = unsafe { DECODING.get().as_ref() }.map_or(&[][..], Imports::leases);
            match leases.first() {
                Some(first) if Arc::ptr_eq(&first.lease, &lease) => first.keep(lease),
                Some(_) => give_to_another(leases, lease),
                None => release(lease),
            }
        }

        #[inline(never)]
        fn give_to_another(leases: &[Import], lease: Arc<Lease>) {
            if let Some(import) = leases.iter().take(4).find(|import| Arc::ptr_eq(&import.lease, &lease)) {
                import.keep(lease);
            }
        }

        // SAFETY: the field is not used again.
        give_back(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// A reference to the object at `index` in the frame that this thread is reading, and its value, if that is of type `ty`.
#[inline(always)]
pub(super) fn find_import(index: u32, ty: TypeId) -> Option<(Counted, NonNull<()>)> {
    // SAFETY: as in `with_table`.
    let Import { lease, spare, value } = unsafe { DECODING.get().as_ref() }?.leases().get(index as usize)?;
    let (value, _) = value.get().filter(|&(_, found)| found == ty)?;
    Some((Counted::new(spare.take().unwrap_or_else(|| lease.clone())), value))
}

#[inline]
pub(super) fn with_import<R>(
    index: u32,
    visit: impl FnOnce(&Base, &Arc<Lease>) -> Result<R, String>,
) -> Result<R, String> {
    #[cold]
    fn own_export(imports: &Imports<'_>, index: u32) -> Option<Arc<Lease>> {
        // SAFETY: as in `export_index`.
        let exports = unsafe { ENCODING.get().cast::<Exports>().as_ref() }.filter(|_| imports.is_own)?;
        exports.leases.get(index as usize).cloned()
    }

    with_table(|imports| {
        let Some(Import { lease, value, .. }) = imports.leases().get(index as usize) else {
            return visit(imports.base, &own_export(imports, index).ok_or("the handle is not in the frame")?);
        };
        // The visit may give the object its value.
        visit(imports.base, lease).inspect(|_| value.set(value_of(lease)))
    })
}
