//! A barrier for any transport, built on its messages.

use parking_lot::Mutex;

use crate::{Error, Lane, Result, Transport, wait_until};

/// Implements [`CommProgress::barrier`](crate::CommProgress::barrier) by dissemination over [`Lane::Barrier`].
#[derive(Debug, Default)]
pub struct MessageBarrier {
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// That of the number of barriers so far. No PE is more than one ahead of another.
    parity: u8,
    /// For each parity and round, the signal that has arrived and is not yet used: whether its sender is shutting down. Only
    /// one PE sends a given round's.
    arrived: [[Option<bool>; 32]; 2],
}

impl MessageBarrier {
    /// Waits until every PE of `transport` has called this.
    pub fn wait(&self, transport: &dyn Transport) -> Result<()> {
        self.meet(transport, false)
    }

    /// The barrier of a [`shutdown`](crate::CommShutdown::shutdown). If it meets another PE's [`wait`](Self::wait), the
    /// transport fails on all.
    pub fn wait_to_close(&self, transport: &dyn Transport) -> Result<()> {
        self.meet(transport, true)
    }

    fn meet(&self, transport: &dyn Transport, is_closing: bool) -> Result<()> {
        let (me, pes) = (transport.my_pe(), transport.num_pes());
        let context = transport.open_context()?;
        let State { parity, arrived } = &mut *self.state.lock();
        *parity ^= 1;
        for round in 0..pes.next_power_of_two().trailing_zeros() as usize {
            let (signal, mut sent) = ([*parity, round as u8, is_closing.into()], false);
            let is_other_closing = wait_until(transport, &[Lane::Barrier], || {
                sent = sent || context.try_send((me + (1 << round)) % pes, Lane::Barrier, &[&signal])?;
                let mut note = |_, signal: &[u8]| {
                    if let &[parity @ 0..2, round @ 0..32, is_closing] = signal {
                        arrived[usize::from(parity)][usize::from(round)] = Some(is_closing != 0);
                    }
                };
                while context.try_receive(Lane::Barrier, &mut note)? {}
                Ok(arrived[usize::from(*parity)][round].take_if(|_| sent))
            })?;
            if is_other_closing != is_closing {
                transport.force_shutdown();
                let other = (me + pes - (1 << round)) % pes;
                let (closing, waiting) = if is_closing { (me, other) } else { (other, me) };
                let message = format!("PE {closing} called `shutdown` where PE {waiting} called `barrier`");
                return Err(Error::Backend { backend: transport.name(), message });
            }
        }
        Ok(())
    }
}
