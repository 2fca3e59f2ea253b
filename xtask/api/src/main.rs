//! Prints the public items of the crate whose rustdoc JSON file is named, in an order that ignores where they are written.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use public_api::PublicItem;

/// Traits that come by themselves and are no part of the promise. `Send` and `Sync` are, and so is
/// the `Unpin` of `Pending`, which its documentation tests.
const UNPROMISED: &[&str] = &["Freeze", "RefUnwindSafe", "StructuralPartialEq", "Unpin", "UnsafeUnpin", "UnwindSafe"];
const NUMBERS: &[&str] =
    &["f32", "f64", "i8", "i16", "i32", "i64", "i128", "isize", "u8", "u16", "u32", "u64", "u128", "usize"];

fn main() -> Result<()> {
    let json = std::env::args().nth(1).context("usage: xtask-api CRATE.json")?;
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    // Each item, with its methods if it is an inherent `impl`, or its associated types if it implements a trait.
    let (mut items, mut open) = (BTreeMap::<String, BTreeSet<String>>::new(), None);
    for item in api.items() {
        let line = render(item);
        match &open {
            Some((id, head)) if item.parent_id() == Some(*id) => {
                _ = items.entry(String::clone(head)).or_default().insert(line)
            }
            _ => {
                open = line.starts_with("impl").then(|| (item.id(), line.clone()));
                items.entry(line).or_default();
            }
        }
    }

    // Implementations that differ only in a type of number share a line.
    let mut implementations = BTreeMap::<String, Vec<&str>>::new();
    for (head, members) in &items {
        let Some((name, _)) = head.split_once(" for ").filter(|_| head.starts_with("impl")) else {
            println!("{head}");
            members.iter().for_each(|member| println!("    {member}"));
            continue;
        };
        if name.rsplit([' ', '!']).next().is_some_and(|name| UNPROMISED.contains(&name)) {
            continue;
        }
        let types = members.iter().filter_map(|member| member.strip_prefix("pub type ")?.split_once(" = "));
        let types = types.map(|(path, value)| format!("; {} = {value}", path.rsplit("::").next().unwrap_or(path)));
        let line = head.clone() + &types.collect::<String>();
        let number = words(head).find(|word| NUMBERS.contains(word));
        let line = words(&line).map(|word| if Some(word) == number { "#" } else { word }).collect();
        implementations.entry(line).or_default().extend(number);
    }
    for (line, numbers) in implementations {
        println!("{line}{}{}", if numbers.is_empty() { "" } else { "; # = " }, numbers.join(" "));
    }
    Ok(())
}

/// An item's signature. The standard library's paths are cut, because they are private to it and move between releases.
fn render(item: &PublicItem) -> String {
    let mut line = String::new();
    for token in item.tokens() {
        // The crate leaves out the colon of a bound on an associated type.
        if line.ends_with(is_in_name) && token.text().starts_with(is_in_name) {
            line += ": ";
        }
        line += token.text();
    }
    let is_std = |path: &str| ["core::", "alloc::", "std::"].iter().any(|root| path.starts_with(root));
    words(&line).map(|word| if is_std(word) { word.rsplit("::").next().unwrap_or(word) } else { word }).collect()
}

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Cuts `line` into paths and what lies between them.
fn words(line: &str) -> impl Iterator<Item = &str> {
    let is_in_path = |c| is_in_name(c) || c == ':';
    let mut rest = line;
    std::iter::from_fn(move || {
        let kind = is_in_path(rest.chars().next()?);
        let (word, after) = rest.split_at(rest.find(|c| is_in_path(c) != kind).unwrap_or(rest.len()));
        rest = after;
        Some(word)
    })
}
