//! Comparing the public API with its listing in `api/`, so that a change to it shows in review.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::needs::{API_TOOLCHAIN, LIBFABRIC, Need, ROFI, UCX};

/// The published crates, less the generated bindings.
const CRATES: &[&str] = &[
    "lamellae",
    "lamellae-core",
    "lamellae-gpu",
    "lamellae-libfabric",
    "lamellae-rofi",
    "lamellae-shmem",
    "lamellae-ucx",
];
pub const NEEDS: &[Need] = &[API_TOOLCHAIN, LIBFABRIC, UCX, ROFI];
/// The rustdoc row runs the same, so the two share their checked dependencies.
pub const DOCUMENT: &str = "doc -q --workspace --all-features --no-deps --lib";

pub fn run(write: bool) -> Result<()> {
    if let Some(need) = NEEDS.iter().find(|need| !need.is_met()) {
        anyhow::bail!("not run: {}", need.fix());
    }
    let root = std::env::current_dir()?;
    let target = std::env::var_os("CARGO_TARGET_DIR").map_or(root.join("target"), Into::into);
    let mut document = Command::new("cargo");
    document.args(DOCUMENT.split(' ')).env("RUSTDOC", root.join("xtask/api/rustdoc"));
    document.env("RUSTDOCFLAGS", "-Z unstable-options --output-format json");
    ensure!(document.status().context("cannot run cargo")?.success(), "rustdoc failed");

    let mut changed = Vec::new();
    for name in CRATES {
        let mut list = Command::new("cargo");
        list.args(["run", "-q", "-p", "xtask-api", "--"])
            .arg(target.join(format!("doc/{}.json", name.replace('-', "_"))));
        let listing = list.stderr(Stdio::inherit()).output().context("cannot run cargo")?;
        ensure!(listing.status.success(), "cannot list the API of {name}");
        let committed = root.join(format!("api/{name}.txt"));
        let fresh = if write { committed.clone() } else { target.join(format!("doc/{name}.txt")) };
        std::fs::write(&fresh, listing.stdout)?;
        if !Command::new("diff").arg("-U0").args([committed, fresh]).status().context("cannot run diff")?.success() {
            changed.push(*name);
        }
    }
    ensure!(
        changed.is_empty(),
        "the public API of {} differs from api/. A line that went is a break. If the change is meant, run \
         `cargo xtask api --write`",
        changed.join(", ")
    );
    Ok(())
}
