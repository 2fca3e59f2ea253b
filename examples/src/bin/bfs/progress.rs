//! One line on the terminal that says how a long load is going.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use lamellae::World;

const QUIET: Duration = Duration::from_secs(1);
const INTERVAL: Duration = Duration::from_millis(200);

pub struct Progress {
    /// A launcher puts a pipe between a PE and the terminal, so PE 0 opens the terminal itself, if there is one.
    terminal: Option<File>,
    due: Cell<Instant>,
    shown: Cell<bool>,
}

impl Progress {
    pub fn new(world: &World) -> Self {
        let terminal = (world.my_pe() == 0).then(|| File::options().write(true).open("/dev/tty").ok()).flatten();
        Self { terminal, due: Cell::new(Instant::now() + QUIET), shown: Cell::new(false) }
    }

    /// Shows that `done` of `all` are done, if it is time to. With no total, `done` counts bytes.
    pub fn show(&self, stage: &str, done: u64, all: Option<u64>) {
        if self.terminal.is_some() && Instant::now() >= self.due.get() {
            let amount =
                all.map_or(format!("{} MB", done / 1_000_000), |all| format!("{}%", done * 100 / all.max(done).max(1)));
            self.write(&format!("{stage}: {amount}"));
            self.due.set(Instant::now() + INTERVAL);
            self.shown.set(true);
        }
    }

    fn write(&self, line: &str) {
        // The search does not depend on anybody seeing this.
        let _ = self.terminal.as_ref().map(|mut terminal| terminal.write_all(format!("\r\x1b[K{line}").as_bytes()));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.shown.get() {
            self.write("");
        }
    }
}
