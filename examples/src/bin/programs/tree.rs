//! Unbalanced tree search: a node has eight children or none, so a subtree's size cannot be foreseen.

use anyhow::{Result, ensure};
use lamellae::Sum;
use rayon::prelude::*;

use crate::{Stage, draw};

/// It takes about as long as a cryptographic hash would.
#[inline]
fn children(node: u64) -> impl Iterator<Item = u64> {
    let state = (0..24).fold(node, |state, _| draw(state as usize));
    (0..if state % 100_000 < 12_490 { 8 } else { 0 }).map(move |child| state.wrapping_add(child))
}

/// Visits up to `most` nodes, and returns how many.
fn visit(stack: &mut Vec<u64>, most: usize) -> usize {
    (0..most).map_while(|_| stack.pop().map(|node| stack.extend(children(node)))).count()
}

fn by_threads(mut stack: Vec<u64>) -> usize {
    visit(&mut stack, 4096)
        + stack.par_chunks(stack.len().div_ceil(2).max(1)).map(|half| by_threads(half.to_vec())).sum::<usize>()
}

/// All the roots start on PE 0.
pub(crate) fn search(stage: &Stage<'_>) -> Result<()> {
    let roots = || Vec::from_iter(stage.whole(4000usize.div_ceil(stage.scale)).map(draw));
    let expected = stage.references(|| visit(&mut roots(), usize::MAX), || by_threads(roots()), PartialEq::eq)?;
    let mut nodes = 0;
    stage.together("work_pool", || {
        stage.world.work_pool(roots(), |node, tasks| {
            nodes += 1;
            tasks.extend(children(node));
            Ok(())
        })
    })?;
    let found = stage.world.all_reduce(nodes, Sum)?;
    ensure!(expected.is_none_or(|expected| expected == found), "{found} nodes, not {expected:?}");
    Ok(())
}
