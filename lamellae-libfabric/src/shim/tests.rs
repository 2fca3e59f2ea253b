//! The backend under each provider mode and fault, and proof that the shim notices a broken rule.

use std::sync::mpsc;
use std::time::Duration;

use lamellae_core::bootstrap::Threads;
use lamellae_core::{Blocking, CommInfo, CommMem, CommProgress, CommShutdown, Error, Lane, Result, conformance};
use lamellae_libfabric_sys::{FI_MR_ALLOCATED, FI_MR_ENDPOINT, FI_MR_LOCAL, FI_MR_PROV_KEY, FI_MR_VIRT_ADDR};

use super::{Rules, STATE, Tamper, post};
use crate::{Libfabric, Options};

const EVERY_MODE: i32 = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | FI_MR_ALLOCATED | FI_MR_LOCAL | FI_MR_ENDPOINT;

/// Runs `work` on one PE for each of `rules`. Returns each PE's result, and the rules that it broke.
fn job<const N: usize>(
    rules: [Rules; N],
    work: impl Fn(&Libfabric) -> Result<()> + Copy + Send + 'static,
) -> [(Result<()>, Vec<String>); N] {
    let mut bootstraps = Threads::group(N).into_iter();
    let results = rules.map(|rules| {
        let (bootstrap, (sender, receiver)) = (bootstraps.next().unwrap(), mpsc::channel());
        std::thread::spawn(move || {
            STATE.with_borrow_mut(|state| state.rules = rules);
            let options = Options { provider: Some("tcp".into()), ..Options::default() };
            let result = Libfabric::open(&bootstrap, &options).and_then(|fabric| work(&fabric));
            sender.send((result, STATE.take().violations))
        });
        receiver
    });
    results.map(|result| result.recv_timeout(Duration::from_secs(60)).expect("a PE hung or panicked"))
}

fn conform(fabric: &Libfabric) -> Result<()> {
    assert_eq!(conformance::run(fabric)?.not_run, ["direct pointers", "own collectives"]);
    Ok(())
}

fn assert_conforms(rules: Rules) {
    assert_eq!(job([rules; 2], conform), [(Ok(()), vec![]), (Ok(()), vec![])]);
}

/// The suite passes under `rules`, and trips `rule` when the backend is not told of them.
fn assert_obeyed_and_enforced(rules: Rules, rule: &str) {
    assert_conforms(rules);
    let [(result, violations)] = job([Rules { secret: true, ..rules }], conform);
    assert!(result.is_err() && violations.first().is_some_and(|broken| broken.starts_with(rule)), "{violations:?}");
}

fn mode(mr_mode: i32) -> Rules {
    Rules { mr_mode, ..Rules::default() }
}

#[test]
fn virtual_addresses() {
    assert_obeyed_and_enforced(mode(FI_MR_VIRT_ADDR), "FI_MR_VIRT_ADDR");
}

#[test]
fn provider_keys() {
    assert_obeyed_and_enforced(mode(FI_MR_PROV_KEY), "FI_MR_PROV_KEY");
}

#[test]
fn allocated_pages() {
    assert_obeyed_and_enforced(mode(FI_MR_ALLOCATED), "FI_MR_ALLOCATED");
}

#[test]
fn registered_local_buffers() {
    assert_obeyed_and_enforced(mode(FI_MR_LOCAL), "FI_MR_LOCAL");
}

#[test]
fn regions_bound_to_the_endpoint() {
    assert_obeyed_and_enforced(mode(FI_MR_ENDPOINT), "FI_MR_ENDPOINT");
}

#[test]
fn a_small_largest_message() {
    assert_obeyed_and_enforced(Rules { max_transfer: Some(4096), ..Rules::default() }, "max_msg_size");
}

#[test]
fn provider_owned_contexts() {
    let rules = Rules { context2: true, ..Rules::default() };
    assert_conforms(rules);
    // The backend supplies contexts whether or not they are required, so this rule has to be broken directly.
    STATE.with_borrow_mut(|state| state.rules = rules);
    let mut room = [0u64; 24];
    let room = room.as_mut_ptr();
    let accepted = [room, std::ptr::null_mut(), room, room.wrapping_add(4), room.wrapping_add(8)];
    assert_eq!(accepted.map(|context| post(context.cast(), || Ok(0)) == 0), [true, false, false, false, true]);
    assert_eq!(STATE.take().violations.len(), 3);
}

#[test]
fn every_mode_at_once_on_a_congested_fabric() {
    assert_conforms(Rules { context2: true, congested: true, max_transfer: Some(8192), ..mode(EVERY_MODE) });
}

#[test]
fn cxi_gets_its_default_queue_and_only_registered_buffers() {
    assert_obeyed_and_enforced(Rules { provider: Some("cxi"), ..mode(FI_MR_ENDPOINT) }, "cxi");
}

/// What PE 1 finds in its memory when a message tells it that PE 0's put and quiet are over.
fn put_quiet_and_signal(fabric: &Libfabric) -> Result<()> {
    let (link, segment) = (Blocking::new(fabric)?, fabric.create_segment(8)?);
    if fabric.my_pe() == 0 {
        // SAFETY: the byte is in the segment, which outlives the transport.
        unsafe { link.put(&fabric.attach(1, &link.receive(Lane::Control)?.1)?, 0, &[7]) }?;
        link.quiet()?;
    } else {
        link.send(0, Lane::Control, &segment.key)?;
    }
    fabric.barrier()?;
    // SAFETY: the segment is alive.
    let seen = unsafe { segment.base.unwrap().read_volatile() };
    fabric.shutdown()?;
    if seen == 7 * fabric.my_pe() as u8 { Ok(()) } else { Err(Error::Corrupt("the signal overtook the data".into())) }
}

#[test]
fn a_quiet_over_verbs_waits_until_the_data_is_in_memory() {
    let verbs = Rules { provider: Some("verbs;ofi_rxm"), ..mode(FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_PROV_KEY) };
    assert_eq!(job([verbs; 2], put_quiet_and_signal), [(Ok(()), vec![]), (Ok(()), vec![])]);
    assert_conforms(Rules { congested: true, ..verbs });
    let [_, (unflushed, _)] = job([Rules { secret: true, mr_mode: 0, ..verbs }; 2], put_quiet_and_signal);
    assert!(matches!(unflushed, Err(Error::Corrupt(_))), "{unflushed:?}");
}

#[test]
fn a_buffer_inside_a_segment_is_used_in_place() {
    let [outcome] = job([mode(EVERY_MODE)], |fabric| {
        let (segment, link) = (fabric.create_segment(2 << 20)?, Blocking::new(fabric)?);
        let (target, base, mut copy) = (fabric.attach(0, &segment.key)?, segment.base.unwrap(), vec![0; 1 << 20]);
        let done = lamellae_core::Completion::new();
        // SAFETY: both halves of the segment outlive the transport, and nothing else uses them.
        unsafe {
            base.write_bytes(9, 1 << 20);
            assert_eq!(link.context().try_put(&target, 1 << 20, base.as_ptr(), 1 << 20, &done)?, 1 << 20);
            link.quiet()?;
            link.get(&target, 1 << 20, &mut copy)?;
        }
        assert!(copy.iter().all(|&byte| byte == 9));
        fabric.shutdown()
    });
    assert_eq!(outcome, (Ok(()), vec![]));
}

#[test]
fn the_smallest_limit_of_any_pe_binds_all() {
    let rules = [Rules::default(), Rules { max_transfer: Some(5024), ..Rules::default() }];
    let outcomes = job(rules, |fabric| {
        assert_eq!(fabric.caps().max_message, 5000);
        conform(fabric)
    });
    assert_eq!(outcomes, [(Ok(()), vec![]), (Ok(()), vec![])]);
}

#[test]
fn a_low_limit_on_locked_memory_is_explained() {
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Memlock);
    limit.current = Some(limit.current.unwrap_or(8 << 20));
    rustix::process::setrlimit(rustix::process::Resource::Memlock, limit).unwrap();
    let lockable = |bytes| Rules { lockable: Some(bytes), ..mode(FI_MR_LOCAL) };
    for (result, _) in job([lockable(8 << 20), lockable(64 << 10)], conform) {
        assert!(result.unwrap_err().to_string().contains("ulimit -l"));
    }
    let [(result, _)] = job([lockable(8 << 20)], |fabric| {
        let error = fabric.create_segment(9 << 20).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { requested: 0x90_0000, .. }), "{error}");
        assert!(error.to_string().contains("ulimit -l"));
        conform(fabric)
    });
    assert_eq!(result, Ok(()));
}

/// PE 0 sends a message that `tamper` edits and then a sound one. Returns how PE 1's wait for the sound one ends.
fn after_tampering(tamper: Tamper) -> Result<()> {
    let [_, (result, _)] = job([Rules::default(); 2], move |fabric| {
        let link = Blocking::new(fabric)?;
        if fabric.my_pe() == 0 {
            STATE.with_borrow_mut(|state| state.rules.tamper = Some(tamper));
            link.send(1, Lane::Control, b"tampered with")?;
            STATE.with_borrow_mut(|state| state.rules.tamper = None);
            link.send(1, Lane::Control, b"sound")?;
        } else {
            assert_eq!(link.receive(Lane::Control)?, (0, b"sound".to_vec()));
        }
        fabric.barrier()?;
        assert_eq!(link.context().try_receive(Lane::Control, &mut |_, _| ()), Ok(false));
        fabric.shutdown()
    });
    result
}

#[test]
fn a_message_without_the_key_is_dropped_and_the_job_goes_on() {
    assert_eq!(after_tampering(|bytes| bytes[3] ^= 1), Ok(()));
    assert_eq!(after_tampering(|bytes| bytes.truncate(5)), Ok(()));
    assert_eq!(after_tampering(|bytes| *bytes = vec![0; 40_000]), Ok(()));
}

#[test]
fn a_damaged_message_is_an_error() {
    for tamper in [|bytes| bytes[30] ^= 1, |bytes| bytes.truncate(30), |bytes| bytes.truncate(10)] as [Tamper; 3] {
        assert!(matches!(after_tampering(tamper), Err(Error::Corrupt(_))));
    }
}
