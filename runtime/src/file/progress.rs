//! One line on the terminal that says how a long task is going.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use crate::Team;

const QUIET: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_millis(200);

/// A line of progress, as a long read shows. Only PE 0 shows it, only on a terminal, and only after a second. Dropping it
/// clears the line.
#[derive(Debug)]
pub struct Progress {
    /// A launcher puts a pipe between a PE and the terminal, so PE 0 opens the terminal itself, if there is one.
    terminal: Option<File>,
    due: Cell<Instant>,
    is_shown: Cell<bool>,
}

impl Progress {
    /// Starts the clock. It is not collective.
    pub fn new(team: &Team) -> Self {
        let terminal = (team.my_pe() == 0).then(|| File::options().write(true).open("/dev/tty").ok()).flatten();
        Self { terminal, due: Cell::new(Instant::now() + QUIET), is_shown: Cell::new(false) }
    }

    /// Shows that `done` of `all` are done, if it is time to. With no total, `done` counts bytes.
    pub fn show(&self, stage: &str, done: u64, all: Option<u64>) {
        if self.terminal.is_some() && Instant::now() >= self.due.get() {
            let share = |all: u64| format!("{}%", u128::from(done) * 100 / u128::from(all.max(done).max(1)));
            self.write(&format!("{stage}: {}", all.map_or(format!("{} MB", done / 1_000_000), share)));
            self.due.set(Instant::now() + INTERVAL);
            self.is_shown.set(true);
        }
    }

    fn write(&self, line: &str) {
        // Nothing depends on anybody seeing this.
        let _ = self.terminal.as_ref().map(|mut terminal| terminal.write_all(format!("\r\x1b[K{line}").as_bytes()));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_shown.get() {
            self.write("");
        }
    }
}
