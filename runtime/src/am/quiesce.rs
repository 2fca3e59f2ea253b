//! Detecting that no message, handler or task is left anywhere.

use std::sync::atomic::Ordering::SeqCst;

use crate::base::{Progress, TaskKind, Wakeup};
use crate::memory::RESERVE;
use crate::team::{Call, CollectiveOp};
use crate::{Result, Sum};

impl CollectiveOp<'_> {
    pub(crate) async fn quiesce(&mut self) -> Result<()> {
        self.come_to_rest(Call::new("quiesce"), RESERVE, || ()).await
    }

    /// The last quiesce. Once every PE has begun it, threads that the program left behind can start nothing new.
    pub(crate) async fn end_job(&mut self) -> Result<()> {
        let rt = self.rt;
        self.come_to_rest(Call::new("the end of the program"), usize::MAX, || rt.messaging.close()).await
    }

    /// Each heap keeps `reserve` bytes of idle pools.
    async fn come_to_rest(&mut self, call: Call, reserve: usize, all_have_come: impl FnOnce()) -> Result<()> {
        let _prompt = self.rt.lifetimes.prompt();
        self.rt.messaging.quiescing.store(true, SeqCst);
        let still = self.count_until_still(call, reserve, all_have_come).await;
        // From here on, a message can only come from a PE that has finished this call.
        self.rt.messaging.quiescing.store(false, SeqCst);
        still?;
        // Handlers may have left puts in flight.
        self.rt.quiet_all_async().await?;
        self.agree(call).await
    }

    /// Sums the PEs' counts of work created and finished until two rounds in a row find the same number four times.
    /// The counts only grow, so there was a moment between those rounds at which nothing was under way.
    async fn count_until_still(&mut self, call: Call, reserve: usize, all_have_come: impl FnOnce()) -> Result<()> {
        let (rt, mut last) = (self.rt, None);
        // A PE that is in another collective should hear of the mismatch without waiting for this one's tasks.
        rt.messaging.flush_all()?;
        self.agree(call).await?;
        all_have_come();
        let began = rt.transport.now();
        loop {
            rt.messaging.flush_all()?;
            let busy =
                || format!("in `{}` for {} of its own handlers and tasks", call.name, rt.tasks.live(TaskKind::Work));
            rt.until(Wakeup::By(&rt.tasks.all_done), busy, || Ok((rt.tasks.live(TaskKind::Work) == 0).then_some(())))
                .await?;
            rt.memory.trim(reserve)?;
            let mut counts = [rt.engine.finished.load(SeqCst), rt.engine.created.load(SeqCst)];
            self.all_reduce_slice(call, None, &mut counts, &Sum).await?;
            if counts[0] != counts[1] {
                rt.back_off(began, || format!("in `{}` for handlers on other PEs", call.name)).await?;
            } else if last.replace(counts) == Some(counts) {
                let (pe, nanos) = (rt.me, (rt.transport.now() - began).as_nanos() as u64);
                tracing::debug!(target: "lamellae::quiesce", pe, call = call.name, nanos, "no work is left");
                return Ok(());
            }
        }
    }
}
