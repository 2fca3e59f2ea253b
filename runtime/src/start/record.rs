//! Opening the job's trace, and bringing what the PEs have recorded to PE 0 at the end.

use lamellae_core::backend::print_line;

use crate::memory::{Heap, PoolReport};
use crate::observe::{Recorder, Report, Share, TraceFile};
use crate::team::{Call, CollectiveOp};
use crate::{Error, LogLevel, Result, World, codec};

/// Has PE 0 create the file of `LAMELLAE_TRACE`, if that is set. If it cannot, every PE fails.
pub(super) async fn open_trace(coll: &mut CollectiveOp<'_>) -> Result<()> {
    let rt = coll.rt;
    let Some((recorder, path)) = rt.observer.recorder().zip(rt.settings.trace.as_ref()) else { return Ok(()) };
    let origin = coll.exchange(recorder.born).await?.into_iter().min().unwrap_or_default();
    let file = TraceFile::new(path, origin);
    let refusal = (rt.me == 0).then(|| file.create().err().map(|error| (path.clone(), error.to_string())));
    if let Some((value, cause)) = coll.share(Call::new("start-up"), 0, refusal).await? {
        let expected = format!("a file that PE 0 can write ({cause})");
        return Err(Error::Setting { name: "LAMELLAE_TRACE", value, expected });
    }
    recorder.file.get_or_init(|| file);
    Ok(())
}

/// Prints the statistics and writes the timeline, if the settings ask for them. Collective.
pub(super) fn publish(world: &World) -> Result<()> {
    let rt = &world.rt;
    const NAME: &str = "the report";
    let is_wanted = rt.settings.stats || rt.settings.trace.is_some();
    let Some(recorder) = rt.observer.recorder().filter(|_| is_wanted) else { return Ok(()) };
    let pools = |heap: &Heap| heap.report().pools().iter().map(PoolReport::bytes).collect();
    let heaps = [&*rt.collectives.world.heap, &rt.memory.one_sided, &rt.memory.staging].map(pools);
    let share = recorder.tally().map(|tally| Share::new(tally, &rt.traffic(), heaps));
    let (events, dropped) = recorder.take_timeline(None).unwrap_or_default();
    let mine = vec![codec::to_vec(&(share, dropped)), events.into_bytes()];
    world.run(NAME, async |coll| {
        coll.agree(Call::new(NAME)).await?;
        if rt.me == 0 {
            collect(coll, recorder, mine).await?;
        } else {
            coll.receive_blocks(0, 1).await?;
            coll.send_blocks(0, &mine).await?;
        }
        coll.agree(Call::new(NAME)).await
    })
}

/// Asks one PE at a time for its records, so that PE 0 never holds them all.
async fn collect(coll: &mut CollectiveOp<'_>, recorder: &Recorder, mut blocks: Vec<Vec<u8>>) -> Result<()> {
    let (rt, file) = (coll.rt, recorder.file.get());
    let (mut report, mut dropped, mut written) = (Report::new(rt.pes, rt.transport.name(), recorder.age()), 0, Ok(()));
    for pe in 0..rt.pes {
        if pe > 0 {
            coll.send_blocks(pe, &[b""]).await?;
            blocks = coll.receive_blocks(pe, 2).await?;
        }
        let (share, lost): (Option<Share>, u64) = codec::from_slice(&blocks[0])?;
        share.into_iter().for_each(|share| report.add(pe, share));
        dropped += lost;
        written = written.and_then(|()| file.map_or(Ok(()), |file| file.append(&blocks[1])));
    }
    if rt.settings.stats {
        print_line(format!("lamellae: {report}").trim_end_matches('\n'));
    }
    let warning = match written {
        Err(error) => format!("is incomplete: {error}"),
        Ok(()) if dropped > 0 => format!("holds each PE's latest events; {dropped} others were dropped"),
        Ok(()) => return Ok(()),
    };
    file.inspect(|file| rt.settings.log.log(LogLevel::Warn, &format!("the trace {} {warning}", file.path.display())));
    Ok(())
}
