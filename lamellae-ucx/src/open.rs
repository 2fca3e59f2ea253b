//! Start-up.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use lamellae_core::bootstrap::all_gather_outcome;
use lamellae_core::mail::wire;
use lamellae_core::{
    Atomic, AtomicOp, AtomicType, Bootstrap, Caps, CommInfo, Error, Hosts, Interface, Lifeline, MessageBarrier, Result,
    random_u64,
};

use crate::engine::Engine;
use crate::home::Home;
use crate::segments::Segments;
use crate::shared::Shared;
use crate::sides::Recipe;
use crate::worker::{self, Worker};
use crate::{Options, Ucx, atomics};

impl Ucx {
    /// Joins the job. Collective: if it fails on one PE it fails on all, where the others get [`Error::PeerFailed`] with
    /// the cause. Each PE connects to itself and to the next, which checks that UCX has a way there. It connects to
    /// another on first use, or when it attaches a segment that it may be able to map.
    pub fn open(bootstrap: &dyn Bootstrap, options: &Options) -> Result<Self> {
        let (me, pes, hosts) = (bootstrap.rank(), bootstrap.size(), Hosts::discover(bootstrap)?);
        let devices = options.given("NET_DEVICES").unwrap_or_default();
        let interface = Interface::choose(bootstrap, &hosts, &devices.split(',').collect::<Vec<_>>())?;
        let lifeline = Lifeline::open(bootstrap, &hosts, interface.address, options.link_timeout())?;

        let (defaults, settings) = (options.defaults(&hosts, &interface), options.settings.clone());
        let context = worker::Context::open(&defaults, &settings, pes);
        let worker = context.and_then(|context| Worker::open(context, pes));
        let card = worker.clone().and_then(|worker| Ok([wire::pack(&[random_u64()?]), worker.address()?].concat()));
        let (mut cards, worker) = (all_gather_outcome(bootstrap, card, &mut || ())?, worker?);
        let short = || Error::Corrupt("a PE's worker address was cut short at start-up".into());
        let ([key], _) = wire::unpack(&cards[0]).filter(|_| cards.iter().all(|it| it.len() > 8)).ok_or_else(short)?;
        worker.events.borrow_mut().job_key = key;

        let addresses: Arc<[_]> = cards.iter_mut().map(|card| card.split_off(8)).collect();
        let must_zero = options.given("ALLOC_PRIO").is_some();
        let segments = Segments::new(worker.context.clone(), me, hosts.neighbours(me).count() > 1, must_zero);
        let home = Home { engine: Engine::new(worker, me, addresses.clone()), segments, lifeline, leaving: false };
        let recipe = Recipe { defaults, settings, me, addresses };
        let (caps, barrier) = (Caps::new(wire::MAX_MESSAGE), MessageBarrier::default());
        let ucx = Shared::new(home, recipe).map(|shared| Self { shared: Arc::new(shared), me, hosts, caps, barrier });
        let probed = ucx.as_ref().map_err(Clone::clone).and_then(|ucx| {
            ucx.shared.home.lock().engine.peers.endpoint((me + 1) % pes)?;
            let has_rdma = ucx.shared.home.lock().engine.has_rdma;
            Ok([atomics::probe(ucx)?, vec![has_rdma.into()]].concat())
        });
        let (flags, mut ucx) = (all_gather_outcome(bootstrap, probed, &mut || ())?, ucx?);
        for (index, (ty, op)) in Atomic::kinds().enumerate() {
            if flags.iter().all(|flags| flags.get(index) == Some(&1)) {
                ucx.caps.allow_atomic(ty, op);
            }
        }
        let can_swap = [AtomicType::U32, AtomicType::U64].iter().all(|&ty| ucx.atomic_op_avail(ty, AtomicOp::Store));
        ucx.caps.software_rma = flags.iter().all(|flags| flags.last() == Some(&0));
        ucx.shared.home.lock().engine.swaps_words = can_swap && ucx.caps.software_rma;
        ucx.shared.bytes_moved.store(0, Relaxed);
        Ok(ucx)
    }
}
