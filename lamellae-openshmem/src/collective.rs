//! Collectives.
//!
//! Short data travels with the signature, in one exchange. Longer data is copied straight from each peer's `source`, if the
//! job is direct and every PE has named the same symmetric object. Otherwise the runtime's own algorithms move it,
//! as they do any broadcast in a job that is not direct.

use std::borrow::Cow;
use std::ffi::c_int;

use lamellae::Result;
use lamellae::raw::{AllReduce, Signature};
use lamellae_core::backend::copy;

use crate::address::Place;
use crate::call::{Call, invalid};
use crate::job::{Job, is_direct};
use crate::team::{Team, TeamHandle};

/// The most bytes that this library sends with the signature. The runtime would take more.
const SHORT: usize = 512;

/// The same for a `collect` over a network, where blocks of different lengths would otherwise take two more exchanges.
const PACKET: usize = 8 << 10;

/// From this mean length, a broadcast of each block of a `collect` into its place costs less than copies of them all.
const LONG_BLOCK: usize = 128 << 10;

/// Gives every PE the bitwise or of all their `bytes`.
#[inline(always)]
fn merge(team: &lamellae::Team, signature: Signature, bytes: &mut [u8]) -> Result<()> {
    let or = |mine: &mut [u8], other: &[u8]| mine.iter_mut().zip(other).for_each(|(mine, other)| *mine |= other);
    team.all_reduce_raw(signature, AllReduce::new(0, bytes, 1, &or))
}

/// Meets the other PEs, and completes nothing.
pub(crate) fn agree(team: &lamellae::Team, signature: Signature) -> Result<()> {
    merge(team, signature, &mut [])
}

/// A `shmem_barrier_all` that is part of another routine.
pub(crate) fn barrier(job: &Job, signature: Signature) -> Result<()> {
    job.contexts.default.quiet(&job.world).and_then(|()| agree(&job.world, signature))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn lamellae_barrier(team: TeamHandle, call: &Call) {
    // The specification lets one PE call these two where another calls this. On shared memory, a sync orders stores itself.
    call.run(|job| {
        if !is_direct() {
            job.contexts.default.quiet(&job.world)?;
        }
        job.teams.get(team)?.team.sync()
    });
}

#[unsafe(no_mangle)]
extern "C" fn lamellae_sync(team: TeamHandle, call: &Call) {
    call.run(|job| job.teams.get(team)?.team.sync());
}

/// An array of the program's, which lasts for the call. `what` is the argument's name.
fn array(what: &str, first: *mut u8, len: usize) -> Result<*mut [u8]> {
    match len {
        0 => Ok(&raw mut *<&mut [u8]>::default()),
        _ if first.is_null() => invalid(format!("`{what}` is NULL")),
        _ => Ok(std::ptr::slice_from_raw_parts_mut(first, len)),
    }
}

fn overlap(a: *mut [u8], b: *mut [u8]) -> bool {
    a.addr() < b.addr() + b.len() && b.addr() < a.addr() + a.len()
}

/// The two arrays as slices. The source is a copy if they overlap.
///
/// # Safety
/// Both must be valid, and be left alone by others, while the slices are used.
unsafe fn slices<'a>(dest: *mut [u8], source: *mut [u8]) -> (&'a mut [u8], Cow<'a, [u8]>) {
    // SAFETY: the caller's promise; and a source that is part of the destination is not borrowed beside it.
    unsafe {
        let source = if overlap(dest, source) { Cow::Owned((*source).to_vec()) } else { Cow::Borrowed(&*source) };
        (&mut *dest, source)
    }
}

/// A member's piece of a result: its rank, the offset in its source, and the length.
type Piece = (usize, usize, usize);

/// Fills `dest` with the `pieces`, read from the members' own memory, and returns whether all members could do so. Each
/// passes the address and length of its `source`.
fn pull(
    job: &Job,
    team: &Team,
    signature: Signature,
    source: (*const u8, usize),
    pieces: impl Iterator<Item = Piece>,
    mut dest: &mut [u8],
) -> Result<bool> {
    if !is_direct() {
        return Ok(false);
    }
    let place = Place::find(job, source.0, source.1);
    // All numbers are the same if no bit is set both in one and in the complement of another.
    let mut vote = place.map_or([u64::MAX; 2], |place| [place.identity(), !place.identity()]).map(u64::to_le_bytes);
    merge(&team.team, signature, vote.as_flattened_mut())?;
    let Some(place) = place.filter(|_| u64::from_le_bytes(vote[0]) & u64::from_le_bytes(vote[1]) == 0) else {
        return Ok(false);
    };
    for (rank, offset, len) in pieces {
        let (first, piece) = (place.on(team.pes[rank]).expect("the job is direct"), dest.split_off_mut(..len));
        // SAFETY: the member has checked its source, which is at the same place, and leaves it alone until the next meeting.
        copy(piece.expect("the pieces fit"), unsafe { std::slice::from_raw_parts(first.add(offset), len) });
    }
    agree(&team.team, signature).map(|()| true)
}

/// An active set's broadcast leaves the root's `dest` alone.
#[unsafe(no_mangle)]
unsafe extern "C" fn lamellae_broadcast(
    team: TeamHandle,
    dest: *mut u8,
    source: *mut u8,
    count: usize,
    root: c_int,
    includes_root: bool,
    call: &Call,
) {
    call.run(|job| {
        let (team, len) = (job.teams.get(team)?, call.bytes(count));
        if root as usize >= team.pes.len() {
            return invalid(format!(
                "`PE_root` is {root}, but must count from 0 among the {} PEs that take part",
                team.pes.len()
            ));
        }
        let signature = Signature::new("broadcast", &["bytes", "root"], [len as i64, root.into()]);
        let (is_root, root) = (team.team.my_pe() == root as usize, root as usize);
        let is_written = !is_root || includes_root && dest != source;
        let (dest, named) = (
            array("dest", dest, if is_written { len } else { 0 })?,
            array("source", source, if is_root { len } else { 0 })?,
        );
        // SAFETY: the routine's contract.
        let (dest, own) = unsafe { slices(dest, named) };
        if len <= SHORT && is_direct() {
            let merged = &mut [0; SHORT][..len];
            merged[..own.len()].copy_from_slice(&own);
            return merge(&team.team, signature, merged).map(|()| dest.copy_from_slice(&merged[..dest.len()]));
        }
        let offered = if is_root { own.as_ptr() } else { source };
        if pull(job, team, signature, (offered, len), [(root, 0, dest.len())].into_iter(), dest)? {
            return Ok(());
        }
        team.team.broadcast_raw(root, &own, dest)?;
        if is_root && is_written {
            copy(dest, &own);
        }
        Ok(())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lamellae_fcollect(team: TeamHandle, dest: *mut u8, source: *mut u8, count: usize, call: &Call) {
    call.run(|job| {
        let team = job.teams.get(team)?;
        let dest = array("dest", dest, call.bytes(count.saturating_mul(team.pes.len())))?;
        // SAFETY: the routine's contract.
        let (dest, source) = unsafe { slices(dest, array("source", source, call.bytes(count))?) };
        let (len, signature) = (source.len(), Signature::new("fcollect", &["bytes"], [source.len() as i64]));
        if dest.len() <= SHORT {
            dest.fill(0);
            dest[team.team.my_pe() * len..][..len].copy_from_slice(&source);
            return merge(&team.team, signature, dest);
        }
        let pieces = (0..team.pes.len()).map(|rank| (rank, 0, len));
        if pull(job, team, signature, (source.as_ptr(), len), pieces, dest)? {
            Ok(())
        } else {
            team.team.all_gather_into(&*source, dest).map(drop)
        }
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lamellae_collect(team: TeamHandle, dest: *mut u8, source: *mut u8, count: usize, call: &Call) {
    call.run(|job| {
        let (team, len) = (job.teams.get(team)?, call.bytes(count));
        let named = array("source", source, len)?;
        // In shared memory, longer heads cost as much as the exchange that they would save.
        let (room, short) = if is_direct() { (0, SHORT) } else { (PACKET / team.pes.len(), PACKET) };
        // A head is a block's length, and the block too if it has no more than its share. It is made of words, so that it matches no `fcollect`.
        let mut head = vec![[0; 8]; 1 + room.div_ceil(8)];
        head[0] = len.to_le_bytes();
        if len <= room {
            // SAFETY: the routine's contract.
            head[1..].as_flattened_mut()[..len].copy_from_slice(unsafe { &*named });
        }
        let heads = team.team.all_gather(&head[..])?;
        let heads = heads.chunks(head.len()).map(|head| (usize::from_le_bytes(head[0]), head[1..].as_flattened()));
        let lens = heads.clone().map(|(len, _)| len);
        let (total, before) = (lens.clone().sum(), lens.clone().take(team.team.my_pe()).sum::<usize>());
        // SAFETY: the routine's contract.
        let (dest, own) = unsafe { slices(array("dest", dest, total)?, named) };
        if lens.clone().all(|len| len <= room) {
            let mut rest = dest;
            heads.for_each(|(len, block)| copy(rest.split_off_mut(..len).expect("the blocks fit"), &block[..len]));
            return Ok(());
        }
        let signature = Signature::new("collect", &[], []);
        if total <= short {
            dest.fill(0);
            dest[before..][..len].copy_from_slice(&own);
            return merge(&team.team, signature, dest);
        }
        let (offered, pieces) =
            (if len == 0 { source } else { own.as_ptr() }, lens.clone().enumerate().map(|(rank, len)| (rank, 0, len)));
        if pull(job, team, signature, (offered, len), pieces, dest)? {
            return Ok(());
        }
        if lens.clone().all(|other| other == len) {
            return team.team.all_gather_into(&*own, dest).map(drop);
        }
        if total / team.pes.len() < LONG_BLOCK {
            return team.team.all_gather_varying(&*own).map(|blocks| dest.copy_from_slice(&blocks.concat()));
        }
        dest[before..][..len].copy_from_slice(&own);
        let mut rest = dest;
        lens.enumerate().try_for_each(|(rank, len)| {
            team.team.broadcast(rank, rest.split_off_mut(..len).expect("the blocks fit")).map(drop)
        })
    });
}

fn all_to_all(job: &Job, team: &Team, dest: &mut [u8], source: &[u8]) -> Result<()> {
    let (size, me) = (team.pes.len(), team.team.my_pe());
    let (len, signature) =
        (source.len() / size, Signature::new("alltoall", &["bytes"], [(source.len() / size) as i64]));
    let pieces = (0..size).map(|rank| (rank, me * len, len));
    if pull(job, team, signature, (source.as_ptr(), source.len()), pieces, dest)? {
        Ok(())
    } else {
        team.team.all_to_all_into(source, dest).map(drop)
    }
}

/// `strides` are those of `dest` and of `source`.
#[unsafe(no_mangle)]
unsafe extern "C" fn lamellae_alltoall(
    team: TeamHandle,
    dest: *mut u8,
    source: *mut u8,
    strides: &[isize; 2],
    count: usize,
    call: &Call,
) {
    call.run(|job| {
        let team = job.teams.get(team)?;
        if strides.iter().any(|&stride| stride < 1) {
            return invalid(format!("`dst` and `sst` are {strides:?}, but must be at least 1"));
        }
        let (count, size) = (count.saturating_mul(team.pes.len()), call.size);
        let span = |stride: isize| {
            call.bytes(count.checked_sub(1).map_or(0, |last| last.saturating_mul(stride as usize).saturating_add(1)))
        };
        let (dest, source) = (array("dest", dest, span(strides[0]))?, array("source", source, span(strides[1]))?);
        if *strides == [1, 1] {
            // SAFETY: the routine's contract.
            let (dest, source) = unsafe { slices(dest, source) };
            return all_to_all(job, team, dest, &source);
        }
        // What lies between the elements is not the routine's to borrow.
        let element = |array: *mut [u8], stride: isize, index: usize| {
            array.cast::<u8>().wrapping_add(index * stride as usize * size)
        };
        let (mut packed, mut result) = (vec![0; count * size], vec![0; count * size]);
        for (index, place) in packed.chunks_mut(size).enumerate() {
            // SAFETY: an element of the source.
            unsafe { element(source, strides[1], index).copy_to(place.as_mut_ptr(), size) };
        }
        all_to_all(job, team, &mut result, &packed)?;
        for (index, value) in result.chunks(size).enumerate() {
            // SAFETY: an element of the destination.
            unsafe { element(dest, strides[0], index).copy_from(value.as_ptr(), size) };
        }
        Ok(())
    });
}

/// Calls `reduce` with the reduction that `call` describes.
///
/// # Safety
/// The contract of a routine that reduces.
#[inline(always)]
unsafe fn reduction(
    team: TeamHandle,
    dest: *mut u8,
    source: *mut u8,
    count: usize,
    call: &Call,
    reduce: impl FnOnce(&lamellae::Team, Signature, AllReduce<'_>) -> Result<()>,
) {
    call.run(|job| {
        let (len, fold) = (call.bytes(count), call.combine.expect("a reduction has an operator"));
        // SAFETY: the operator takes whole elements at any alignment.
        let combine = |left: &mut [u8], right: &[u8]| unsafe {
            fold(left.as_mut_ptr(), right.as_ptr(), left.len().min(right.len()))
        };
        let is_in_place = dest == source;
        // SAFETY: the caller's promise.
        let (dest, source) =
            unsafe { slices(array("dest", dest, len)?, array("source", source, if is_in_place { 0 } else { len })?) };
        let mut reduction = AllReduce::new(0, dest, call.size, &combine);
        reduction.input = (!is_in_place).then_some(&*source);
        reduce(
            &job.teams.get(team)?.team,
            Signature::new("reduce", &["elements"], [count as i64]).and(call.kind),
            reduction,
        )
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lamellae_reduce(team: TeamHandle, dest: *mut u8, source: *mut u8, count: usize, call: &Call) {
    // SAFETY: the routine's contract.
    unsafe { reduction(team, dest, source, count, call, |team, signature, all| team.all_reduce_raw(signature, all)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lamellae_scan(
    team: TeamHandle,
    dest: *mut u8,
    source: *mut u8,
    count: usize,
    is_exclusive: bool,
    call: &Call,
) {
    let scan = |team: &lamellae::Team,
                signature: Signature,
                AllReduce { input, data, element, combine, .. }: AllReduce<'_>| {
        let mut scan = AllReduce::new(0, data, element, combine);
        scan.input = input;
        team.scan_raw(signature, scan, is_exclusive)?;
        if is_exclusive && team.my_pe() == 0 {
            data.fill(0);
        }
        Ok(())
    };
    // SAFETY: the routine's contract.
    unsafe { reduction(team, dest, source, count, call, scan) }
}
