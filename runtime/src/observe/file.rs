//! The file of `LAMELLAE_TRACE`: a JSON array that is whole after each addition, so that a failed job leaves one too.

use std::fs::{File, TryLockError};
use std::io::{Error, Result};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

const END: &[u8] = b"\n]\n";

pub(crate) struct TraceFile {
    pub(crate) path: PathBuf,
    /// The timeline's zero, in nanoseconds since 1970. It also tells this job's file from another's.
    pub(super) origin: u64,
}

impl TraceFile {
    pub(crate) fn new(path: &str, origin: u64) -> Self {
        // The program may change its directory.
        Self { path: std::path::absolute(path).unwrap_or_else(|_| path.into()), origin }
    }

    fn start(&self) -> String {
        let arguments = format!(r#"{{"labels":"started at {} ns of Unix time"}}"#, self.origin);
        format!("[\n{{\"ph\":\"M\",\"name\":\"process_labels\",\"pid\":1,\"args\":{arguments}}}")
    }

    /// Replaces the file with an empty timeline.
    pub(crate) fn create(&self) -> Result<()> {
        if self.path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(Error::other("it is not a regular file"));
        }
        std::fs::write(&self.path, [self.start().as_bytes(), END].concat())
    }

    /// Adds `events`, each of which starts with a comma.
    pub(crate) fn append(&self, events: &[u8]) -> Result<()> {
        let file = File::options().read(true).write(true).open(&self.path)?;
        // PEs that fail together take turns, if the file system has locks.
        let mut patience = 0..500;
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            patience.next().ok_or_else(|| Error::other("another process has locked it"))?;
            std::thread::sleep(Duration::from_millis(1));
        }
        let start = self.start();
        let mut found = vec![0; start.len()];
        if file.read_exact_at(&mut found, 0).is_err() || found != start.as_bytes() {
            return Err(Error::other("something else has overwritten it"));
        }
        let end = file.metadata()?.len() - END.len() as u64;
        file.write_all_at(&[events, END].concat(), end).inspect_err(|_| {
            let _ = file.set_len(end).and_then(|()| file.write_all_at(END, end));
        })
    }
}
