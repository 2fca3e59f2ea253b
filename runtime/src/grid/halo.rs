//! Filling ghost cells from the PEs that own them.
//!
//! Each PE puts all that a neighbour needs into that one's inbox, with one signal. Whoever sends to a PE also receives from
//! it, so none gets more than one update ahead of a neighbour, and two inboxes in turn are enough.

use std::collections::BTreeMap;
use std::ops::Range;

use ndarray::ArrayD;
use parking_lot::Mutex;

use super::Grid;
use super::layout::{Axis, Geometry, volume};
use super::strided::Loops;
use crate::rma::Eager;
use crate::{Element, Error, Max, Result, SharedRegion, Signal, Team};

/// What one PE gets from another in each update.
struct Transfer {
    pe: usize,
    /// Where it goes among the receiver's signals, and in its inbox.
    signal: usize,
    start: usize,
    /// How many cells it has, and their boxes.
    len: usize,
    faces: Vec<Face>,
}

/// A box of cells that is copied between this PE's padded block and a transfer, where it lies in C order.
struct Face {
    in_block: usize,
    in_transfer: usize,
    loops: Loops,
}

/// The strides of a box of `shape` in C order.
fn strides(shape: &[usize]) -> Vec<isize> {
    (1..=shape.len()).map(|next| shape[next..].iter().product::<usize>() as isize).collect()
}

impl Transfer {
    /// One that fills `patches` of a block of the shape `padded`, or that `is_sent` from them.
    fn new(
        pe: usize,
        [signal, start]: [usize; 2],
        patches: Vec<Vec<Range<usize>>>,
        padded: &[usize],
        is_sent: bool,
    ) -> Self {
        let (mut len, outer) = (0, strides(padded));
        let faces = Vec::from_iter(patches.iter().map(|patch| {
            assert!(patch.len() == padded.len() && patch.iter().zip(padded).all(|(range, &len)| range.end <= len));
            let shape = Vec::from_iter(patch.iter().map(ExactSizeIterator::len));
            let (to, from) = if is_sent { (&strides(&shape), &outer) } else { (&outer, &strides(&shape)) };
            let in_block = patch.iter().zip(&outer).map(|(range, &stride)| range.start * stride as usize).sum();
            len += volume(patch);
            Face { in_block, in_transfer: len - volume(patch), loops: Loops::new(&shape, to, from) }
        }));
        Self { pe, signal, start, len, faces }
    }
}

pub(super) struct Exchange<T> {
    /// The shape of this PE's padded block.
    padded: Vec<usize>,
    sends: Vec<Transfer>,
    receives: Vec<Transfer>,
    /// Each has a half for even updates and one for odd ones.
    inboxes: SharedRegion<T>,
    signals: SharedRegion<u64>,
    state: Mutex<State<T>>,
}

struct State<T> {
    /// How many updates have started, whether the last has yet to finish, and whether its [`Halo`] is alive.
    started: u64,
    is_open: bool,
    is_held: bool,
    buffer: Vec<T>,
}

/// A run of a padded block along one axis: where it is there and in the padded block of its owner, and whether it is ghosts.
type Run = (Range<usize>, Range<usize>, bool);

/// The runs of the padded block `own`, each with the number of the block that has its cells.
fn runs(axis: Axis, own: &Range<usize>, ghosts: usize) -> Vec<(usize, Run)> {
    let (mut runs, mut at, end) = (Vec::new(), 0, own.len() + 2 * ghosts);
    while at < end && !own.is_empty() {
        let index = (own.start + at) as i128 - ghosts as i128;
        if !axis.is_periodic && !(0..axis.len as i128).contains(&index) {
            at = if index < 0 { at + index.unsigned_abs() as usize } else { end };
            continue;
        }
        let index = index.rem_euclid(axis.len as i128) as usize;
        let (owner, block) = (axis.owner(index), axis.block(axis.owner(index)));
        let (len, there) = ((block.end - index).min(end - at), ghosts + index - block.start);
        runs.push((owner, (at..at + len, there..there + len, at != ghosts)));
        at += len;
    }
    runs
}

impl<T: Element> Exchange<T> {
    #[track_caller]
    pub(super) fn new(team: &Team, geometry: &Geometry) -> Result<Self> {
        let padded = geometry.padded(team.my_pe());
        let (sends, receives) = route(team, geometry, &padded)?;
        let [cells, signals] =
            team.all_reduce([receives.iter().map(|transfer| transfer.len).sum(), receives.len()], Max)?;
        let state = Mutex::new(State { started: 0, is_open: false, is_held: false, buffer: Vec::new() });
        Ok(Self {
            padded,
            sends,
            receives,
            inboxes: team.region(2 * cells)?,
            signals: team.region(2 * signals)?,
            state,
        })
    }

    /// Where the signal and the cells of `transfer` go in an update.
    fn place(&self, transfer: &Transfer, update: u64) -> [usize; 2] {
        let half = update as usize % 2;
        [half * self.signals.len() / 2 + transfer.signal, half * self.inboxes.len() / 2 + transfer.start]
    }

    /// A program can swap the blocks of two grids through their guards.
    fn check(&self, padded: &ArrayD<T>) -> Result<()> {
        if padded.shape() == self.padded {
            return Ok(());
        }
        Err(Error::InvalidArgument("the grid has the block of one with another shape; swap the grids instead".into()))
    }

    /// Starts an update.
    fn send(
        &self,
        eager: Eager,
        padded: &ArrayD<T>,
        State { started, is_open, buffer, .. }: &mut State<T>,
    ) -> Result<()> {
        self.check(padded)?;
        (*started, *is_open) = (*started + 1, true);
        for transfer in &self.sends {
            let cells = room(buffer, transfer.len);
            for Face { in_block, in_transfer, loops } in &transfer.faces {
                // SAFETY: the face lies inside both, since a block is in C order and this has the shape that it was made for.
                unsafe { loops.copy(cells.as_mut_ptr().add(*in_transfer), padded.as_ptr().add(*in_block)) };
            }
            let ([signal, start], pe) = (self.place(transfer, *started), transfer.pe);
            self.inboxes.at(pe).put_signal_as(
                eager,
                (start, cells),
                (self.signals.at(pe), signal),
                Signal::Store(*started),
            )?;
        }
        Ok(())
    }

    fn unpack(&self, padded: &mut ArrayD<T>, State { started, buffer, .. }: &mut State<T>) -> Result<()> {
        self.check(padded)?;
        for transfer in &self.receives {
            let cells = room(buffer, transfer.len);
            self.inboxes.local().get(self.place(transfer, *started)[1], cells)?;
            for Face { in_block, in_transfer, loops } in &transfer.faces {
                // SAFETY: as in `send`.
                unsafe { loops.copy(padded.as_mut_ptr().add(*in_block), cells.as_ptr().add(*in_transfer)) };
            }
        }
        Ok(())
    }
}

fn room<T: Element>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    buffer.resize(len.max(buffer.len()), T::zeroed());
    &mut buffer[..len]
}

/// Works out what this PE receives, and tells the senders. Returns what it sends, and what it receives.
#[track_caller]
fn route(team: &Team, geometry: &Geometry, padded: &[usize]) -> Result<(Vec<Transfer>, Vec<Transfer>)> {
    let (own, mut by_owner) = (geometry.block(team.my_pe()), BTreeMap::<usize, Vec<Vec<Run>>>::new());
    for (pe, runs) in geometry.combine(|number, axis| runs(axis, &own[number], geometry.ghosts)) {
        let outside = runs.iter().filter(|run| run.2).count();
        if outside == 1 || outside > 1 && geometry.has_corners {
            by_owner.entry(pe).or_default().push(runs);
        }
    }
    let (mut receives, mut requests, mut start) = (Vec::new(), vec![Vec::new(); team.num_pes()], 0);
    for (signal, (pe, boxes)) in by_owner.into_iter().enumerate() {
        requests[pe].push([signal, start]);
        requests[pe].extend(boxes.iter().flatten().map(|(_, there, _)| [there.start, there.end]));
        let patches = boxes.iter().map(|runs| runs.iter().map(|run| run.0.clone()).collect()).collect();
        start += receives.push_mut(Transfer::new(pe, [signal, start], patches, padded, false)).len;
    }
    let transfer = |(pe, request): (usize, Vec<[usize; 2]>)| {
        let (&place, ranges) = request.split_first()?;
        let patches =
            ranges.chunks(own.len()).map(|patch| patch.iter().map(|&[start, end]| start..end).collect()).collect();
        Some(Transfer::new(pe, place, patches, padded, true))
    };
    Ok((team.all_to_all_varying(requests)?.into_iter().enumerate().filter_map(transfer).collect(), receives))
}

/// A halo update that is under way. See [`Grid::start_halo`]. If it is dropped, the next update finishes it first.
#[derive(Debug)]
#[must_use = "the ghosts change only in `finish`"]
pub struct Halo<'a, T, const N: usize>(&'a Grid<T, N>);

impl<T, const N: usize> Drop for Halo<'_, T, N> {
    fn drop(&mut self) {
        self.0.exchange.state.lock().is_held = false;
    }
}

impl<T: Element, const N: usize> Halo<'_, T, N> {
    /// Waits for the neighbours' cells, and puts them in the ghosts.
    #[track_caller]
    pub fn finish(self) -> Result<()> {
        self.receive()
    }

    #[track_caller]
    fn receive(&self) -> Result<()> {
        let Grid { exchange, .. } = self.0;
        let update = exchange.state.lock().started;
        drop(self.0.read_for("update_halo")?);
        for transfer in &exchange.receives {
            let (signals, signal) = (exchange.signals.local(), exchange.place(transfer, update)[0]);
            signals
                .wait_for_value("update_halo", signal, update, &|| format!("for the cells of PE {}", transfer.pe))?;
        }
        let (mut block, mut state) = (self.0.write_for("update_halo")?, exchange.state.lock());
        exchange.unpack(&mut block.padded, &mut state).map(|()| state.is_open = false)
    }
}

/// Halo updates. Every PE must make as many of them as the others, but each waits only for its neighbours. So they do not
/// order other PEs' [`put`](Self::put)s; a barrier does.
impl<T: Element, const N: usize> Grid<T, N> {
    /// Fills this PE's ghosts with the cells that they stand for.
    #[doc(alias = "exchange")]
    #[track_caller]
    pub fn update_halo(&self) -> Result<()> {
        self.start(Eager::Signalled)?.finish()
    }

    /// Sends this PE's cells, as they are now, to its neighbours. The program can compute while they travel, and may read
    /// and change the block meanwhile.
    #[track_caller]
    pub fn start_halo(&self) -> Result<Halo<'_, T, N>> {
        self.start(Eager::Overlapped)
    }

    #[track_caller]
    fn start(&self, eager: Eager) -> Result<Halo<'_, T, N>> {
        let state = &self.exchange.state;
        if std::mem::replace(&mut state.lock().is_held, true) {
            return Err(Error::InvalidArgument(
                "the grid's last halo update is not finished; call `finish` on it first".into(),
            ));
        }
        let (halo, was_dropped) = (Halo(self), state.lock().is_open);
        if was_dropped {
            halo.receive()?;
        }
        let (block, mut state) = (self.read_for("update_halo")?, state.lock());
        let sent = self.exchange.send(eager, &block.padded, &mut state);
        drop(state);
        sent.map(|()| halo)
    }
}
