//! Runs a Lamellae program as several PEs on this host, or checks a cluster.

// It is here and not in the library, so that its messages are not linked into every program.
mod check;

fn main() -> std::process::ExitCode {
    lamellae::launcher_main(check::run)
}
