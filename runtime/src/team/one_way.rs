//! Broadcasts whose root waits for nobody, for bindings whose standard allows that.
//!
//! They skip the signature exchange, so their signatures are checked late: a receiver compares the root and length in the message
//! with its own, and the team's next exchange covers all of them. They also take no number in the addresses of messages, so that
//! members meet in that exchange even if they have not made equally many.

use std::sync::atomic::Ordering::Relaxed;

use super::blocks::Tree;
use super::broadcast::Buffer;
use super::{Call, CollectiveOp};
use crate::base::foreign_call;
use crate::collectives::OneWay;
use crate::{Error, Result};

/// How many may follow each other, and with how many bytes. That bounds what a receiver holds for a root that is ahead.
const IN_A_ROW: usize = 64;
const BYTES_IN_A_ROW: usize = 1 << 20;

impl CollectiveOp<'_> {
    /// Broadcasts `data` one way, or returns `false` on every member if an ordinary broadcast is better or due.
    pub(super) async fn broadcast_one_way(&mut self, call: Call, root: usize, mut data: Buffer<'_>) -> Result<bool> {
        let (hierarchy, unchecked) = (self.hierarchy, &self.state.unchecked);
        let own = OneWay { name: foreign_call().unwrap_or(call.name), len: data.bytes().len(), root };
        {
            let mut calls = unchecked.calls.lock();
            let is_due = calls.len() == IN_A_ROW || calls.iter().map(|call| call.len).sum::<usize>() >= BYTES_IN_A_ROW;
            if is_due
                || size_of::<u64>() + own.len > self.longest_eager()
                || !self.exchanges_messages()
                || call.check(hierarchy.all.len()).is_err()
            {
                return Ok(false);
            }
            calls.push(own);
            (self.call, self.one_way) = (call, calls.len() as u64);
        }
        unchecked.has_any.store(true, Relaxed);
        unchecked.ever.fetch_add(1, Relaxed);
        for (group, group_root) in hierarchy.levels(root) {
            let tree = Tree::new(group, group_root);
            if let (Some(distance), Buffer::Target(data)) = (tree.parent, &mut data) {
                let parent = group.below(distance);
                let mut message = self.receive(parent).await?;
                let theirs = OneWay { root: message.read_u64()? as usize, len: message.len(), ..own };
                if theirs != own {
                    let (first, second) =
                        (format!("PE {} called {own}", self.rt.me), format!("PE {parent} called {theirs}"));
                    return Err(Error::Mismatch { first, second });
                }
                message.read_into(data)?;
            }
            for (distance, _) in tree.children().into_iter().rev() {
                self.send(group.above(distance), &[&(root as u64).to_le_bytes(), data.bytes()]).await?;
            }
        }
        Ok(true)
    }
}
