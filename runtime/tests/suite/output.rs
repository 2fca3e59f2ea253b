//! Our launcher passes input and output on whole, in order and in time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::channel;
use std::time::Duration;

use lamellae::{Builder, Sum, World};

use crate::harness::{be_a_pe, command, is_job, observe, rank};
use crate::launcher::finish;

fn shell(pes: usize, script: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lamellae-run"));
    command.args(["-n", &pes.to_string(), "sh", "-c", script]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The first read of `pipe`, which has to come without the job ending.
fn first_read(mut pipe: impl Read + Send + 'static) -> String {
    let (sender, read) = channel();
    std::thread::spawn(move || {
        let mut bytes = [0; 4096];
        let _ = pipe.read(&mut bytes).map(|len| sender.send(String::from_utf8_lossy(&bytes[..len]).into_owned()));
        std::io::copy(&mut pipe, &mut std::io::sink())
    });
    read.recv_timeout(Duration::from_secs(60)).expect("nothing came")
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    for script in ["echo last words", "printf unfinished", "echo early; exec sleep 100"] {
        let job = finish(shell(2, script).stdout(File::create("/dev/full").unwrap()).spawn().unwrap(), b"");
        assert_eq!((job.status.code(), job.stderr.lines().count()), (Some(1), 1), "{job:?}");
        assert!(job.stderr.contains("cannot write to standard output: No space left"), "{job:?}");
    }
    let job = finish(shell(2, "echo >&2").stderr(File::create("/dev/full").unwrap()).spawn().unwrap(), b"");
    assert_eq!(job.status.code(), Some(1));
}

#[test]
fn a_slow_reader_of_a_non_blocking_pipe_gets_every_line() {
    let (reader, writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    let script = r#"for line in $(seq 700); do printf '%0200d\n' "$line"; done >/dev/stdout"#;
    let job = shell(2, script).stdout(writer).spawn().unwrap();
    let lines = std::thread::spawn(|| {
        std::thread::sleep(Duration::from_millis(1500));
        BufReader::new(reader).lines().filter(|line| line.as_ref().is_ok_and(|line| line.len() == 200)).count()
    });
    assert!(finish(job, b"").status.success());
    assert_eq!(lines.join().unwrap(), 1400);
}

#[test]
fn a_pe_finds_out_that_the_reader_has_gone() {
    let mut job = shell(2, "exec yes").spawn().unwrap();
    job.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    assert!(finish(job, b"").stderr.contains("SIGPIPE"));
}

#[test]
fn lines_printed_in_turn_come_out_in_turn() {
    let program = |world: &World| {
        for number in 0..600 {
            if number % 3 == world.my_pe() && number % 2 == 0 {
                println!("line {number}");
            } else if number % 3 == world.my_pe() {
                eprintln!("line {number}");
            }
            world.barrier()?;
        }
        Ok(())
    };
    let numbers =
        |text: &str| Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("line ")?.parse::<usize>().ok()));
    let job = observe(Builder::new(), 3, program);
    assert_eq!(
        [numbers(&job.stdout), numbers(&job.stderr)],
        [0, 1].map(|first| Vec::from_iter((first..600).step_by(2)))
    );

    let (reader, writer) = std::io::pipe().unwrap();
    let job = command(&program, 3).stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    assert!(finish(job, b"").status.success());
    assert_eq!(numbers(&std::io::read_to_string(reader).unwrap()), Vec::from_iter(0..600));
}

#[test]
fn a_progress_bar_shows_while_it_is_being_redrawn() {
    let mut job = shell(1, r"(while printf '\rworking' >&2; do sleep 0.01; done) & cat; kill $!").spawn().unwrap();
    assert!(first_read(job.stderr.take().unwrap()).starts_with("\rworking"));
    assert!(finish(job, b"").status.success());
}

#[test]
fn a_failure_is_reported_while_the_reader_of_the_output_is_stalled() {
    let program = |world: &World| {
        if world.my_pe() == 0 {
            (0..).try_for_each(|number| writeln!(std::io::stdout(), "{number:0100}"))?;
        }
        std::thread::sleep(Duration::from_millis(500));
        panic!("the sky fell")
    };
    if is_job() {
        be_a_pe(Builder::new(), program);
    }
    let mut job = command(&program, 2).spawn().unwrap();
    let unread = job.stdout.take().unwrap();
    let job = finish(job, b"");
    assert!(job.status.code() == Some(101) && job.stderr.contains("PE 1 panicked: the sky fell"), "{job:?}");
    let text = std::io::read_to_string(unread).unwrap();
    let numbers = Vec::from_iter(text.lines().filter_map(|line| line.parse::<usize>().ok()));
    assert!(!numbers.is_empty() && numbers.iter().copied().eq(0..numbers.len()));
}

#[test]
fn input_that_is_read_before_the_job_starts_reaches_pe_0() {
    let test = || ();
    if is_job() {
        // A test has a thread to itself, and in a fork that is the only one.
        // SAFETY: the other thread is only waiting for this one.
        if std::env::var("TEST_THREADS").unwrap() == "1" && rank() == usize::MAX && unsafe { libc::fork() } != 0 {
            let status = rustix::process::wait(rustix::process::WaitOptions::empty()).unwrap().unwrap().1;
            std::process::exit(status.exit_status().unwrap());
        }
        let lines = std::io::stdin().lines().take(600).count();
        let count = |world: &World| world.all_reduce(lines + std::io::stdin().lines().count(), Sum);
        println!("lines {}", Builder::new().pes(2).run(count).unwrap());
        std::process::exit(0);
    }
    let (input, arguments) = ("line\n".repeat(1000), command(&test, 1));
    let run = |threads: &str, stdin: Stdio, input: &str| {
        let mut alone = Command::new(std::env::current_exe().unwrap());
        alone.args(arguments.get_args().skip_while(|&word| word != "--exact")).env("TEST_THREADS", threads);
        let job = alone.env("TEST_IS_JOB", "1").stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        finish(job.unwrap(), input.as_bytes())
    };
    let mut file = File::from(rustix::fs::memfd_create("input", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    write!(file, "skipped\n{input}").and_then(|()| file.seek(std::io::SeekFrom::Start(8))).unwrap();
    for job in [run("1", Stdio::piped(), &input), run("2", file.into(), "")] {
        assert!(job.status.success() && job.stdout.matches("lines 1000\n").count() == 2, "{job:?}");
    }
    let job = run("2", Stdio::piped(), &input);
    assert!(!job.status.success() && job.stderr.contains("read it inside `run`"), "{job:?}");
}
