//! A PE sends itself real messages, which the test takes off the transport, damages and puts back.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lamellae::{Builder, Bytes, Darc, Error, OneSidedRegion, SharedRegion, Team, World};
use lamellae_core::fuzz::fuzz;
use lamellae_core::sim::{self, Options};
use lamellae_core::{Blocking, Lane, Transport};

use crate::meter::LARGEST;

type Handles = (Darc<AtomicU64>, SharedRegion<u64>, OneSidedRegion<u32>, Team);
type Plain = (String, Vec<Option<u16>>, BTreeMap<u8, Result<char, bool>>, Bytes);

// Damage may turn a window into a shorter one, so errors are expected here. A panic is not.
message!(Use(handles: Handles) -> () = |_| {
    let (darc, shared, own, team) = handles;
    darc.fetch_add(team.num_pes() as u64, Relaxed);
    let _ = (shared.local().add(0, 1), shared.at(0).to_vec(), own.part().put_value(0, 1), own.local().map(|own| own.load(0)));
});

message!(Echo(plain: Plain) -> Plain = |_| plain);

/// Leaves messages of every kind unsent or unanswered, takes them away, and then runs `rest` with them. The job is the
/// same every time, so a message from one fits in the next.
fn with_samples<T: Send>(rest: impl Fn(&World, &dyn Transport, Vec<Vec<u8>>) -> T + Sync) -> T {
    let mut options = Options::new(0);
    (options.steady_latency, options.time_limit) = (Some(Duration::from_micros(1)), Duration::from_secs(5));
    let mut outcome = sim::run(1, &options, |transport| {
        let (link, mut result) = (Blocking::new(&*transport).unwrap(), None);
        let ended = Builder::new().heap_size(4096).run_on(transport.clone(), |world| {
            let handles =
                (world.darc(AtomicU64::new(0))?, world.region(4)?, world.one_sided_region(4)?, world.split_by_host()?);
            let plain =
                || ("wörd".into(), vec![Some(1), None], [(1, Ok('x')), (2, Err(true))].into(), vec![9; 5].into());
            // No handler runs under the lock.
            let lock = lamellae::Mutex::new(());
            let held = lock.lock();
            let take = || world.flush().and_then(|()| Ok(link.receive(Lane::Bulk)?.1.split_off(4)));
            world.send(0, Use(handles.clone())).and_then(|()| world.send(0, Echo(plain())))?;
            let (sends, _calls) = (take()?, [world.call_async(0, Echo(plain())), world.call_async(0, Echo(plain()))]);
            let calls = take()?;
            world.send(0, Echo((String::new(), Vec::new(), BTreeMap::new(), vec![3; 5000].into())))?;
            let staged = take()?;
            drop(held);
            // A call's record is also a reply's, since this handler answers with what it gets.
            let replies = [&2u32.to_le_bytes(), &calls[4..]].concat();
            let bulk = [sends, calls, replies, staged].map(|frame| [&[0xff], &frame[..]].concat());
            let (first, solo) = (1 << 32, 1 << 63);
            // Each service's channel, a kind of message, and its words.
            let control: [([u8; 2], &[u64]); 16] = [
                ([0, 0], &[1, 0, 1, 0, 2, 0, 8, 7, 0, 2, 8, 2 << 32 | 8]),
                ([0, 0], &[2, 0, 0, 0, 2, 8, 3 << 32 | 1, 1, 0]),
                ([0, 1], &[0]),
                ([1, 0], &[0, 0, 0, 2, 0, 8]),
                ([3, 0], &[0, 1]),
                ([3, 1], &[]),
                ([4, 0], &[first]),
                ([5, 0], &[0, 1, 1, solo, 0, 1]),
                ([5, 1], &[0, 2, 1]),
                ([6, 0], &[0, 9, 0, 16, 0, 7, 7]),
                ([6, 1], &[0, 9, 0, 4, 0, first, 1, 1 | 4 << 32, 7 << 32]),
                ([6, 2], &[0, 9, 0]),
                ([6, 3], &[0, 0, 3]),
                ([6, 4], &[0, 9, 0, 5, 8, 7]),
                ([7, 0], &[2]),
                ([7, 1], &[1]),
            ];
            let control = control.map(|(header, words)| [&header, bytemuck::cast_slice(words)].concat());
            result = Some(rest(world, &*transport, bulk.into_iter().chain(control).collect()));
            // The counts that an orderly end waits for are upset by now.
            Err::<(), _>(Error::Closed)
        });
        result.unwrap_or_else(|| panic!("no samples were taken: {ended:?}"))
    });
    outcome.results.remove(0)
}

/// Gives a PE one message: a frame after a byte of 0xff, and otherwise a control message. Returns what became of the job.
fn deliver(input: &[u8]) -> lamellae::Result<()> {
    with_samples(|world, transport, _| {
        // The PE has had no frame yet, so this one's sequence number is zero.
        let frame = input.strip_prefix(&[0xff]).map(|frame| (Lane::Bulk, [&[0; 4], frame].concat()));
        let (lane, message) = frame.unwrap_or((Lane::Control, input.into()));
        Blocking::new(transport)?.send(0, lane, &message)?;
        LARGEST.set(0);
        let end = transport.now() + Duration::from_millis(2);
        let mut outcome = Ok(false);
        while outcome.is_ok() && transport.now() < end {
            outcome = world.poll();
            if let (Ok(false), Some(ticket)) = (&outcome, transport.arm(&[Lane::Control, Lane::Bulk])) {
                transport.sleep(ticket, Duration::from_millis(1));
            }
        }
        // Serde itself believes a length up to 1 MiB; a reply may open the staging heap.
        assert!(LARGEST.get() <= 4 << 20, "{} bytes were allocated at once", LARGEST.get());
        outcome.map(drop)
    })
}

/// The ids of the handlers that an input's runs of sends and calls name.
fn handlers(input: &[u8]) -> impl Iterator<Item = u32> {
    let mut rest = input.strip_prefix(&[0xff]).unwrap_or_default();
    let tags = std::iter::from_fn(move || {
        let [tag, _, len]: [u32; 3] = bytemuck::pod_read_unaligned(rest.split_off(..12)?);
        rest.split_off(..len as usize).map(|_| tag)
    });
    tags.filter(|tag| tag & 3 <= 1).map(|tag| tag >> 2)
}

#[test]
fn damaged_messages_are_refused_or_harmless() {
    let (samples, mut refused) = (with_samples(|_, _, samples| samples), 0);
    for frame in &samples[..4] {
        assert_eq!(deliver(frame), Ok(()));
    }
    // The binary also holds the handlers of other tests, some of which end the process.
    let ours = Vec::from_iter(samples.iter().flat_map(|sample| handlers(sample)));
    let is_foreign = |input: &[u8]| handlers(input).any(|id| id < 1000 && !ours.contains(&id));
    fuzz(&samples, 1000, |input| match if is_foreign(input) { Ok(()) } else { deliver(input) } {
        Ok(()) => {}
        Err(Error::Decode(_)) => refused += 1,
        Err(Error::Transport(lamellae_core::Error::Corrupt(_) | lamellae_core::Error::Unreachable(_))) => {}
        Err(other) => panic!("{other:?}"),
    });
    assert!(refused > 300, "only {refused} were refused, so the damage hardly reaches the parsers");
}

#[test]
fn a_corrupt_message_ends_the_job() {
    let frame = |words: [u32; 3]| [&[0xff], bytemuck::cast_slice(&words)].concat();
    for message in [
        vec![0xff, 1, 2, 3],
        frame([0x0fff_fff0, 1, 0]),
        frame([2, 1, u32::MAX]),
        vec![],
        vec![200],
        vec![2, 0],
        vec![4, 9],
        [&[5, 0][..], &[9; 24]].concat(),
        [&[0, 1][..], &[9; 80]].concat(),
    ] {
        assert_error!(deliver(&message), Error::Decode(_));
    }
}

#[test]
fn a_staged_frame_that_is_not_there_is_not_allocated() {
    let (notice, gibibyte) = ([7u32, 1, 68, 0, 1, 1, 0, 0], 1 << 30);
    // That was a header, a ticket, and one remote piece. Its key has 16 bytes, with a real segment and a false length;
    // then come a skew, a start and a length.
    let words: [u64; 6] = [16, 2, gibibyte, 0, 0, gibibyte];
    assert_error!(
        deliver(&[&[0xff], bytemuck::cast_slice(&notice), bytemuck::cast_slice(&words)].concat()),
        Error::Transport(_)
    );
}

#[test]
fn a_handle_to_a_region_that_its_owner_never_made_is_refused() {
    let mut sends = with_samples(|_, _, mut samples| samples.remove(0));
    // The scope of an object that one PE made is followed by its number.
    let scope = sends.windows(8).position(|bytes| bytes == (1u64 << 63).to_le_bytes()).unwrap();
    sends[scope + 8] = 9;
    assert_error!(deliver(&sends), Error::Decode(_), "should have made");
}
