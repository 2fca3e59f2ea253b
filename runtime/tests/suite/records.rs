//! `LAMELLAE_STATS`, `LAMELLAE_TRACE` and `tracing`.

#![expect(clippy::redundant_closure, reason = "a closure's type tells the harness which test to run again")]

use std::collections::BTreeMap;
use std::fmt::{Debug, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, bail};
use lamellae::array::Layout;
use lamellae::update::Store;
use lamellae::{Backend, Builder, Error, Sum, World};
use serde_json::Value;
use tracing::span::{Attributes, Id, Record};

use crate::harness::{be_a_pe, command, is_job, observe, ring};
use crate::launcher::{Finished, finish};

message!(Note(_text: u64) -> () = |_| ());
message!(Relay() -> () = |world| world.call_async(world.my_pe(), Note(0)).await.unwrap());

fn known_program(world: &World) -> Result<()> {
    let (region, next) = (world.region::<u64>(1 << 17)?, ring(world).1);
    (0..10).try_for_each(|index| region.at(next).put_value(index, 1))?;
    region.at(next).put(0, &vec![1; 1 << 17])?;
    region.at(next).get(0, &mut [0; 5])?;
    (0..7).try_for_each(|_| region.at(0).add(0, 1))?;
    (0..1000).try_for_each(|value| world.send(next, Note(value)))?;
    world.call(next, Relay())?;
    (0..4).try_for_each(|_| world.barrier())?;
    world.all_reduce(1, Sum)?;
    let array = world.array::<u64>(1000 * world.num_pes(), Layout::Block)?;
    array.batch_update(Store, (0..100).map(|index| (1000 * next + index, 1)))?;
    array.load(1000 * world.my_pe())?;
    Ok(world.quiesce()?)
}

/// Runs `program` as three processes, with a variable set.
fn launch(name: &str, value: impl AsRef<std::ffi::OsStr>, program: impl crate::harness::Program) -> Finished {
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    finish(command(&program, 3).env(name, value).spawn().unwrap(), b"")
}

/// The first `N` words after `name` in the table with this `title`.
fn cells<'a, const N: usize>(report: &'a str, title: &str, name: &str) -> [&'a str; N] {
    let table = report.split("\n\n").find(|table| table.starts_with(title));
    let row = table.and_then(|table| table.split_once(&format!("  {name}")));
    let mut words = row.unwrap_or_else(|| panic!("no {name} under {title}:\n{report}")).1.split_whitespace();
    std::array::from_fn(|_| words.next().unwrap())
}

fn matrix(report: &str) -> Vec<Vec<&str>> {
    let lines = report.lines().skip_while(|line| !line.starts_with("Bytes, by")).skip(2);
    lines.take_while(|line| line.starts_with(' ')).map(|line| line.split_whitespace().skip(1).collect()).collect()
}

#[test]
fn the_statistics_count_what_a_known_program_does() {
    let job = launch("LAMELLAE_STATS", "1", |world| known_program(world));
    let report = &job.stderr;
    assert!(job.status.success() && report.matches("lamellae: statistics of 3 PE(s)").count() == 1, "{job:?}");
    assert_eq!(cells(report, "Operations", "puts"), ["33", &(3 * (80 + (1 << 20))).to_string()]);
    assert_eq!(cells(report, "Operations", "gets"), ["3", "120"]);
    assert_eq!(cells(report, "Operations", "atomics"), ["21", "168"]);
    // Each PE's sends, and its three calls with their replies.
    assert_eq!(cells(report, "Operations", "messages and replies"), ["3018"]);
    assert_eq!(cells(report, "Operations", "array accesses in place"), ["3", "24"]);
    assert_eq!(cells(report, "Batches", "requests per array batch"), ["3", "100.0", "100", "100%", "up", "to", "128"]);
    let [frames, mean] = cells(report, "Batches", "messages per frame").map(|cell| cell.parse::<f64>().unwrap());
    assert!((frames * mean - 3018.0).abs() <= frames * 0.05, "{report}");
    for (name, calls) in [("barrier", "12"), ("all_reduce", "3"), ("quiesce", "3")] {
        assert_eq!(cells(report, "Collectives", name), [calls]);
    }
    assert_eq!(cells(report, "Handlers", "suite::records::Note"), ["3003"]);
    assert_eq!(cells(report, "Handlers", "suite::records::Relay"), ["3"]);
    assert_eq!(cells(report, "Heaps", "symmetric"), ["6", &(6 << 20).to_string()]);
    for (from, row) in matrix(report).iter().enumerate() {
        assert_eq!(row.iter().position(|&bytes| bytes == "1.0M"), Some((from + 1) % 3), "{report}");
    }
    assert_eq!(matrix(report).len(), 3);
}

#[test]
fn the_statistics_of_many_pes_are_grouped() {
    let test = || ();
    if is_job() {
        let program = |world: &World| {
            let region = world.region::<u8>(1 << 20)?;
            if world.my_pe() == 37 { region.at(4).put(0, &vec![1; 1 << 20]) } else { Ok(()) }
        };
        return Builder::new().backend(Backend::Local).pes(40).stats(true).run(program).unwrap();
    }
    let job = finish(alone(&test).spawn().unwrap(), b"");
    let (report, matrix) = (&job.stderr, matrix(&job.stderr));
    assert!(report.contains("in groups of 3 PEs") && report.contains("Heaviest pairs: 37 to 4: 1"), "{job:?}");
    assert_eq!((matrix.len(), matrix[13].len(), matrix[12][1]), (14, 14, "1.0M"), "{report}");
    assert!(report.lines().count() < 70 && report.lines().all(|line| line.len() <= 120), "{report}");
}

/// The command that runs the test of `closure` in one process, without a launcher.
fn alone<F>(closure: &F) -> std::process::Command {
    let launched = command(closure, 1);
    let arguments = launched.get_args().skip_while(|&argument| argument != "--exact");
    let mut alone = crate::launcher::command("self", Path::new(""), 1, &std::env::current_exe().unwrap());
    alone.args(arguments).env("TEST_IS_JOB", "1");
    alone
}

/// A file that is removed with this.
struct Trace(PathBuf);

impl Trace {
    fn new(name: &str) -> Self {
        Self(Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name} {}.json", std::process::id())))
    }

    fn events(&self) -> Vec<Value> {
        serde_json::from_slice(&std::fs::read(&self.0).unwrap()).unwrap()
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

fn find<'a>(events: &'a [Value], pe: usize, category: &str, name: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["pid"] == pe + 1 && event["cat"] == category && event["name"] == name).collect()
}

/// In nanoseconds.
fn extent(event: &Value) -> (u64, u64) {
    let [start, len] = ["ts", "dur"].map(|key| (event[key].as_f64().unwrap() * 1000.0).round() as u64);
    (start, start + len)
}

#[test]
fn the_timeline_shows_what_a_known_program_does() {
    const ODD: &str = "a \"thread\"\\\n\u{e9}";
    let trace = Trace::new("known");
    let job = launch("LAMELLAE_TRACE", &trace.0, |world| {
        let other = world.clone();
        std::thread::Builder::new().name(ODD.into()).spawn(move || other.sync())?.join().unwrap()?;
        known_program(world)
    });
    assert!(job.status.success() && !job.stderr.contains("lamellae:"), "{job:?}");
    let events = trace.events();
    for pe in 0..3 {
        let names = events.iter().filter(|event| event["ph"] == "M" && event["pid"] == pe + 1);
        let names: Vec<_> = names.filter_map(|event| event["args"]["name"].as_str()).collect();
        assert!([&format!("PE {pe}"), ODD, "collectives of the world"].iter().all(|name| names.contains(name)));
        assert_eq!(["collective", "wait"].map(|category| find(&events, pe, category, "barrier").len()), [4, 4]);
        assert_eq!(find(&events, pe, "wait", "call").len(), 1);
        let notes = find(&events, pe, "handler", "suite::records::Note");
        assert_eq!(notes.iter().map(|event| event["args"]["messages"].as_u64().unwrap()).sum::<u64>(), 1001);
        let is_large = |event: &&Value| event["args"] == serde_json::json!({"bytes": 1 << 20, "peer": (pe + 1) % 3});
        assert_eq!(find(&events, pe, "transfer", "put").into_iter().filter(is_large).count(), 1);
    }
    // The PEs share a clock: none leaves a barrier before all have entered it.
    let barriers = [0, 1, 2].map(|pe| extent(find(&events, pe, "collective", "barrier")[0]));
    assert!(barriers.iter().all(|one| barriers.iter().all(|other| one.0 < other.1 + 10_000)), "{barriers:?}");
    // A viewer drops a slice that overlaps another of its track without nesting.
    let mut tracks = BTreeMap::<u64, Vec<_>>::new();
    for event in events.iter().filter(|event| event["ph"] == "X") {
        tracks.entry(event["tid"].as_u64().unwrap()).or_default().push(extent(event));
    }
    for slices in tracks.values() {
        assert!(slices.iter().all(|a| slices.iter().all(|b| !(a.0 < b.0 && b.0 < a.1 && a.1 < b.1))), "{slices:?}");
    }
}

#[test]
fn a_full_timeline_keeps_the_latest_events_and_says_so() {
    let trace = Trace::new("full");
    let job = launch("LAMELLAE_TRACE", &trace.0, |world| {
        (0..if world.my_pe() == 1 { 140_000 } else { 0 }).try_for_each(|_| world.block_on(async {}))?;
        Ok(world.barrier()?)
    });
    let events = trace.events();
    let note = events.iter().find(|event| event["cat"] == "dropped").unwrap()["name"].as_str().unwrap();
    let dropped: usize = note.strip_suffix(" events were dropped").unwrap().parse().unwrap();
    assert!(job.status.success() && job.stderr.contains(&format!("; {dropped} others were dropped")), "{job:?}");
    // There were also a wait and a collective for each of start-up, the barrier and the end.
    let kept = events.iter().filter(|event| event["pid"] == 2 && event["ph"] == "X").count();
    assert_eq!((kept, kept + dropped), (1 << 17, 140_006));
    assert_eq!(find(&events, 1, "wait", "barrier").len(), 1);
}

message!(Explode() -> () = |_| panic!("a \"loud\" bang"));

#[test]
fn a_failing_pe_leaves_its_timeline() {
    let trace = Trace::new("failed");
    for (fate, cause) in [("error", "an error was returned"), ("panic", "panicked"), ("handler", "a \"loud\" bang")] {
        let program = |world: &World| {
            world.barrier()?;
            match (world.my_pe(), &*std::env::var("TEST_FATE")?) {
                (1, "error") => bail!("no luck"),
                (1, "panic") => panic!("no luck"),
                (0, "handler") => world.send(1, Explode())?,
                _ => {}
            }
            Ok(world.quiesce()?)
        };
        if is_job() {
            be_a_pe(Builder::new(), program);
        }
        let mut command = command(&program, 2);
        let job = finish(command.env("LAMELLAE_TRACE", &trace.0).env("TEST_FATE", fate).spawn().unwrap(), b"");
        assert!(!job.status.success() && job.stderr.matches("lamellae:").count() == 1, "{job:?}");
        let events = trace.events();
        assert_eq!(find(&events, 1, "collective", "start-up").len(), 1);
        let failure = events.iter().find(|event| event["cat"] == "failure" && event["pid"] == 2).unwrap();
        assert!(failure["name"].as_str().unwrap().contains(cause), "{failure}");
    }
}

#[test]
fn a_trace_that_cannot_be_written_stops_the_start() {
    let trace = Trace::new("absent").0.join("trace.json");
    let job = launch("LAMELLAE_TRACE", &trace, |_| bail!("it started"));
    let words = [&format!("LAMELLAE_TRACE is {trace:?}"), "No such file"];
    assert!(!job.status.success() && words.iter().all(|words| job.stderr.contains(words)), "{job:?}");
    let folder = Builder::new().trace(env!("CARGO_TARGET_TMPDIR")).run(|_| Ok::<_, Error>(()));
    assert_error!(folder, Error::Setting { .. }, "LAMELLAE_TRACE", "not a regular file");
}

#[test]
fn pes_must_agree_on_what_to_record() {
    let job = observe(Builder::new().stats(crate::harness::rank() == 1), 2, |_| Ok(()));
    assert!(!job.status.success() && job.stderr.contains("LAMELLAE_STATS"), "{job:?}");
}

/// Keeps a line for each event.
struct Listener(&'static Mutex<String>);

impl tracing::Subscriber for Listener {
    fn event(&self, event: &tracing::Event<'_>) {
        let mut heard = self.0.lock().unwrap();
        write!(heard, "{} {}", event.metadata().level(), event.metadata().target()).unwrap();
        event.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
            write!(heard, " {field}={value:?}").unwrap();
        });
        heard.push('\n');
    }

    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn a_subscriber_hears_the_life_of_a_job() {
    static HEARD: Mutex<String> = Mutex::new(String::new());
    let test = || ();
    if is_job() {
        tracing::subscriber::set_global_default(Listener(&HEARD)).unwrap();
        Builder::new().backend(Backend::Shmem).run(known_program).unwrap();
        lamellae::run(|_| -> Result<()> { bail!("no luck") }).unwrap_err();
        return eprint!("{}", HEARD.lock().unwrap());
    }
    let job = finish(alone(&test).spawn().unwrap(), b"");
    let mut lines = job.stderr.lines();
    for start in [
        "DEBUG lamellae::job message=chose a backend pe=0 backend=shmem hosts=1",
        "INFO lamellae::job message=the PE has started pe=0 pes=1 hosts=1 backend=\"shmem\"",
        "TRACE lamellae::collective message=a collective has ended pe=0 call=\"barrier\"",
        "DEBUG lamellae::heap message=a heap gets a pool pe=0 bytes=1048576",
        "DEBUG lamellae::quiesce message=no work is left pe=0 call=\"quiesce\"",
        "DEBUG lamellae::job message=the program has returned",
        "INFO lamellae::job message=the PE has shut down",
        "ERROR lamellae::job message=the job has failed pe=0 cause=\"an error was returned\"",
    ] {
        assert!(lines.any(|line| line.starts_with(start)), "no {start}: {job:?}");
    }
    assert_eq!(job.stderr.matches("call=\"barrier\"").count(), 4);
}
