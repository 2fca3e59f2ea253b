//! Teams, and the teams that stand for active sets.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::Arc;

use lamellae::{Error, Result, World};
use parking_lot::Mutex;

use crate::address::Place;
use crate::call::{Call, invalid};
use crate::handles::Handles;
use crate::job::Job;

/// A `shmem_team_t`.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub(crate) struct TeamHandle(usize);

impl TeamHandle {
    pub(crate) const INVALID: Self = Self(0);
    pub(crate) const WORLD: Self = Self(1);
    const SHARED: Self = Self(2);
}

pub(crate) struct Team {
    pub(crate) team: lamellae::Team,
    /// Each member's number in the world.
    pub(crate) pes: Arc<[usize]>,
    /// What the program asked for. Contexts are not reserved, since there are always enough.
    num_contexts: c_int,
}

impl Team {
    fn new(team: lamellae::Team, num_contexts: c_int) -> Self {
        Self {
            pes: (0..team.num_pes()).filter_map(|pe| team.translate(pe, team.world())).collect(),
            team,
            num_contexts,
        }
    }
}

/// The first PE, the logarithm of the stride, and the size.
type ActiveSet = [c_int; 3];

pub(crate) struct Teams {
    world: Team,
    shared: Team,
    made: Handles<Team>,
    /// By one more than the identity of the `pSync`, or zero where that does not matter, and by the set.
    active_sets: Mutex<BTreeMap<(u64, ActiveSet), TeamHandle>>,
}

impl Teams {
    /// Collective.
    pub(crate) fn new(world: &World) -> Result<Self> {
        let probe = world.region::<u8>(1)?;
        let first_mapped = (0..world.num_pes()).find(|&pe| probe.at(pe).as_ptr().is_ok_and(|first| first.is_some()));
        let shared = world.split(first_mapped, 0)?.expect("a PE maps its own part");
        let (world, shared) = (Team::new(lamellae::Team::clone(world), 0), Team::new(shared, 0));
        Ok(Self { world, shared, made: Handles::default(), active_sets: Mutex::default() })
    }

    /// `None` for `SHMEM_TEAM_INVALID`.
    #[inline]
    pub(crate) fn find(&self, handle: TeamHandle) -> Result<Option<&Team>> {
        match handle {
            TeamHandle::INVALID => Ok(None),
            TeamHandle::WORLD => Ok(Some(&self.world)),
            TeamHandle::SHARED => Ok(Some(&self.shared)),
            _ => self
                .made
                .get(handle.0)
                .map_or_else(|| invalid("the team has been destroyed, or never was one"), |team| Ok(Some(team))),
        }
    }

    #[inline]
    pub(crate) fn get(&self, handle: TeamHandle) -> Result<&Team> {
        self.find(handle)?
            .map_or_else(|| invalid("`team` is `SHMEM_TEAM_INVALID`; only a team's members may call this"), Ok)
    }

    /// Drops the teams of the `pSync`s with these `identities`, whose memory has gone.
    pub(crate) fn forget_active_sets(&self, identities: Range<u64>) {
        let [first, end] = [identities.start, identities.end].map(|it| (it.saturating_add(1), [c_int::MIN; 3]));
        for (_, handle) in self.active_sets.lock().extract_if(first..end, |_, _| true) {
            // SAFETY: only a call with that `pSync` uses the handle, and the program has freed the array.
            drop(unsafe { self.made.remove(handle.0) });
        }
    }

    fn add(&self, team: lamellae::Team, num_contexts: c_int) -> Result<TeamHandle> {
        let handle = self.made.insert(Team::new(team, num_contexts));
        handle.map_or_else(|| invalid("this PE has too many teams; destroy some"), |handle| Ok(TeamHandle(handle)))
    }
}

/// The team of an active set, which its members make when they first use it.
#[unsafe(no_mangle)]
extern "C" fn lamellae_active_set(
    start: c_int,
    log_stride: c_int,
    size: c_int,
    sync: *const u8,
    call: &Call,
) -> TeamHandle {
    let set = [start, if size == 1 { 0 } else { log_stride }, size];
    let is_world = |job: &Job| set == [0, 0, job.world.num_pes() as c_int];
    // This is the usual case, and costs less than entering the runtime.
    if Job::get().is_some_and(|job| is_world(job) && !job.is_threaded()) {
        return TeamHandle::WORLD;
    }
    call.run(|job| {
        let world = &job.world;
        // Threads may use one set at once, each with its own `pSync`. Nothing else is done with that array.
        let tag = if job.is_threaded() { Place::find(job, sync, 0).map_or(0, |place| place.identity() + 1) } else { 0 };
        if is_world(job) && tag == 0 {
            return Ok(TeamHandle::WORLD);
        }
        if let Some(&known) = job.teams.active_sets.lock().get(&(tag, set)) {
            return Ok(known);
        }
        let fits = start >= 0 && (0..31).contains(&set[1]) && (1..=world.num_pes()).contains(&(size as usize));
        let pes =
            Vec::from_iter((0..if fits { size as usize } else { 0 }).map(|index| start as usize + (index << set[1])));
        let name = format!("the active set with PE_start {start}, logPE_stride {log_stride} and PE_size {size}");
        if pes.last().is_none_or(|&last| last >= world.num_pes()) {
            return invalid(format!("{name} does not fit in {} PEs", world.num_pes()));
        }
        if !pes.contains(&world.my_pe()) {
            return invalid(format!("this PE is not in {name}; only its members may call this"));
        }
        // SAFETY: the team is kept until its tag can no longer occur, and no two threads may be in collectives with one `pSync`
        // at once.
        let handle = job.teams.add(unsafe { world.team_of(&pes, tag) }?, 0)?;
        job.teams.active_sets.lock().insert((tag, set), handle);
        Ok(handle)
    })
}

/// Splits `parent`, and returns the routine's status. Arguments that name no team fail on every PE, which can go on.
fn split(parent: TeamHandle, call: &Call, divide: impl FnOnce(&Job, &lamellae::Team) -> Result<()>) -> c_int {
    call.run(|job| match job.teams.find(parent)?.map(|parent| divide(job, &parent.team)) {
        None | Some(Err(Error::InvalidArgument(_))) => Ok(-1),
        Some(outcome) => outcome.map(|()| 0),
    })
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_split_strided(
    parent: TeamHandle,
    [start, stride, size]: &[c_int; 3],
    num_contexts: c_int,
    made: &mut TeamHandle,
    call: &Call,
) -> c_int {
    *made = TeamHandle::INVALID;
    split(parent, call, |job, parent| {
        let team = parent.split_strided(*start as usize, *stride as isize, *size as usize)?;
        team.map_or(Ok(()), |team| job.teams.add(team, num_contexts).map(|handle| *made = handle))
    })
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_split_2d(
    parent: TeamHandle,
    columns: c_int,
    num_contexts: &[c_int; 2],
    row: &mut TeamHandle,
    column: &mut TeamHandle,
    call: &Call,
) -> c_int {
    (*row, *column) = (TeamHandle::INVALID, TeamHandle::INVALID);
    split(parent, call, |job, parent| {
        let teams = parent.split_2d(columns.max(0) as usize)?;
        (*row, *column) = (job.teams.add(teams.0, num_contexts[0])?, job.teams.add(teams.1, num_contexts[1])?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lamellae_team_destroy(team: TeamHandle, call: &Call) {
    call.run(|job| match job.teams.find(team)? {
        None => Ok(()),
        Some(_) if [TeamHandle::WORLD, TeamHandle::SHARED].contains(&team) => {
            invalid("a predefined team cannot be destroyed")
        }
        // SAFETY: the routine's contract ends the use of the team and its contexts.
        Some(_) => unsafe {
            job.contexts.destroy_those_of(&job.world, team).map(|()| drop(job.teams.made.remove(team.0)))
        },
    });
}

/// -1 for `SHMEM_TEAM_INVALID`, or if there is no answer.
fn ask(team: TeamHandle, call: &Call, question: impl FnOnce(&Job, &Team) -> Result<Option<usize>>) -> c_int {
    let answer = call.run(|job| job.teams.find(team)?.map_or(Ok(None), |team| question(job, team)));
    answer.map_or(-1, |number| number as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_team_my_pe(team: TeamHandle, call: &Call) -> c_int {
    ask(team, call, |_, team| Ok(Some(team.team.my_pe())))
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_team_n_pes(team: TeamHandle, call: &Call) -> c_int {
    ask(team, call, |_, team| Ok(Some(team.pes.len())))
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_team_num_contexts(team: TeamHandle, call: &Call) -> c_int {
    ask(team, call, |_, team| Ok(Some(team.num_contexts.max(0) as usize)))
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_team_translate(from: TeamHandle, pe: c_int, to: TeamHandle, call: &Call) -> c_int {
    ask(from, call, |job, from| Ok(job.teams.find(to)?.and_then(|to| from.team.translate(pe as usize, &to.team))))
}
