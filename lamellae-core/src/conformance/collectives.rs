//! Checks of a transport's own collectives.

use std::mem::ManuallyDrop;
use std::task::Poll;

use super::{Rig, pattern};
use crate::{AllReduce, Collective, Collectives, Result, Verdict, wait_until};

pub(super) fn own_collectives(rig: &Rig<'_>) -> Result<bool> {
    let Some(group) = rig.transport.open_collectives(&Vec::from_iter(0..rig.pes))? else { return Ok(false) };
    // Peers may be reading it until the barrier below, so a failure leaks it.
    let mut group = ManuallyDrop::new(group);
    let keys = rig.all_gather(&group.key())?;
    // SAFETY: these are the members' own keys, and each keeps its group until the barrier below. All make the same calls.
    unsafe { group.connect(&keys.iter().map(Vec::as_slice).collect::<Vec<_>>()) }?;
    // The kinds alternate with no barrier between them, which shows one that overwrites what another still reads.
    for (round, len) in [0, 3, 48, 495, 498, 1011, 2046, 6000, 900_003].into_iter().enumerate() {
        all_reduce(rig, &mut **group, len)?;
        data_movement(rig, &mut **group, round % rig.pes, len / 3)?;
    }
    all_reduce(rig, &mut **group, 6000)?;
    rig.transport.barrier()?;
    drop(ManuallyDrop::into_inner(group));
    Ok(true)
}

fn wait(rig: &Rig<'_>, mut poll: impl FnMut() -> Poll<Verdict>) -> Result<Verdict> {
    wait_until(rig.transport, &[], || match poll() {
        Poll::Ready(verdict) => Ok(Some(verdict)),
        Poll::Pending => Ok(None),
    })
}

fn all_reduce(rig: &Rig<'_>, group: &mut dyn Collectives, len: usize) -> Result<()> {
    let add = |sum: &mut [u8], other: &[u8]| sum.iter_mut().zip(other).for_each(|(a, b)| *a = a.wrapping_add(*b));
    let mut run = |mut call: AllReduce<'_>| wait(rig, || group.poll_all_reduce(&mut call));
    let (input, mut expected) = (pattern(rig.me, len), vec![0; len]);
    (0..rig.pes).for_each(|pe| add(&mut expected, &pattern(pe, len)));
    let (mut in_place, mut apart) = (input.clone(), vec![0; len]);
    assert_eq!(run(AllReduce::new(len as u64, &mut in_place, 3, &add))?, Verdict::Done);
    assert_eq!(run(AllReduce { input: Some(&input), ..AllReduce::new(1, &mut apart, 3, &add) })?, Verdict::Done);
    assert!(in_place == expected && apart == expected, "an all-reduce of {len} bytes");
    if rig.pes > 1 {
        let mine = &mut apart[..if rig.me == 0 { len } else { 0 }];
        assert_eq!(run(AllReduce::new(rig.me as u64, mine, 3, &add))?, Verdict::Mismatch);
        assert!(apart == expected, "a mismatched all-reduce changed its data");
    }
    Ok(())
}

/// A collective that the capabilities declare must succeed. Any other may decline, and must then leave its output alone.
fn data_movement(rig: &Rig<'_>, group: &mut dyn Collectives, root: usize, len: usize) -> Result<()> {
    let check = |collective, expected: Vec<u8>, before: Vec<u8>, poll: &mut dyn FnMut(&mut [u8]) -> Poll<Verdict>| {
        let mut output = before.clone();
        match wait(rig, || poll(&mut output))? {
            Verdict::Done => assert!(output == expected, "{collective:?} with blocks of {len} bytes"),
            Verdict::Declined if !rig.transport.collective_avail(collective) => {
                assert!(output == before, "a declined {collective:?} changed its data");
            }
            verdict => panic!("{collective:?} with blocks of {len} bytes ended as {verdict:?}"),
        }
        Result::Ok(())
    };
    let blocks = |seed: &dyn Fn(usize) -> usize| (0..rig.pes).flat_map(|pe| pattern(seed(pe), len)).collect::<Vec<_>>();
    let (mine, zeroes) = (pattern(rig.me, len), vec![0; len * rig.pes]);
    let (sent, received) = if rig.me == root { (&mine[..], 0) } else { (&[][..], len) };
    check(Collective::Broadcast, pattern(root, received), vec![0; received], &mut |output| {
        group.poll_broadcast(root, sent, output)
    })?;
    check(Collective::AllGather, blocks(&|pe| pe), zeroes.clone(), &mut |all| group.poll_all_gather(&mine, all))?;
    let (outgoing, incoming) = (blocks(&|to| rig.me * rig.pes + to), blocks(&|from| from * rig.pes + rig.me));
    check(Collective::AllToAll, incoming, zeroes, &mut |all| group.poll_all_to_all(&outgoing, all))
}
