//! One PE's links: which of them a message joins, and when its bundle leaves.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lamellae_core::{Lane, Pe};

use super::credit::{Credits, STANDSTILL};
use super::link::{Link, Way};
use super::wire::{Cargo, Envelope, Hop, Kind, Message};
use crate::base::{Base, CONTROL_HEADER, Channel, Routes, TICK, list_pes};
use crate::codec::take;
use crate::{Error, Result};

/// About how many bytes the open bundles of one hop within a host may hold, and the windows of one hop's senders.
const OPEN_BYTES: usize = 512 << 10;
const WINDOW_BYTES: usize = 2 << 20;

/// How long an idle gateway keeps a bundle from the network, if the last had several messages. One message at a time, as
/// in a ping-pong, never waits.
const LINGER: Duration = Duration::from_micros(100);

/// The credit of a link that needs none.
const UNLIMITED: isize = isize::MAX;

pub(super) struct Relay {
    channel: Channel,
    /// The hop that this PE's own messages start with.
    first: Hop,
    links: Vec<Link>,
    places: foldhash::HashMap<Way, usize>,
    /// The longest bundle of each hop, unless it is one message.
    sizes: [usize; 3],
    /// The bytes of frames in full bundles, by hop.
    waiting: [usize; 3],
    /// For the senders of the first two hops.
    credits: [Credits; 2],
    /// Every link whose open bundle is not due yet, and perhaps others; and when one of those may be due.
    listed: Vec<usize>,
    deadline: Duration,
    /// The last bundle of frames from the network was full, so more are on their way.
    is_flooded: bool,
    /// The links that the transport had no room for.
    refused: Vec<usize>,
    /// A bundle of the control messages that have come for this PE's services.
    pub(super) arrived: Vec<u8>,
    /// The messages and bundles that have crossed the network from here.
    pub(super) carried: [u64; 2],
}

fn misrouted(origin: Pe, target: Pe) -> Error {
    Error::Decode(format!("a message from PE {origin} for PE {target} has left its route"))
}

impl Relay {
    pub(super) fn new(base: &Base, routes: &Routes, channel: Channel) -> Self {
        let (longest, hosts) = (base.max_message - CONTROL_HEADER, base.transport.hosts().num_hosts());
        let near = (OPEN_BYTES / routes.neighbours).clamp(2 << 10, 32 << 10).min(longest);
        // Both ends of a link must find the same window, so that of the network is for the average number of peers.
        let (first, peers) = if routes.has_two_hops {
            (Hop::Cross, hosts - 1)
        } else {
            (Hop::Gather, (hosts * hosts).div_ceil(base.pes))
        };
        let windows = [(routes.neighbours, near), (peers, longest)]
            .map(|(senders, size)| (WINDOW_BYTES / senders).clamp(4 * size, 32 * size));
        let (links, places, waiting, listed, refused, arrived, carried) = Default::default();
        Self {
            credits: windows.map(|window| Credits::new(window, base.settings.backlog_limit / 4)),
            sizes: [near, longest, near],
            deadline: Duration::MAX,
            is_flooded: false,
            channel,
            first,
            links,
            places,
            waiting,
            listed,
            refused,
            arrived,
            carried,
        }
    }

    /// Whether it has nothing to do until a message comes.
    pub(super) fn is_idle(&self) -> bool {
        self.listed.is_empty() && self.refused.is_empty() && self.arrived.is_empty() && !self.is_withholding()
    }

    fn is_withholding(&self) -> bool {
        self.credits.iter().any(Credits::is_withholding)
    }

    pub(super) fn backlog(&self) -> usize {
        self.waiting[self.first as usize]
    }

    /// For a report: whom this PE's own frames that have no room are for.
    pub(super) fn describe_backlog(&self, base: &Base) -> Option<String> {
        self.describe_waiting(base, self.first)
    }

    fn describe_waiting(&self, base: &Base, hop: Hop) -> Option<String> {
        let is_stuck = |link: &&Link| link.way.hop == hop && link.way.cargo == Cargo::Frames && link.waiting > 0;
        let stuck = || self.links.iter().filter(is_stuck);
        let targets = BTreeSet::from_iter(stuck().flat_map(|link| link.targets(base.pes)));
        let gateways =
            Vec::from_iter(stuck().map(|link| link.way.to).filter(|to| *to != base.me && !targets.contains(to)));
        let way = if gateways.is_empty() { String::new() } else { format!(", by way of {}", list_pes(&gateways)) };
        (!targets.is_empty()).then(|| list_pes(&Vec::from_iter(targets)) + &way)
    }

    pub(super) fn longest_sleep(&self, base: &Base) -> Duration {
        let times = [
            (!self.arrived.is_empty(), Duration::ZERO),
            (!self.refused.is_empty(), TICK),
            (self.is_withholding(), STANDSTILL),
            (!self.listed.is_empty(), self.deadline.saturating_sub(base.transport.now())),
        ];
        times.into_iter().filter_map(|(applies, time)| applies.then_some(time)).min().unwrap_or(Duration::MAX)
    }

    /// Takes a message of this PE's own, for one on another host.
    pub(super) fn start(&mut self, base: &Base, cargo: Cargo, envelope: Envelope, parts: [&[u8]; 2]) -> Result<()> {
        let target = envelope[1] as Pe;
        let way = next_hop(base, self.first, cargo, target).ok_or_else(|| misrouted(base.me, target))?;
        self.add(base, way, [bytemuck::bytes_of(&envelope), parts[0], parts[1]])
    }

    pub(super) fn receive(&mut self, base: &Base, from: Pe, kind: Kind, mut body: &[u8]) -> Result<()> {
        let (hop, cargo, next) = match kind {
            Kind::Bundle(Hop::Gather, cargo) => (Hop::Gather, cargo, Hop::Cross),
            Kind::Bundle(Hop::Cross, cargo) => (Hop::Cross, cargo, Hop::Scatter),
            Kind::Bundle(Hop::Scatter, _) => {
                self.arrived.extend_from_slice(body);
                return Ok(());
            }
            Kind::Credit(hop) => {
                let place = self.place(Way { to: from, hop, cargo: Cargo::Frames });
                self.links[place].credit = self.links[place].credit.saturating_add(take::<u32>(&mut body)? as isize);
                return self.send(base, place).and_then(|_| self.grant(base)).map(drop);
            }
        };
        if cargo == Cargo::Frames {
            self.credits[hop as usize].owe(from, body.len());
            if hop == Hop::Cross {
                self.is_flooded = body.len() > self.sizes[hop as usize] / 4 * 3;
            }
        }
        while !body.is_empty() {
            let Message { origin, target, whole, .. } = Message::take(&mut body, base.pes)?;
            let way = next_hop(base, next, cargo, target).ok_or_else(|| misrouted(origin, target))?;
            self.add(base, way, [whole, &[], &[]])?;
        }
        self.grant(base).map(drop)
    }

    #[inline]
    fn place(&mut self, way: Way) -> usize {
        *self.places.entry(way).or_insert_with(|| {
            let credits = self.credits.get(way.hop as usize).filter(|_| way.cargo == Cargo::Frames);
            self.links.push(Link::new(way, credits.map_or(UNLIMITED, |credits| credits.window as isize)));
            self.links.len() - 1
        })
    }

    #[inline]
    fn add(&mut self, base: &Base, way: Way, parts: [&[u8]; 3]) -> Result<()> {
        let (place, size) = (self.place(way), self.sizes[way.hop as usize]);
        let link = &mut self.links[place];
        let before = link.waiting;
        self.carried[0] += u64::from(way.hop == Hop::Cross);
        if link.add(parts, size) {
            link.opened = base.transport.now();
            self.deadline = self.deadline.min(link.opened + TICK);
            self.listed.extend((!std::mem::replace(&mut link.is_listed, true)).then_some(place));
        }
        if link.waiting == before {
            return Ok(());
        }
        if way.cargo == Cargo::Frames {
            self.waiting[way.hop as usize] += link.waiting - before;
        }
        self.send(base, place).map(drop)
    }

    /// Sends what a link can, and returns whether that was anything.
    fn send(&mut self, base: &Base, place: usize) -> Result<bool> {
        let (link, mut sent) = (&mut self.links[place], 0);
        let (Way { to, hop, cargo }, before) = (link.way, link.waiting);
        let header = Kind::Bundle(hop, cargo).number().map(|kind| self.channel.header(kind));
        let has_room = link.send(|bundle| {
            let is_sent = match &header {
                Some(header) => base.sends.context.try_send(to, Lane::Control, &[header, bundle]),
                None => base.sends.context.try_send(to, Lane::Bulk, &[bundle]),
            }?;
            sent += u64::from(is_sent);
            Ok(is_sent)
        })?;
        self.refused.extend((!has_room && !std::mem::replace(&mut link.is_refused, true)).then_some(place));
        if cargo == Cargo::Frames {
            self.waiting[hop as usize] -= before - link.waiting;
        }
        if hop == self.first && sent > 0 {
            base.sends.drained.fetch_add(sent, Relaxed);
        }
        self.carried[1] += if hop == Hop::Cross { sent } else { 0 };
        Ok(sent > 0)
    }

    /// Sends the credit that there is room for, and returns whether there was any.
    fn grant(&mut self, base: &Base) -> Result<bool> {
        let mut worked = false;
        for (hop, next) in [(Hop::Gather, Hop::Cross), (Hop::Cross, Hop::Scatter)] {
            let credits = &mut self.credits[hop as usize];
            if !credits.is_withholding() {
                continue;
            }
            let kind = Kind::Credit(hop).number().expect("both hops have credit");
            for (pe, bytes) in credits.grant(self.waiting[next as usize], || base.transport.now()) {
                worked = self.channel.send(base, pe, kind, &(bytes as u32).to_le_bytes()).map(|()| true)?;
            }
            if let Some(standstill) = base.settings.stall.and_then(|stall| credits.overdue(base.transport.now(), stall))
                && let Some(targets) = self.describe_waiting(base, next)
            {
                let what = format!("for room to forward messages to {targets}");
                base.report_stall(&format!("has waited {:.1} s ", standstill.as_secs_f64()), what);
            }
        }
        Ok(worked)
    }

    /// Makes each open bundle due that has waited as long as `patience` says of its link.
    fn send_older(&mut self, base: &Base, now: Duration, patience: impl Fn(&Link) -> Duration) -> Result<bool> {
        let (mut worked, mut at) = (false, 0);
        self.deadline = Duration::MAX;
        while let Some(&place) = self.listed.get(at) {
            let link = &mut self.links[place];
            let deadline = link.opened + patience(link);
            if link.is_open() && now < deadline {
                (self.deadline, at) = (self.deadline.min(deadline), at + 1);
                continue;
            }
            (link.is_due, link.is_listed) = (link.is_open(), false);
            self.listed.swap_remove(at);
            worked |= self.send(base, place)?;
        }
        Ok(worked)
    }

    pub(super) fn flush(&mut self, base: &Base) -> Result<()> {
        let (first, is_flooded) = (self.first, self.is_flooded);
        let patience = |link: &Link| match link.way {
            Way { hop, .. } if hop == first => Duration::ZERO,
            Way { hop: Hop::Cross, .. } if link.is_dense => LINGER,
            // Each bundle may wake its target.
            Way { hop: Hop::Scatter, cargo: Cargo::Frames, .. } if is_flooded => TICK,
            _ => Duration::ZERO,
        };
        self.send_older(base, base.transport.now(), patience).map(drop)
    }

    /// Does what time or the transport now allows, and returns whether that was anything.
    pub(super) fn advance(&mut self, base: &Base) -> Result<bool> {
        let (now, mut worked) = (base.transport.now(), false);
        for place in std::mem::take(&mut self.refused) {
            self.links[place].is_refused = false;
            worked |= self.send(base, place)?;
        }
        if now >= self.deadline {
            let is_gateway = self.first == Hop::Gather;
            let patience = |link: &Link| if is_gateway && link.way.hop == Hop::Cross { LINGER } else { TICK };
            worked |= self.send_older(base, now, patience)?;
        }
        Ok(self.grant(base)? || worked)
    }
}

/// The link on which a message for `target` takes `hop` from this PE, if it can.
#[inline]
fn next_hop(base: &Base, hop: Hop, cargo: Cargo, target: Pe) -> Option<Way> {
    let to = match (hop, base.routes.as_ref()?.gateways(target)) {
        (Hop::Gather, Some([here, _])) => here,
        (Hop::Cross, Some([_, there])) => there,
        (Hop::Scatter, None) => target,
        _ => return None,
    };
    Some(Way { to, hop, cargo })
}
