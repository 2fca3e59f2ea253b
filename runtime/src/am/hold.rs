//! Holding calls back while their replies would have nowhere to go.
//!
//! A reply is never refused, and one frame can hold thousands of calls. So once a PE's unsent and unread messages pass half
//! of the backlog limit, further calls wait in a line and start one by one as there is room. Peers always go on reading, so
//! the line moves.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

use crate::Result;
use crate::progress::Cue;
use crate::runtime::Runtime;
use crate::staging::Account;

/// Only the first in the line looks for room, so a long line costs a pass nothing.
#[derive(Default)]
pub(super) struct Line(Mutex<State>);

#[derive(Default)]
struct State {
    /// How many have left.
    gone: usize,
    waiting: VecDeque<Waker>,
}

impl Line {
    /// Drops the calls that wait, when the job is over.
    pub(super) fn abandon(&self) {
        let waiting = std::mem::take(&mut self.0.lock().waiting);
        drop(waiting);
    }
}

impl Runtime {
    #[inline]
    pub(super) fn has_room_for_replies(&self) -> bool {
        self.post.backlog() + self.staging.unread(Account::Unwaited) <= self.settings.backlog_limit / 2
    }

    /// For a task, whose waker never changes.
    pub(super) async fn room_for_a_reply(&self) -> Result<()> {
        let (line, mut place) = (&self.ams.line.0, None);
        let is_first = poll_fn(|cx| -> Poll<Result<()>> {
            let State { gone, waiting } = &mut *line.lock();
            self.engine.check()?;
            let place = *place.get_or_insert_with(|| {
                waiting.push_back(cx.waker().clone());
                *gone + waiting.len() - 1
            });
            if place == *gone { Poll::Ready(Ok(())) } else { Poll::Pending }
        });
        is_first.await?;
        self.until(Cue::Look, String::new, || Ok(self.has_room_for_replies().then_some(()))).await?;
        let State { gone, waiting } = &mut *line.lock();
        *gone += waiting.pop_front().iter().len();
        waiting.front().inspect(|next| next.wake_by_ref());
        Ok(())
    }
}
