//! Starting a test's job under the launcher that the environment picks, with a time limit.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `TEST_PES` | PE counts, separated by commas | `1,2,3,5,8` |
//! | `TEST_LAUNCHER` | `lamellae-run`, `self`, `hydra`, `openmpi` or `srun`; in the runtime's suite also `threads` or `sim` | each suite's own |
//! | `TEST_WRAPPER` | a program that each PE's command is given to | none |
//! | `TEST_SECONDS` | how long a job of processes may take | 120 |
//!
//! The `LAMELLAE_` variables pass through, and pick the backend.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

pub fn pe_counts() -> Vec<usize> {
    let counts = std::env::var("TEST_PES").unwrap_or_else(|_| "1,2,3,5,8".into());
    counts.split(',').map(|count| count.parse().expect("TEST_PES holds numbers")).collect()
}

/// The command that runs `program` as `pes` PEs. `lamellae-run` must be in `binaries`.
pub fn command(launcher: &str, binaries: &Path, pes: usize, program: &Path) -> Command {
    let mut command = Command::new(match launcher {
        "self" => program.into(),
        "lamellae-run" => binaries.join(launcher),
        "hydra" => "mpiexec.hydra".into(),
        "openmpi" => "mpirun.openmpi".into(),
        "srun" => launcher.into(),
        _ => panic!("not run: this test needs processes, which TEST_LAUNCHER={launcher} does not start"),
    });
    match launcher {
        // The emulated hosts of `xtask/rdma` name their own interface.
        "hydra" if std::env::var_os("HYDRA_IFACE").is_some() => &mut command,
        "hydra" => command.args(["-iface", "lo"]),
        "openmpi" => command.args(["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]),
        "srun" => command.arg("--overcommit"),
        _ => &mut command,
    };
    if launcher == "self" {
        command.env("LAMELLAE_PES", pes.to_string());
    } else {
        command.args(["-n", &pes.to_string()]).args(std::env::var_os("TEST_WRAPPER")).arg(program);
    }
    command.env_remove("RUST_BACKTRACE").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

/// Gives `job` its input and waits for it. A job that takes too long is ended, and fails the test.
pub fn finish(mut job: Child, input: &[u8]) -> Finished {
    fn read(pipe: Option<impl Read + Send + 'static>) -> impl FnOnce() -> String {
        let reader = std::thread::spawn(|| {
            let mut bytes = Vec::new();
            pipe.into_iter().for_each(|mut pipe| drop(pipe.read_to_end(&mut bytes)));
            String::from_utf8_lossy(&bytes).into_owned()
        });
        || reader.join().unwrap()
    }
    let (stdout, stderr, start) = (read(job.stdout.take()), read(job.stderr.take()), Instant::now());
    job.stdin.take().into_iter().for_each(|mut stdin| drop(stdin.write_all(input)));
    let limit = std::env::var("TEST_SECONDS").map_or(120, |seconds| seconds.parse().expect("TEST_SECONDS is a number"));
    while start.elapsed() < Duration::from_secs(limit) {
        if let Some(status) = job.try_wait().unwrap() {
            return Finished { status, stdout: stdout(), stderr: stderr() };
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    // A launcher that is asked to stop takes its PEs with it.
    Command::new("kill").arg(job.id().to_string()).status().unwrap();
    std::thread::sleep(Duration::from_secs(3));
    job.kill().and_then(|()| job.wait()).unwrap();
    panic!("the job hung; it said:\n{}", stderr());
}
