//! Running the test matrix.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::matrix::rows;
use crate::row::Row;

pub fn run(words: &[&str], long: bool) -> Result<()> {
    let rows: Vec<_> = rows().into_iter().filter(|row| words.iter().all(|word| row.name().contains(word))).collect();
    ensure!(!rows.is_empty(), "no row's name holds {words:?}");
    let width = rows.iter().map(|row| row.subject.len()).max().unwrap_or(0).max(20);
    let line = |subject: &str, pes: &str, launcher: &str, outcome: &str| {
        format!("{subject:<width$}  {pes:<11}{launcher:<14}{outcome}\n")
    };
    let (mut table, [mut passed, mut failed, mut not_run]) =
        (line("Backend and provider", "PEs", "Launcher", "Outcome"), [0; 3]);
    for row in &rows {
        let outcome = if let Some(need) = row.needs.iter().find(|need| !need.is_met()) {
            not_run += 1;
            format!("not run: {}", need.fix())
        } else if row.long && !long {
            not_run += 1;
            "not run: slow; pass --long".into()
        } else {
            let start = Instant::now();
            let success = execute(row)?;
            *if success { &mut passed } else { &mut failed } += 1;
            let outcome = format!("{} in {} s", if success { "passed" } else { "FAILED" }, start.elapsed().as_secs());
            println!("== {outcome}");
            outcome
        };
        table += &line(&row.subject, row.pes, row.launcher, &outcome);
    }
    println!("\n{table}\nmatrix: {passed} passed, {failed} failed, {not_run} skipped");
    ensure!(failed == 0, "the matrix failed");
    Ok(())
}

fn execute(row: &Row) -> Result<bool> {
    println!("\n== {}\n   {}", row.name(), row.command());
    let mut shell = Command::new("timeout");
    // Each row says which settings it wants.
    for (name, _) in std::env::vars_os() {
        if ["LAMELLAE_", "UCX_", "TEST_"].iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            shell.env_remove(name);
        }
    }
    let status = shell.args(["--foreground", "1200", "sh", "-c", &row.command()]).status();
    Ok(status.context("cannot run the shell")?.success())
}
