//! Checking that the runtime's imports point down the list of layers in `docs/architecture.md`, so that they form no
//! circle, and that only its own file adds methods to `Runtime`.

use std::collections::HashMap;
use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const SOURCES: &str = "runtime/src";
/// They only list, or only call, the others.
const EXEMPT: &[&str] = &["lib", "bin"];

pub fn run() -> Result<()> {
    let manual = read_to_string("docs/architecture.md")?;
    let list = manual.split("\n\n").find(|block| block.starts_with("    ") && block.contains(" > "));
    let layers = list.context("docs/architecture.md has no list of layers")?.split('>').enumerate();
    let depths: HashMap<_, _> =
        layers.flat_map(|(depth, layer)| layer.split(',').map(move |module| (module.trim(), depth))).collect();
    let root = code(Path::new(SOURCES).join("lib.rs"))?;
    let homes = re_exports(&root);

    let mut faults = Vec::new();
    for file in files(SOURCES.into())? {
        let first = file.strip_prefix(SOURCES)?.iter().next().and_then(|name| name.to_str());
        let module = first.context("a file's name is not text")?.trim_end_matches(".rs");
        if EXEMPT.contains(&module) {
            continue;
        }
        let depth =
            depths.get(module).with_context(|| format!("add `{module}` to the layers in docs/architecture.md"))?;
        // In a module's own file, or its `mod.rs`, the parent is the crate.
        let is_top = file.parent() == Some(Path::new(SOURCES)) || file.ends_with(Path::new(module).join("mod.rs"));
        let text = code(&file)?.replace(if is_top { "\nuse super::" } else { "super::super::super::" }, "crate::");
        if module != "runtime" && text.lines().any(extends_runtime) {
            faults.push(format!(
                "{} has an `impl` for `Runtime`; put the state and its methods in a service",
                file.display()
            ));
        }
        for name in text.split("crate::").skip(1).flat_map(heads) {
            let home = homes.get(name).copied().unwrap_or(name);
            if home != module && depths.get(home).is_some_and(|other| other <= depth) {
                faults.push(format!("{} uses `{name}`, but `{home}` is not below `{module}`", file.display()));
            }
        }
    }
    ensure!(faults.is_empty(), "imports must point down the layers in docs/architecture.md:\n{}", faults.join("\n"));
    Ok(())
}

fn extends_runtime(line: &str) -> bool {
    let head = line.trim().strip_prefix("impl").and_then(|rest| rest.strip_suffix('{')).unwrap_or_default();
    head.trim_end().rsplit([' ', ':']).next() == Some("Runtime")
}

/// A file's text without its comments, whose links may point anywhere.
fn code(file: impl AsRef<Path>) -> Result<String> {
    Ok(read_to_string(file)?.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n"))
}

fn files(path: PathBuf) -> Result<Vec<PathBuf>> {
    if path.is_file() {
        return Ok(vec![path]);
    }
    Ok(path.read_dir()?.map(|entry| files(entry?.path())).collect::<Result<Vec<_>>>()?.concat())
}

/// The module that each name at the crate's root comes from.
fn re_exports(root: &str) -> HashMap<&str, &str> {
    let uses = root.split("pub use ").skip(1).filter_map(|rest| rest.split_once("::"));
    uses.flat_map(|(module, rest)| heads(rest).into_iter().map(move |name| (name, module))).collect()
}

/// The first name of the path that `text` starts with, or of each path in a `{...}` group.
fn heads(text: &str) -> Vec<&str> {
    fn head(text: &str) -> &str {
        text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default()
    }

    let Some(group) = text.strip_prefix('{') else { return vec![head(text)] };
    let (mut heads, mut depth) = (vec![head(group)], 0);
    for (at, c) in group.char_indices() {
        match (c, depth) {
            ('}', 0) => break,
            (',', 0) => heads.push(head(&group[at + 1..])),
            ('{', _) => depth += 1,
            ('}', _) => depth -= 1,
            _ => {}
        }
    }
    heads.retain(|head| !head.is_empty());
    heads
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_impl_for_the_runtime_is_found() {
        let lines = ["impl Runtime {", "impl Progress for crate::runtime::Runtime {", "impl From<Runtime> for Team {"];
        assert_eq!(lines.map(extends_runtime), [true, true, false]);
    }
}
