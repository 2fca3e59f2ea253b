//! Contexts, and ordering and completing their operations.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::atomic::fence;

use lamellae::raw::Completion;
use lamellae::{Error, Part, Result, World};
use parking_lot::Mutex;

use crate::call::{Call, invalid};
use crate::handles::Handles;
use crate::job::{Job, is_direct};
use crate::team::TeamHandle;

/// How many non-blocking atomics a context has in flight before it waits for them.
const WINDOW: usize = 1024;

/// A `shmem_ctx_t`.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(crate) struct ContextHandle(usize);

impl ContextHandle {
    const INVALID: Self = Self(0);
    pub(crate) const DEFAULT: Self = Self(1);

    /// The world's number for the context's `pe`. It may be too large, and is `None` only if something is wrong.
    #[inline(always)]
    pub(crate) fn to_world_quickly(self, pe: c_int) -> Option<usize> {
        if self == Self::DEFAULT {
            return Some(pe as usize);
        }
        Job::get()?.contexts.made.get(self.0)?.team.as_ref()?.1.get(pe as usize).copied()
    }
}

/// A non-blocking atomic whose result has yet to be stored: at this address, in so many bytes.
struct Fetch(Completion, usize, usize);

#[derive(Default)]
pub(crate) struct Context {
    /// Without one it is the runtime's default, whose quiet and fence cover every thread.
    own: Option<lamellae::Context>,
    /// The team and its PEs, unless this is the default context.
    team: Option<(TeamHandle, Arc<[usize]>)>,
    fetches: Mutex<Vec<Fetch>>,
}

impl Context {
    #[inline]
    pub(crate) fn route<'a>(&'a self, part: Part<'a, u8>) -> Part<'a, u8> {
        self.own.as_ref().map_or(part, |own| part.via(own))
    }

    /// The world's number for the context's `pe`.
    #[inline]
    pub(crate) fn to_world(&self, world: &World, pe: c_int) -> Result<usize> {
        let size = self.team.as_ref().map_or(world.num_pes(), |(_, pes)| pes.len());
        if pe as usize >= size {
            return invalid(format!("there is no PE {pe} in a team of {size}; PEs count from 0"));
        }
        Ok(self.team.as_ref().map_or(pe as usize, |(_, pes)| pes[pe as usize]))
    }

    /// Has the next quiet store the `size` bytes that `fetch` gets at `target`.
    ///
    /// # Safety
    /// `target` must be writable until then.
    pub(crate) unsafe fn defer(&self, world: &World, fetch: Completion, target: *mut u8, size: usize) -> Result<()> {
        let mut fetches = self.fetches.lock();
        fetches.push(Fetch(fetch, target.expose_provenance(), size));
        let is_full = fetches.len() == WINDOW;
        drop(fetches);
        if is_full { self.store_fetches(world) } else { Ok(()) }
    }

    /// The lock is held throughout, so that another thread's quiet does not return before the results are in place.
    fn store_fetches(&self, world: &World) -> Result<()> {
        self.fetches.lock().drain(..).try_for_each(|Fetch(fetch, target, size)| {
            let bits = world.fetched(&fetch)?.to_le_bytes();
            // SAFETY: the promise of `defer`.
            unsafe {
                std::ptr::with_exposed_provenance_mut::<u8>(target).copy_from_nonoverlapping(bits.as_ptr(), size)
            };
            Ok(())
        })
    }

    pub(crate) fn quiet(&self, world: &World) -> Result<()> {
        self.own.as_ref().map_or_else(|| world.quiet(), lamellae::Context::quiet)?;
        self.store_fetches(world)
    }

    pub(crate) fn fence(&self, world: &World) -> Result<()> {
        self.own.as_ref().map_or_else(|| world.fence(), lamellae::Context::fence)
    }
}

#[derive(Default)]
pub(crate) struct Contexts {
    pub(crate) default: Context,
    made: Handles<Context>,
}

impl Contexts {
    #[inline]
    pub(crate) fn get(&self, handle: ContextHandle) -> Result<&Context> {
        let found = if handle == ContextHandle::DEFAULT { Some(&self.default) } else { self.made.get(handle.0) };
        found.map_or_else(|| invalid("`ctx` is `SHMEM_CTX_INVALID`, has been destroyed, or never was a context"), Ok)
    }

    pub(crate) fn complete_all(&self, world: &World) -> Result<()> {
        world.quiet_all()?;
        let made = self.made.select(|_| true).into_iter().filter_map(|handle| self.made.get(handle));
        made.chain([&self.default]).try_for_each(|context| context.store_fetches(world))
    }

    /// # Safety
    /// The context must not be in use, or be used again.
    unsafe fn destroy(&self, world: &World, handle: ContextHandle) -> Result<()> {
        self.get(handle)?.quiet(world)?;
        // SAFETY: the caller's promise.
        unsafe { self.made.remove(handle.0) }
            .map_or_else(|| invalid("the default context cannot be destroyed"), |_| Ok(()))
    }

    /// # Safety
    /// The contexts of `team` must not be in use, or be used again.
    pub(crate) unsafe fn destroy_those_of(&self, world: &World, team: TeamHandle) -> Result<()> {
        let handles = self.made.select(|context| context.team.as_ref().is_some_and(|own| own.0 == team));
        // SAFETY: the caller's promise.
        handles.into_iter().try_for_each(|handle| unsafe { self.destroy(world, ContextHandle(handle)) })
    }
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_ctx_create(team: TeamHandle, call: &Call) -> ContextHandle {
    call.run(|job| {
        let Some(members) = job.teams.find(team)? else { return Ok(ContextHandle::INVALID) };
        // Past the runtime's limit a context shares the default one, which only completes more than it has to.
        let own = match job.world.context() {
            Err(Error::ContextsExhausted { .. }) => None,
            outcome => Some(outcome?),
        };
        let context = Context { own, team: Some((team, members.pes.clone())), fetches: Mutex::default() };
        Ok(job.contexts.made.insert(context).map_or(ContextHandle::INVALID, ContextHandle))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lamellae_ctx_destroy(context: ContextHandle, call: &Call) {
    if context != ContextHandle::INVALID {
        // SAFETY: the routine's contract.
        call.run(|job| unsafe { job.contexts.destroy(&job.world, context) });
    }
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_ctx_team(context: ContextHandle, call: &Call) -> TeamHandle {
    if context == ContextHandle::INVALID {
        return TeamHandle::INVALID;
    }
    call.run(|job| Ok(job.contexts.get(context)?.team.as_ref().map_or(TeamHandle::WORLD, |team| team.0)))
}

#[inline(never)]
fn order(context: ContextHandle, how: fn(&Context, &World) -> Result<()>, call: &Call) {
    if context != ContextHandle::INVALID {
        call.run(|job| how(job.contexts.get(context)?, &job.world));
    }
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_quiet(context: ContextHandle, call: &Call) {
    if is_direct() { fence(SeqCst) } else { order(context, Context::quiet, call) }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn lamellae_fence(context: ContextHandle, call: &Call) {
    if is_direct() { fence(Release) } else { order(context, Context::fence, call) }
}
