//! Checks of messages, sleeping and the barrier.

use std::time::Duration;

use super::{Rig, pattern};
use crate::{Completion, Error, Lane, Result, racy, wait_until};

pub(super) fn sizes(rig: &Rig<'_>) -> Result<bool> {
    let (context, limit) = (rig.link.context(), rig.transport.caps().max_message);
    let refused = context.try_send(rig.next, Lane::Bulk, &[&vec![0; limit], &[0]]);
    assert_eq!(refused, Err(Error::MessageTooLarge { len: limit + 1, limit }));
    assert_eq!(context.try_send(rig.pes, Lane::Bulk, &[]), Err(Error::Unreachable(rig.pes)));
    for lane in [Lane::Control, Lane::Bulk] {
        for len in (0..140).chain([1000, limit.min(4095), limit - 1, limit]) {
            let message = pattern(rig.me, len);
            let (head, tail) = message.split_at(len / 3);
            wait_until(rig.transport, &[], || Ok(context.try_send(rig.next, lane, &[head, tail])?.then_some(())))?;
            assert!(rig.link.receive(lane)? == (rig.previous(), pattern(rig.previous(), len)), "{len} bytes");
            rig.transport.barrier()?;
        }
    }
    // A put's notification is a message too, which every transport has to carry or refuse.
    put_notify(rig)
}

/// Whenever a notification comes, all of its put is there, though the source was overwritten as soon as it was free.
fn put_notify(rig: &Rig<'_>) -> Result<bool> {
    const PUTS: usize = 6;
    let (context, limit) = (rig.link.context(), rig.transport.caps().max_put_notify);
    let longest = limit.min(1 << 20);
    let (segment, len_of) =
        (rig.transport.create_segment(PUTS * longest + 1)?, |put: usize| longest.div_ceil(1 << (4 * put)));
    rig.share(&segment, |parts| {
        let done = Completion::new();
        // SAFETY: a length of zero touches nothing.
        let refused = unsafe { context.try_put_notify(&parts[rig.next], 0, [].as_ptr(), 0, [0; 4], &done) };
        assert!(matches!(refused, Err(Error::Unsupported(_))), "an empty put gave {refused:?}");
        let targets = if limit == 0 { &[][..] } else { &[(rig.next, rig.previous()), (rig.me, rig.me)] };
        for (round, &(to, from)) in targets.iter().enumerate() {
            for put in 0..PUTS {
                let (mut source, at) = (pattern(rig.me + put + round, len_of(put)), 1 + put * longest);
                let notification = [put as u8, 0, 255, 128];
                // SAFETY: the range lies inside the segment, and the source is kept until `done` finishes or the transport fails.
                let start = || unsafe {
                    context.try_put_notify(&parts[to], at, source.as_ptr(), source.len(), notification, &done)
                };
                wait_until(rig.transport, &[], || Ok(start()?.then_some(())))?;
                rig.link.wait(&done)?;
                source.fill(0);
            }
            let mut missing = Vec::from_iter(0..PUTS);
            while !missing.is_empty() {
                let (sender, notification) = rig.link.receive(Lane::Control)?;
                let put = usize::from(notification[0]);
                assert_eq!((sender, &notification[1..]), (from, &[0, 255, 128][..]));
                assert!(missing.contains(&put), "a notification came twice");
                missing.retain(|&other| other != put);
                let mut found = vec![0; len_of(put)];
                if let Some(base) = segment.base {
                    // SAFETY: the range lies inside this PE's segment. No call comes between, which might finish a late put.
                    unsafe { racy::copy(base.as_ptr().add(1 + put * longest), found.as_mut_ptr(), found.len()) };
                } else {
                    found = rig.get(&parts[rig.me], 1 + put * longest, found.len())?;
                }
                assert!(found == pattern(from + put + round, found.len()), "a notification came before its data");
            }
            rig.transport.barrier()?;
        }
        Ok(())
    })
}

/// Every PE sends to every PE at once, and each message arrives exactly once.
pub(super) fn flood(rig: &Rig<'_>) -> Result<bool> {
    const EACH: usize = 1000;
    let message = |from: usize, number: usize| [&number.to_le_bytes()[..], &pattern(from, number * 37 % 3000)].concat();
    let (context, total) = (rig.link.context(), EACH * rig.pes);
    let (mut sent, mut received, mut seen) = (0, 0, vec![false; total]);
    wait_until(rig.transport, &[Lane::Bulk], || {
        while sent < total && context.try_send(sent % rig.pes, Lane::Bulk, &[&message(rig.me, sent / rig.pes)])? {
            sent += 1;
        }
        while context.try_receive(Lane::Bulk, &mut |from, bytes| {
            let number = usize::from_le_bytes(*bytes.first_chunk().expect("a whole message"));
            assert!(bytes == message(from, number), "a message was damaged");
            assert!(!std::mem::replace(&mut seen[from * EACH + number], true), "a message came twice");
        })? {
            received += 1;
        }
        Ok((sent == total && received == total).then_some(()))
    })?;
    Ok(true)
}

/// A lane that nobody reads fills up, and everything else still flows, even from inside a sink.
pub(super) fn back_pressure(rig: &Rig<'_>) -> Result<bool> {
    rig.symmetric(4096, |parts| {
        let (mut sent, mut refusals) = (0u64, 0);
        wait_until(rig.transport, &[], || {
            while rig.link.context().try_send(rig.next, Lane::Bulk, &[&[7; 4000]])? {
                (sent, refusals) = (sent + 1, 0);
                assert!(sent < 16384, "64 MiB were accepted for a PE that receives nothing");
            }
            refusals += 1;
            Ok((sent > 0 && refusals > 220).then_some(()))
        })?;
        let counts = rig.all_gather(&sent.to_le_bytes())?;
        let expected = u64::from_le_bytes(*counts[rig.previous()].first_chunk().expect("a count"));
        let mut nested = None;
        wait_until(rig.transport, &[Lane::Bulk], || {
            let mut sink = |_, _: &[u8]| nested = Some(rig.get(&parts[rig.next], 0, 8));
            Ok(rig.link.context().try_receive(Lane::Bulk, &mut sink)?.then_some(()))
        })?;
        assert_eq!(nested, Some(Ok(vec![0; 8])));
        (1..expected).try_for_each(|_| rig.link.receive(Lane::Bulk).map(|(_, bytes)| assert!(bytes == [7; 4000])))
    })
}

pub(super) fn sleep_and_wake(rig: &Rig<'_>) -> Result<bool> {
    let (transport, long) = (rig.transport, Duration::from_secs(30));
    let start = transport.now();
    let ticket = wait_until(transport, &[], || Ok(transport.arm(&[])))?;
    transport.wake();
    transport.sleep(ticket, long);
    // A message goes once round the ring of PEs, each of which is asleep when it comes.
    if rig.me == 0 {
        wait_until(transport, &[], || Ok((transport.now() - start > Duration::from_millis(50)).then_some(())))?;
        rig.link.send(rig.next, Lane::Control, &[])?;
    }
    while !rig.link.context().try_receive(Lane::Control, &mut |_, _| ())? {
        if let Some(ticket) = transport.arm(&[Lane::Control]) {
            transport.sleep(ticket, long);
        }
        transport.poll()?;
    }
    if rig.me != 0 {
        rig.link.send(rig.next, Lane::Control, &[])?;
    }
    assert!(transport.now() - start < long, "a sleeper was not woken");
    Ok(true)
}

pub(super) fn barrier(rig: &Rig<'_>) -> Result<bool> {
    rig.symmetric(4096, |parts| {
        for round in 1..=50u8 {
            rig.put(&parts[rig.me], 0, &[round])?;
            rig.settle()?;
            for part in parts {
                assert!(rig.get(part, 0, 1)?[0] >= round, "a PE left the barrier before PE {} came", part.pe);
            }
        }
        Ok(())
    })
}
