//! All-gathers over a binary tree of sockets between the PEs, which spare the launcher all but a few requests.
//!
//! Each subtree holds consecutive ranks, with its root first. So most links stay within a host, and the blocks that go up
//! the tree are in rank order as they are.

mod connect;
mod link;

use std::ops::Range;
use std::time::Duration;

use link::Link;
use parking_lot::Mutex;

use super::Launcher;
use crate::{Bootstrap, Error, Pe, Result};

/// A launcher's job, with all-gathers that do not go through the launcher. Dropping it fails the other PEs' exchanges.
pub struct Tree<'l> {
    launcher: &'l dyn Launcher,
    /// The links, or what broke them.
    links: Mutex<Result<Links>>,
}

struct Links {
    parent: Option<Link>,
    children: Vec<Link>,
}

/// The ranks of the one or two subtrees below the first of `ranks`.
fn subtrees(ranks: &Range<Pe>) -> impl Iterator<Item = Range<Pe>> + use<> {
    let middle = ranks.start + 1 + ranks.len() / 2;
    [ranks.start + 1..middle, middle..ranks.end].into_iter().filter(|subtree| !subtree.is_empty())
}

/// The parent and the children of `me`.
fn relatives(me: Pe, pes: usize) -> (Option<Pe>, Vec<Pe>) {
    let (mut parent, mut ranks) = (None, 0..pes);
    while let Some(subtree) = subtrees(&ranks).find(|subtree| subtree.contains(&me)) {
        (parent, ranks) = (Some(ranks.start), subtree);
    }
    (parent, subtrees(&ranks).map(|subtree| subtree.start).collect())
}

impl<'l> Tree<'l> {
    /// Connects this PE to its parent and children. Collective, and possible once in a job. The number of requests to
    /// the launcher does not depend on the size of the job.
    ///
    /// Links within a host are Unix sockets. The others are TCP, on the `named` interfaces if this host has any of
    /// them, and fail when a host has not answered for `timeout`.
    ///
    /// After an error the caller must [abort](Bootstrap::abort), because other PEs may be in the launcher's barrier.
    pub fn open(launcher: &'l dyn Launcher, named: &[&str], timeout: Duration) -> Result<Self> {
        let links = connect::connect(launcher, crate::hosts::identity(), named, timeout)?;
        Ok(Self { launcher, links: Mutex::new(Ok(links)) })
    }
}

impl Links {
    /// Passes this subtree's blocks up, and the whole job's down. Each block has its length in front.
    fn exchange(&self, mine: &[u8], idle: &mut dyn FnMut()) -> Result<Vec<u8>> {
        let mut blocks = [&mine.len().to_le_bytes(), mine].concat();
        for child in &self.children {
            blocks.extend(child.receive(idle)?);
        }
        if let Some(parent) = &self.parent {
            parent.send(&blocks, idle)?;
            blocks = parent.receive(idle)?;
        }
        self.children.iter().try_for_each(|child| child.send(&blocks, idle))?;
        Ok(blocks)
    }
}

fn split(mut blocks: &[u8], pes: usize) -> Result<Vec<Vec<u8>>> {
    let next = |_| {
        let (len, rest) = blocks.split_first_chunk()?;
        let block;
        (block, blocks) = rest.split_at_checked(usize::from_le_bytes(*len))?;
        Some(block.to_vec())
    };
    let all = (0..pes).map(next).collect::<Option<_>>();
    all.filter(|_| blocks.is_empty()).ok_or_else(|| Error::Corrupt("an exchange was damaged at start-up".into()))
}

impl Bootstrap for Tree<'_> {
    fn rank(&self) -> Pe {
        self.launcher.rank()
    }

    fn size(&self) -> usize {
        self.launcher.size()
    }

    fn all_gather(&self, mine: &[u8], idle: &mut dyn FnMut()) -> Result<Vec<Vec<u8>>> {
        let mut state = self.links.lock();
        let links = state.as_ref().map_err(Error::clone)?;
        let blocks = links.exchange(mine, idle);
        if let Err(error) = &blocks {
            links.parent.iter().chain(&links.children).for_each(|link| link.pass_on(error));
            *state = Err(error.clone());
        }
        split(&blocks?, self.size())
    }

    fn abort(&self, status: u8, message: &str) {
        self.launcher.abort(status, message);
    }

    fn job_name(&self) -> Option<&str> {
        self.launcher.job_name()
    }

    fn finalize(&self) -> Result<()> {
        self.launcher.finalize()
    }
}

impl std::fmt::Debug for Tree<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tree").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
