//! One row of the test matrix.

use crate::needs::{HYDRA, Need, OPEN_MPI};

#[derive(Clone)]
pub struct Row {
    /// A backend and provider, or another thing that is checked.
    pub subject: String,
    /// PE counts, separated by spaces; empty if the command picks its own.
    pub pes: &'static str,
    pub launcher: &'static str,
    pub needs: Vec<Need>,
    /// Only `--long` runs it.
    pub long: bool,
    /// A shell command.
    pub script: String,
}

impl Row {
    /// A row that runs a shell command.
    pub fn new(subject: impl Into<String>, script: impl Into<String>) -> Self {
        Self { subject: subject.into(), pes: "", launcher: "", needs: Vec::new(), long: false, script: script.into() }
    }

    /// Has the command's jobs run at these sizes under `launcher`; see `runtime/tests/suite/launcher.rs`.
    pub fn on(self, pes: &'static str, launcher: &'static str) -> Self {
        let needs: &[Need] = match launcher {
            "hydra" => &[HYDRA],
            "openmpi" => &[OPEN_MPI],
            _ => &[],
        };
        Self { pes, launcher, ..self.needs(needs) }
    }

    pub fn needs(mut self, needs: &[Need]) -> Self {
        self.needs.extend(needs);
        self
    }

    pub fn long(self) -> Self {
        Self { long: true, ..self }
    }

    /// What a filter is matched against.
    pub fn name(&self) -> String {
        format!("{} {}", self.subject, self.launcher)
    }

    pub fn command(&self) -> String {
        match self.launcher {
            "" => self.script.clone(),
            launcher => {
                format!("export TEST_PES={} TEST_LAUNCHER={launcher}; {}", self.pes.replace(' ', ","), self.script)
            }
        }
    }
}
