//! Running a test's closure on every PE. For real processes, the test binary is started again to run just that test.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use lamellae::testing::Job;
use lamellae::{Builder, World};

use crate::launcher::{self, Finished, pe_counts};
pub use crate::patterns::{pattern, ring};

pub trait Program: Fn(&World) -> Result<()> + Sync {}

impl<F: Fn(&World) -> Result<()> + Sync> Program for F {}

pub fn launcher() -> String {
    std::env::var("TEST_LAUNCHER").unwrap_or_else(|_| "lamellae-run".into())
}

/// Whether this process is a PE, or the watcher of a program that starts its own.
pub fn is_job() -> bool {
    std::env::var_os("TEST_IS_JOB").is_some()
}

/// In a job, this PE's number, even before the runtime has started.
pub fn rank() -> usize {
    ["PMI_RANK", "PMIX_RANK"].iter().find_map(|name| std::env::var(name).ok()?.parse().ok()).unwrap_or(usize::MAX)
}

/// The command that runs, on `pes` PEs, the test in which the closure `F` is written.
pub fn command<F>(_: &F, pes: usize) -> Command {
    let name = std::any::type_name::<F>().split("::{{closure}}").next().unwrap().split_once("::").unwrap().1;
    let binaries = Path::new(env!("CARGO_BIN_EXE_lamellae-run")).parent().unwrap();
    let mut command = launcher::command(&launcher(), binaries, pes, &std::env::current_exe().unwrap());
    command.args(["--exact", name, "--include-ignored", "--nocapture", "--quiet"]).env("TEST_IS_JOB", "1");
    // With more, the harness has a thread that wakes by itself, and so no deadlock is certain.
    command.arg("--test-threads=1");
    command
}

/// In a job: runs `program`, says how many bytes it moved through which backend, and exits.
pub fn be_a_pe(builder: Builder, program: impl Program) -> ! {
    let measured = |world: &World| {
        let before = world.backend_bytes();
        program(world).map(|()| (world.backend(), world.backend_bytes() - before))
    };
    let (backend, bytes) = builder.run(measured).unwrap();
    println!("{FINISHED} {backend} {bytes}");
    std::process::exit(0)
}

const FINISHED: &str = "this PE finished:";

/// Checks that every PE finished and, if the job is meant to test a network, that the program used it.
pub fn check_finished(stdout: &str, pes: usize) {
    let reports: Vec<_> =
        stdout.lines().filter_map(|line| line.strip_prefix(FINISHED)?.trim().split_once(' ')).collect();
    assert_eq!(reports.len(), pes, "{stdout}");
    if let Ok(network) = std::env::var("TEST_NETWORK")
        && pes > 1
    {
        assert!(
            reports.iter().any(|&(backend, bytes)| backend == network && bytes != "0"),
            "{network} was not used: {reports:?}"
        );
    }
}

/// Runs `program` as real processes at one size, and returns what they did.
pub fn observe(builder: Builder, pes: usize, program: impl Program) -> Finished {
    if is_job() {
        be_a_pe(builder, program);
    }
    launcher::finish(command(&program, pes).spawn().unwrap(), b"")
}

/// Runs `program` at every size. It must succeed and say nothing, so a leak fails it too.
pub fn job(program: impl Program + Send + 'static) {
    job_with(Builder::new(), program);
}

pub fn job_with(builder: Builder, program: impl Program + Send + 'static) {
    if is_job() {
        be_a_pe(builder, program);
    }
    // A job of threads reads no variable itself.
    let is_routed = std::env::var("LAMELLAE_ROUTING").is_ok_and(|routing| routing == "on");
    let (shared, builder) = (Arc::new(program), if is_routed { builder.routing(true) } else { builder });
    for pes in pe_counts() {
        let job = Job::new(pes).settings(builder.clone()).timeout(Duration::from_secs(120));
        let run = |job: Job| {
            let program = shared.clone();
            job.run(move |world| Ok(program(world)?));
        };
        match launcher().as_str() {
            "sim" => (0..3).for_each(|fabric| run(job.clone().simulated(pes as u64 * 3 + fabric))),
            "threads" => run(job),
            _ => {
                let Finished { status, stdout, stderr } =
                    launcher::finish(command(&*shared, pes).spawn().unwrap(), b"");
                assert!(status.success() && !stderr.contains("lamellae:"), "{pes} PEs: {status}\n{stderr}");
                check_finished(&stdout, pes);
            }
        }
    }
}

/// It is written as an `A`, and read as a `B`.
pub enum Disguise<A, B> {
    Written(A),
    Read(B),
}

impl<A: serde::Serialize, B: serde::Serialize> serde::Serialize for Disguise<A, B> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Written(value) => value.serialize(serializer),
            Self::Read(value) => value.serialize(serializer),
        }
    }
}

impl<'de, A, B: serde::Deserialize<'de>> serde::Deserialize<'de> for Disguise<A, B> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        B::deserialize(deserializer).map(Self::Read)
    }
}

/// Asserts that a result is an error that matches a pattern, and whose text holds some words.
macro_rules! assert_error {
    ($result:expr, $pattern:pat $(, $words:expr)*) => {
        match $result {
            Err(error) if matches!(error, $pattern) => for words in <[&str]>::iter(&[$($words),*]) {
                assert!(error.to_string().contains(words), "{error}");
            },
            Err(other) => panic!("the wrong error: {other:?}"),
            Ok(_) => panic!("no error"),
        }
    };
}

/// Defines an active message: its fields, its output and its handler.
macro_rules! message {
    ($name:ident($($field:ident: $ty:ty),*) -> $output:ty = |$world:pat_param| $body:expr) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        struct $name($($ty),*);

        impl lamellae::Am for $name {
            type Output = $output;

            async fn run(self, $world: &lamellae::World) -> $output {
                let Self($($field),*) = self;
                $body
            }
        }
    };
}
