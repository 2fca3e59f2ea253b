//! Start-up.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::backend::{MessageQueues, random_u64, rdma, wire};
use lamellae_core::bootstrap::all_gather_outcome;
use lamellae_core::{Atomic, Bootstrap, Caps, Hosts, Interface, Lifeline, Mapping, MessageBarrier, Pe, Result};

use crate::engine::Engine;
use crate::main_worker::MainWorker;
use crate::peers::PeerInfo;
use crate::pool::WorkerConfig;
use crate::segments::Segments;
use crate::shared::Shared;
use crate::transfer::PIECE;
use crate::worker::{Context, Worker};
use crate::{Options, Ucx, atomics, ports};

/// Opens a context, and takes the settings of TCP out of `defaults` if it has no TCP: UCX would call them invalid.
fn open_context(defaults: &mut Vec<(String, String)>, settings: &[(String, String)], pes: usize) -> Result<Context> {
    let context = Context::open(defaults, settings, pes)?;
    if context.has_tcp {
        return Ok(context);
    }
    drop(context);
    defaults.retain(|(name, _)| !name.starts_with("TCP_"));
    Context::open(defaults, settings, pes)
}

/// Names this PE's network namespace, and then its kernel.
fn whereabouts() -> Vec<u8> {
    let namespace = std::fs::metadata("/proc/self/ns/net").map_or(0, |file| file.ino());
    [wire::pack(&[namespace]), std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()].concat()
}

/// Whether a peer runs on this PE's kernel in another network namespace, as in another container. Collective.
fn is_walled_off(bootstrap: &dyn Bootstrap, mine: &[u8]) -> Result<bool> {
    let all = all_gather_outcome(bootstrap, Ok(mine.to_vec()), &mut || ())?;
    let kernel = mine.get(size_of::<u64>()..).filter(|kernel| !kernel.is_empty());
    Ok(kernel.is_some_and(|kernel| all.iter().any(|other| other != mine && other.ends_with(kernel))))
}

fn needs_flush_word(context: &Context) -> bool {
    #[cfg(test)]
    if tests::POSES_AS_RDMA.get() {
        return true;
    }
    context.has_rdma
}

/// The warning of a job on several hosts, if one of its PEs has no RDMA. The first of those gives it.
fn fallback_warning(infos: &[PeerInfo], me: Pe, ports: &[rdma::Port]) -> Option<String> {
    let fix = "set UCX_TLS=tcp,self if TCP is what you want";
    let [without, with] =
        [true, false].map(|is_empty| infos.iter().position(|info| info.flush_word.is_empty() == is_empty));
    without.filter(|&first| first == me)?;
    let cause = "UCX has no transport for it. It needs its `ib` module, the info's driver (`ibverbs-providers`) and \
                 access to /dev/infiniband, and `ucx_info -d` shows what it finds";
    let elsewhere =
        || Some(format!("this job runs over TCP to PE {me}, whose host has no RDMA, although PE {} has", with?));
    Some(format!("{}; {fix}", rdma::fallback_warning(ports, cause).or_else(elsewhere)?))
}

impl Ucx {
    /// Joins the job. Collective: if it fails on one PE it fails on all, where the others get
    /// [`PeerFailed`](lamellae_core::Error::PeerFailed) with the cause. Each PE connects to itself and to the next, which
    /// checks that UCX has a way there. It connects to another on first use, or when it attaches a segment that it may be
    /// able to map.
    pub fn open(bootstrap: &dyn Bootstrap, options: &Options) -> Result<Self> {
        let (me, pes, hosts) = (bootstrap.rank(), bootstrap.size(), Hosts::discover(bootstrap)?);
        let devices = options.given("NET_DEVICES").unwrap_or_default();
        let interface = Interface::choose(bootstrap, &hosts, &devices.split(',').collect::<Vec<_>>())?;
        let detector = Lifeline::open(bootstrap, &hosts, interface.address, options.link_timeout())?;

        let ports = rdma::ports();
        let port = ports::choose(bootstrap, &hosts, &ports)?;
        let is_walled_off = hosts.num_hosts() > 1 && is_walled_off(bootstrap, &whereabouts())?;
        let mut defaults = options.defaults(&interface, port.as_deref(), is_walled_off);
        let settings = options.settings.clone();
        let opened = open_context(&mut defaults, &settings, pes).and_then(|context| {
            let (worker, must_zero) = (Worker::open(context)?, options.given("ALLOC_PRIO").is_some());
            let mut segments = Segments::new(worker.context.clone(), me, hosts.neighbours(me).count() > 1, must_zero);
            let flush_word =
                if needs_flush_word(&worker.context) { segments.adopt(Mapping::new(8)?)?.key } else { Vec::new() };
            let info = PeerInfo { nonce: random_u64()?, address: worker.address()?, flush_word };
            Ok((worker, segments, info))
        });
        let info = opened.as_ref().map(|(.., info)| info.encode()).map_err(Clone::clone);
        let (infos, (worker, segments, _)) = (all_gather_outcome(bootstrap, info, &mut || ())?, opened?);
        let infos = infos.iter().map(|info| PeerInfo::decode(info)).collect::<Result<Arc<[_]>>>()?;

        let is_named = ["TLS", "NET_DEVICES"].iter().any(|name| options.given(name).is_some());
        let warning = (hosts.num_hosts() > 1 && !is_named).then(|| fallback_warning(&infos, me, &ports)).flatten();
        let software_rma = infos.iter().all(|info| info.flush_word.is_empty());
        // Over TCP a message costs a system call at both ends, whatever its length.
        let max_message = if software_rma { wire::MAX_LONG_MESSAGE } else { wire::MAX_MESSAGE };
        worker.events.borrow_mut().expect_messages(pes, max_message);
        let longest = |pe: Pe| match () {
            () if [me, pe].iter().all(|&end| !infos[end].flush_word.is_empty()) => 0,
            // Its queues would cut a long piece up, and copy it once more.
            () if worker.context.has_shared_memory && hosts.host_of(pe) == hosts.host_of(me) => size_of::<u64>(),
            () => usize::MAX,
        };
        let longest_by_messages = (0..pes).map(longest).collect();
        let (mut caps, barrier) = (Caps::new(max_message), MessageBarrier::default());
        // Without a card, UCX makes each atomic with one of the CPU's own.
        (caps.software_rma, caps.atomics_match_cpu) = (software_rma, software_rma);
        if software_rma && pes <= MessageQueues::MAX_NOTIFYING {
            caps.max_put_notify = PIECE;
        }
        let main = MainWorker { engine: Engine::new(worker, me, infos.clone()), segments, detector, leaving: false };
        let ucx = Shared::new(main, WorkerConfig { defaults, settings, me, infos }, longest_by_messages, &caps)
            .map(|shared| Self { shared: Arc::new(shared), me, hosts, caps, barrier, warning });
        let probed = ucx.as_ref().map_err(Clone::clone).and_then(|ucx| {
            ucx.shared.main.lock().engine.peers.endpoint((me + 1) % pes)?;
            atomics::probe(ucx)
        });
        let (flags, mut ucx) = (all_gather_outcome(bootstrap, probed, &mut || ())?, ucx?);
        for (index, (ty, op)) in Atomic::kinds().enumerate() {
            if flags.iter().all(|flags| flags.get(index) == Some(&1)) {
                ucx.caps.allow_atomic(ty, op);
            }
        }
        ucx.shared.bytes_moved.store(0, Relaxed);
        Ok(ucx)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use lamellae_core::bootstrap::Threads;
    use lamellae_core::{CommInfo, conformance};

    use super::*;

    thread_local!(pub(super) static POSES_AS_RDMA: Cell<bool> = const { Cell::new(false) });

    #[test]
    fn a_quiet_reads_back_from_a_pe_that_has_rdma_and_from_no_other() {
        let (sender, receiver) = std::sync::mpsc::channel();
        for (bootstrap, sender) in Threads::group(3).into_iter().zip(std::iter::repeat(sender)) {
            std::thread::spawn(move || {
                POSES_AS_RDMA.set(bootstrap.rank() > 0);
                let options = Options { settings: vec![("TLS".into(), "tcp,self".into())], ..Options::default() };
                let ucx = Ucx::open(&bootstrap, &options).unwrap();
                conformance::run(&ucx).unwrap();
                let has_read = ucx.shared.main.lock().engine.peers.has_read_flush_word((ucx.my_pe() + 1) % 3);
                // Once the test has ended, UCX's exit handlers may free what this uses.
                drop(ucx);
                sender.send((bootstrap.rank(), has_read)).unwrap();
            });
        }
        let mut outcomes = [(); 3].map(|()| receiver.recv_timeout(Duration::from_secs(60)).unwrap());
        outcomes.sort();
        assert_eq!(outcomes, [(0, true), (1, true), (2, false)]);
    }

    #[test]
    fn network_namespaces_of_one_kernel_are_not_joined_by_shared_memory() {
        // The second PE is in the same place as the first, in another namespace, or on another kernel too.
        let has_shared_memory = |bootstrap: &Threads, changed: &[usize]| {
            let loopback = Interface::choose(bootstrap, &Hosts::from_labels([0, 0]), &[]).unwrap();
            let mut mine = whereabouts();
            changed.iter().for_each(|&at| mine[at] ^= bootstrap.rank() as u8);
            let is_apart = is_walled_off(bootstrap, &mine).unwrap();
            open_context(&mut Options::default().defaults(&loopback, None, is_apart), &[], 2).unwrap().has_shared_memory
        };
        let (sender, receiver) = std::sync::mpsc::channel();
        for (bootstrap, sender) in Threads::group(2).into_iter().zip(std::iter::repeat(sender)) {
            let cases = [&[][..], &[0], &[0, 8]];
            std::thread::spawn(move || sender.send(cases.map(|changed| has_shared_memory(&bootstrap, changed))));
        }
        assert_eq!([(); 2].map(|()| receiver.recv_timeout(Duration::from_secs(60)).unwrap()), [[true, false, true]; 2]);
    }

    #[test]
    fn the_first_pe_without_rdma_warns_if_any_host_has_it() {
        let infos = |flush_words: [usize; 3]| {
            flush_words.map(|len| PeerInfo { nonce: 0, address: vec![1], flush_word: vec![1; len] })
        };
        let ports = [rdma::Port::new("a:1", 1, "")];
        assert!(fallback_warning(&infos([0, 0, 0]), 0, &ports).unwrap().contains("(a:1): UCX has no transport"));
        assert!(fallback_warning(&infos([1, 0, 0]), 1, &[]).unwrap().contains("to PE 1, whose host has no RDMA"));
        assert_eq!(fallback_warning(&infos([1, 0, 0]), 2, &[]), None);
        assert_eq!(fallback_warning(&infos([1, 1, 1]), 0, &ports), None);
        assert_eq!(fallback_warning(&infos([0, 0, 0]), 0, &[]), None);
    }
}
