//! The command line of `lamellae-run`.

use std::ffi::OsString;
use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, ExitCode};
use std::time::Duration;

use lamellae_core::backend::print_line;

use crate::Backend;
use crate::settings::{self, LaunchSettings, Overrides, SETTINGS, Settings};

const USAGE: &str = "\
Runs a Lamellae program as several PEs on this host.

Usage: lamellae-run -n PES PROGRAM [ARGUMENT]...
       lamellae-run [-n PES] --check [SECONDS]
       lamellae-run --info

  -n PES      how many PEs to start
  --check     name each host's provider and card, check mixed traffic for SECONDS (5), and print latency and
              bandwidth; for a cluster, start this under the site's launcher, and leave out -n
  --info      list this launcher's backends, providers, limits and settings
  --version   print the version
  -h, --help  print this text

PE 0 gets the standard input. If a PE fails the job ends, with that PE's exit status.
";

/// Runs the job of `--check`, given the number of PEs to start, if any, and the length of its soak.
type Check = fn(Option<usize>, Duration) -> Result<(), String>;

/// The whole of the `lamellae-run` program, but for its check.
#[doc(hidden)]
pub fn launcher_main(job: Check) -> ExitCode {
    let print = |text: &str| Ok(u8::from(std::io::stdout().write_all(text.as_bytes()).is_err()));
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let words: Vec<_> = arguments.iter().map(|argument| argument.to_str().unwrap_or_default()).collect();
    let outcome = match words[..] {
        ["-h" | "--help", ..] => print(USAGE),
        ["--version"] => print(concat!("lamellae-run ", env!("CARGO_PKG_VERSION"), "\n")),
        ["--info"] => print(&info()),
        ["--check", ref seconds @ ..] => check(job, None, seconds),
        ["-n" | "-np", pes, "--check", ref seconds @ ..] => check(job, Some(pes), seconds),
        ["-n" | "-np", pes, "--", _, ..] => launch(pes, &arguments[3..]),
        ["-n" | "-np", pes, _, ..] => launch(pes, &arguments[2..]),
        _ => Err((2, format!("give the number of PEs and a program\n\n{USAGE}"))),
    };
    ExitCode::from(outcome.unwrap_or_else(|(status, message)| {
        print_line(&format!("lamellae-run: {message}"));
        status
    }))
}

fn pe_count(pes: &str) -> Result<usize, (u8, String)> {
    settings::pe_count(pes).map_err(|expected| (2, format!("-n is {pes:?}, but must be {expected}")))
}

fn check(job: Check, pes: Option<&str>, seconds: &[&str]) -> Result<u8, (u8, String)> {
    let time = match seconds {
        [] => Some(Duration::from_secs(5)),
        [seconds] => seconds.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
        _ => None,
    };
    let time = time.ok_or_else(|| (2, format!("--check takes a number of seconds, not {:?}", seconds.join(" "))))?;
    job(pes.map(pe_count).transpose()?, time).map(|()| 0).map_err(|message| (1, message))
}

fn launch(pes: &str, words: &[OsString]) -> Result<u8, (u8, String)> {
    let (pes, settings) =
        (pe_count(pes)?, LaunchSettings::read(&Overrides::new()).map_err(|error| (2, error.to_string()))?);
    let command = || {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command
    };
    super::raise_descriptor_limit(pes);
    super::run(pes, settings, command).map_err(|error| (127, error.to_string()))
}

fn info() -> String {
    let mut text = String::from("Backends of this launcher (a program has those that it was built with):\n");
    for (_, name, feature, built) in Backend::ALL {
        let _ = writeln!(
            text,
            "  {name:<10} {}",
            if built { "built in".into() } else { format!("needs the `{feature}` feature") }
        );
    }
    #[cfg(feature = "libfabric")]
    match lamellae_libfabric::providers() {
        Ok(providers) => text.extend(
            ["Providers, best first:\n".into()].into_iter().chain(providers.iter().map(|found| format!("  {found}\n"))),
        ),
        Err(error) => text.push_str(&format!("No providers: {error}\n")),
    }
    #[cfg(feature = "ucx")]
    match lamellae_ucx::version() {
        Ok(version) => text.push_str(&format!("UCX {version}; `ucx_info -d` lists its transports and devices\n")),
        Err(error) => text.push_str(&format!("No UCX: {error}\n")),
    }
    #[cfg(feature = "rofi")]
    match lamellae_rofi::providers() {
        Ok(providers) => {
            text.push_str("Providers that ROFI can use:\n");
            text.extend(providers.iter().map(|found| format!("  {found}\n")));
        }
        Err(error) => text.push_str(&format!("No providers for ROFI: {error}\n")),
    }
    let limit =
        |resource| rustix::process::getrlimit(resource).current.map_or("none".into(), |limit| limit.to_string());
    let _ = writeln!(text, "Limits:\n  largest active message   {} bytes", crate::codec::MAX_VALUE);
    if let Ok(shm) = rustix::fs::statvfs("/dev/shm") {
        let _ = writeln!(
            text,
            "  /dev/shm                 {} of {} bytes free",
            shm.f_bavail * shm.f_frsize,
            shm.f_blocks * shm.f_frsize
        );
    }
    use rustix::process::Resource::{As, Memlock, Nofile};
    for (name, resource) in [("address space, bytes", As), ("locked memory, bytes", Memlock), ("open files", Nofile)] {
        let _ = writeln!(text, "  {name:<24} {}", limit(resource));
    }
    let _ =
        writeln!(text, "  usable cores             {}", std::thread::available_parallelism().map_or(1, usize::from));
    text.push_str("Settings:\n");
    for (name, _, meaning) in SETTINGS {
        let value = settings::text(&Overrides::new(), name).unwrap_or_else(|| "unset".into());
        let _ = writeln!(text, "  {name:<25} {value:<6} {meaning}");
    }
    if let Err(error) = Settings::read(&Overrides::new()) {
        let _ = writeln!(text, "A job would not start: {error}");
    }
    text
}
