//! Choosing a value's format at the sender, by decoding a copy and looking at what came back.

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::describe::{BLANKS, Description, Style};
use super::outline::{Loss, loss};
use super::parse::{Dialect, Notes, Parser, Refusal, likeness, refuse};
use super::sites::Site;
use super::{COMPACT, Sink, Step, Wire, compact};
use crate::{Error, Result};

/// A value whose type has been erased, so that the rest of this file is compiled once.
pub(super) trait Subject {
    fn describe(&self, description: &mut Description) -> Result<(), Refusal>;
    fn record(&self, recording: &mut Recording) -> bool;

    /// Decodes another value of this type.
    fn parse(&self, parser: &mut Parser<'_>) -> Result<Box<dyn Subject>, Refusal>;
    fn read_compact(&self, bytes: &[u8]) -> Option<Box<dyn Subject>>;
}

impl<T: Wire> Subject for T {
    fn describe(&self, description: &mut Description) -> Result<(), Refusal> {
        self.serialize(description)
    }

    fn record(&self, recording: &mut Recording) -> bool {
        compact::write(self, recording)
    }

    fn parse(&self, parser: &mut Parser<'_>) -> Result<Box<dyn Subject>, Refusal> {
        Ok(Box::new(T::deserialize(parser)?))
    }

    fn read_compact(&self, bytes: &[u8]) -> Option<Box<dyn Subject>> {
        Some(Box::new(super::from_slice::<T>(bytes).ok()?))
    }
}

/// A value in the compact format, and its sites that are not proven.
pub(super) struct Recording {
    bytes: Vec<u8>,
    sites: HashSet<Site>,
}

impl Sink for Recording {
    fn append(&mut self, bytes: &[u8]) -> bool {
        self.bytes.extend_from_slice(bytes);
        true
    }

    fn admit(&mut self, site: Site) -> bool {
        self.sites.extend(Some(site).filter(|site| !site.is_proven()));
        site != Site::IRREGULAR
    }
}

/// What came back from a description.
struct Copy {
    value: Box<dyn Subject>,
    notes: Notes,
}

fn describe(value: &dyn Subject, style: &Style) -> Result<Description, Refusal> {
    let mut description = Description::new(style.clone());
    value.describe(&mut description).map(|()| description)
}

fn read(value: &dyn Subject, description: &[u8]) -> Result<Copy, Refusal> {
    let mut notes = Notes::default();
    let mut parser = Parser::new(description, Some(&mut notes))?;
    let value = value.parse(&mut parser)?;
    if parser.rest().is_empty() { Ok(Copy { value, notes }) } else { refuse("it deserializes less than it serializes") }
}

/// For an input that no value of the program's gave, at which a `Deserialize` may take offence.
fn unless_it_panics<T>(attempt: impl FnOnce() -> Option<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(attempt)).ok()?
}

/// `value` in the compact format, if that brings back what `description` says.
fn compact(value: &dyn Subject, description: &Description) -> Option<Recording> {
    let mut recording = Recording { bytes: vec![COMPACT], sites: HashSet::new() };
    value.record(&mut recording).then_some(())?;
    let copy = unless_it_panics(|| value.read_compact(&recording.bytes[1..]))?;
    let (sent, back) = (&description.bytes, describe(&*copy, &Style::default()).ok()?.bytes);
    (*sent == back || likeness(sent) == likeness(&back)).then_some(recording)
}

/// Proves the sites of a value that read its description in the regular way, if the compact format serves it too.
fn prove(copy: &Copy, description: &Description) -> Option<Vec<u8>> {
    let Recording { bytes, sites } = compact(&*Some(copy).filter(|copy| !copy.notes.is_irregular)?.value, description)?;
    sites.into_iter().for_each(Site::prove);
    Some(bytes)
}

pub(super) fn encode(value: &dyn Subject, name: &str, write: &mut dyn FnMut(Step<'_>) -> Result<bool>) -> Result<()> {
    let explain = |cause| Error::Encode(format!("this `{name}` cannot travel: {cause}"));
    // The start of each long collection usually holds all of its sites, and then a large value needs no copy.
    let mut description = describe(value, &Style { is_sample: true, ..Style::default() }).map_err(explain)?;
    description.style.is_sample = false;
    if description.is_abridged {
        if unless_it_panics(|| prove(&read(value, &description.bytes).ok()?, &description)).is_some()
            && write(Step::Compact)?
        {
            return Ok(());
        }
        description = describe(value, &Style::default()).map_err(explain)?;
    }
    write(Step::Encoded(&choose(value, description).map_err(explain)?)).map(drop)
}

/// The bytes of the first format that brings `value` back.
fn choose(value: &dyn Subject, plain: Description) -> Result<Vec<u8>, Refusal> {
    let first = read(value, &plain.bytes);
    if let Some(bytes) = first.as_ref().ok().and_then(|copy| prove(copy, &plain)) {
        return Ok(bytes);
    }
    let refusal = match choose_names(value, plain, first) {
        Ok(bytes) => return Ok(bytes),
        Err(refusal) => refusal,
    };
    let dialect = Dialect { is_readable: true, ..Dialect::default() };
    let readable = describe(value, &Style { dialect, ..Style::default() })?;
    let first = read(value, &readable.bytes);
    // A hand-written pair may agree only on the bytes, as when it writes a byte string and reads a sequence.
    let as_bytes = || compact(value, &describe(value, &Style::default()).ok()?).map(|recording| recording.bytes);
    choose_names(value, readable, first).ok().or_else(as_bytes).ok_or(refusal)
}

/// Chooses between going by name and by position. `first` is what came back from `by_name`.
fn choose_names(value: &dyn Subject, by_name: Description, first: Result<Copy, Refusal>) -> Result<Vec<u8>, Refusal> {
    let mut style = by_name.style.clone();
    let by_name = check(value, by_name, first);
    if let Ok(Checked { bytes, dropped: 0 }) = by_name {
        return Ok(bytes);
    }
    // A name that is written and not read is either a `skip_deserializing`, or a `rename` on one side. Only in the second
    // case does going by position bring it back.
    style.dialect.by_position = true;
    let by_position = describe(value, &style)?;
    let by_position = unless_it_panics(|| {
        let first = read(value, &by_position.bytes);
        check(value, by_position, first).ok()
    });
    match (by_name, by_position) {
        (_, Some(Checked { bytes, dropped: 0 })) => Ok(bytes),
        (Ok(by_name), Some(by_position)) if by_position.dropped < by_name.dropped => {
            refuse("it has both a `rename` on one side and a `skip_deserializing`; use an `alias` for the first")
        }
        (by_name, _) => by_name.map(|checked| checked.bytes),
    }
}

struct Checked {
    bytes: Vec<u8>,
    /// How many [strays](Notes::strays) did not come back.
    dropped: usize,
}

/// Checks that the type guessed right wherever it had to, by describing and reading the copy in turn.
fn check(value: &dyn Subject, first: Description, copy: Result<Copy, Refusal>) -> Result<Checked, Refusal> {
    let (Description { bytes, style, blanked, .. }, Copy { value: copy, notes }) = fill_in_blanks(value, first, copy)?;
    // If a short tuple can do without its last field too, nothing shows which of them was skipped.
    let can_be_shorter = |&[before, after]: &[usize; 2]| {
        let shorter = [&bytes[..bytes.len() - before], &bytes[bytes.len() - after..]].concat();
        unless_it_panics(|| read(value, &shorter).ok()).is_some()
    };
    if notes.short_tuples.values().any(can_be_shorter) {
        return refuse(
            "it could arrive as another value, since a tuple may skip a field before its last; name the fields",
        );
    }
    if !notes.has_guessed && notes.strays.is_empty() && blanked == 0 {
        return Ok(Checked { bytes, dropped: 0 });
    }
    let again = describe(&*copy, &style)?;
    if again.bytes == bytes {
        return Ok(Checked { bytes, dropped: 0 });
    }
    let later = read(value, &again.bytes)?.notes;
    if again.blanked < blanked {
        return refuse("a field that it skips is not empty, and has no `#[serde(default)]`");
    }
    let has_guessed_right = match if notes.has_guessed { loss(&bytes, &again.bytes)? } else { Loss::Nothing } {
        Loss::Nothing => true,
        Loss::InFields(spoilt) => unless_it_panics(|| describe(&*read(value, &spoilt).ok()?.value, &style).ok())
            .is_some_and(|unmoved| likeness(&unmoved.bytes) == likeness(&again.bytes)),
        Loss::Other => false,
    };
    if !has_guessed_right {
        return refuse("it would arrive as another value, as when an earlier variant of an untagged enum fits it too");
    }
    Ok(Checked { bytes, dropped: lacking(later.strays, notes.strays) })
}

/// `skip_serializing_if` needs a `default` to be read back. Where it has none, this finds an empty value to send instead.
fn fill_in_blanks(
    value: &dyn Subject,
    mut description: Description,
    mut copy: Result<Copy, Refusal>,
) -> Result<(Description, Copy), Refusal> {
    while let Err(Refusal::MissingField(name)) = copy {
        let attempt = |blank| {
            let mut style = description.style.clone();
            style.blanks.push((name, blank));
            let next = describe(value, &style).ok().filter(|next| next.blanked > description.blanked)?;
            let copy = unless_it_panics(|| Some(read(value, &next.bytes)))?;
            (!matches!(copy, Err(Refusal::Other(_)))).then_some((next, copy))
        };
        (description, copy) = BLANKS.into_iter().find_map(attempt).ok_or(Refusal::MissingField(name))?;
    }
    Ok((description, copy?))
}

/// How many of `wanted` are not among those `found`.
fn lacking(found: Vec<u64>, wanted: Vec<u64>) -> usize {
    let mut counts = HashMap::<u64, isize>::new();
    wanted.into_iter().for_each(|digest| *counts.entry(digest).or_default() += 1);
    found.into_iter().for_each(|digest| *counts.entry(digest).or_default() -= 1);
    counts.into_values().map(|count| count.max(0) as usize).sum()
}
