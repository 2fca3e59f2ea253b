//! The library's state between `shmem_init` and `shmem_finalize`.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr};

use lamellae::raw::named;
use lamellae::{Result, WorldGuard};
use parking_lot::Mutex;

use crate::call::{Call, Uncancelled, invalid};
use crate::context::Contexts;
use crate::heap::Heap;
use crate::lock::Locks;
use crate::statics::Statics;
use crate::team::{TeamHandle, Teams};
use crate::{collective, exit, variables};

/// The highest `SHMEM_THREAD_` level. Every call is safe from any thread whatever the level is.
const THREAD_MULTIPLE: c_int = 3;

pub(crate) struct Job {
    pub(crate) contexts: Contexts,
    pub(crate) teams: Teams,
    pub(crate) heap: Mutex<Heap>,
    pub(crate) statics: Statics,
    pub(crate) locks: Locks,
    thread_level: AtomicI32,
    is_threaded: AtomicBool,
    pub(crate) world: WorldGuard,
}

static JOB: AtomicPtr<Job> = AtomicPtr::new(null_mut());

/// How many initializations have yet to be finalized.
static DEPTH: Mutex<usize> = Mutex::new(0);

/// Whether there is a job, and [its memory is reached directly](lamellae::World::is_direct).
static IS_DIRECT: AtomicBool = AtomicBool::new(false);

/// This PE's number and the job's size, which the routines in C read. Programs ask for them after `shmem_finalize` too.
#[unsafe(export_name = "lamellae_place")]
static PLACE: [AtomicI32; 2] = [const { AtomicI32::new(-1) }; 2];

#[inline(always)]
pub(crate) fn is_direct() -> bool {
    IS_DIRECT.load(Relaxed)
}

impl Job {
    #[inline(always)]
    pub(crate) fn get() -> Option<&'static Self> {
        // SAFETY: only the last `shmem_finalize` frees it, beside which a program may make no other call.
        unsafe { JOB.load(Acquire).as_ref() }
    }

    /// Takes the job away from the routines for good, because the process is exiting.
    pub(crate) fn withdraw() -> Option<&'static Self> {
        // SAFETY: nothing frees it from now on.
        unsafe { JOB.swap(null_mut(), Acquire).as_ref() }
    }

    /// Whether any PE has said that several of its threads may be in the library at once.
    pub(crate) fn is_threaded(&self) -> bool {
        self.is_threaded.load(Relaxed)
    }

    fn start(call: &Call) {
        let world = variables::check().and_then(|()| lamellae::init());
        let world = world.unwrap_or_else(|error| exit::fail(call.name(), &error));
        let parts = Statics::share(&world).and_then(|statics| Ok((statics, Teams::new(&world)?)));
        let (statics, teams) = parts.unwrap_or_else(|error| world.fail(&format!("`{}`: {error}", call.name())));
        PLACE[0].store(world.my_pe() as c_int, Relaxed);
        PLACE[1].store(world.num_pes() as c_int, Relaxed);
        IS_DIRECT.store(world.is_direct(), Relaxed);
        variables::announce(&world);
        exit::finalize_at_exit(&world);
        let (contexts, heap, locks, thread_level, is_threaded) = Default::default();
        JOB.store(
            Box::into_raw(Box::new(Self { contexts, teams, heap, statics, locks, thread_level, is_threaded, world })),
            Release,
        );
    }

    /// Ends the job, if there is one, on behalf of the routine `name`.
    pub(crate) fn finish(name: &'static str) {
        let Some(job) = Self::get() else { return };
        named(name, || {
            job.meet_to_finish().unwrap_or_else(|error| exit::fail(name, &error));
            variables::sum_up(&job.world);
            IS_DIRECT.store(false, Relaxed);
            // SAFETY: it came from a box, and nothing else is using it. The rest of it is dropped here.
            let world = unsafe { Box::from_raw(JOB.swap(null_mut(), Acquire)) }.into_world();
            world.finish().unwrap_or_else(|error| exit::fail(name, &error));
        });
    }

    fn meet_to_finish(&self) -> Result<()> {
        self.contexts.complete_all(&self.world)?;
        collective::agree(&self.world, lamellae::raw::Signature::new("finalize", &[], []))
    }

    fn into_world(self) -> WorldGuard {
        self.world
    }
}

/// Returns the thread level. Unless it `counts`, a call in an initialized library needs no `shmem_finalize` of its own.
#[unsafe(no_mangle)]
extern "C" fn lamellae_init(requested: c_int, counts: bool, call: &Call) -> c_int {
    let (_uncancelled, mut depth) = (Uncancelled::new(), DEPTH.lock());
    if *depth == 0 {
        named(call.name(), || Job::start(call));
    }
    call.run(|job| {
        if !(0..=THREAD_MULTIPLE).contains(&requested) {
            return invalid(format!("{requested} is no thread level; pass a `SHMEM_THREAD_` constant"));
        }
        let level = job.thread_level.fetch_max(requested, Relaxed).max(requested);
        if counts || *depth == 0 {
            *depth += 1;
            job.is_threaded.store(job.world.all_reduce(level == THREAD_MULTIPLE, lamellae::Or)?, Relaxed);
        }
        Ok(level)
    })
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_finalize(call: &Call) {
    let (_uncancelled, mut depth) = (Uncancelled::new(), DEPTH.lock());
    // Programs call this from exit handlers too, which a forked child also runs.
    if Job::get().is_none() || !exit::is_pe() {
        return;
    }
    *depth -= 1;
    if *depth == 0 { Job::finish(call.name()) } else { collective::lamellae_barrier(TeamHandle::WORLD, call) }
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_is_initialized() -> c_int {
    Job::get().is_some().into()
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_thread_level(call: &Call) -> c_int {
    call.run(|job| Ok(job.thread_level.load(Relaxed)))
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_outside_job(call: &Call) -> ! {
    call.outside_job()
}
