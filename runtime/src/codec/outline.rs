//! Finding out whether a value came back as the same *kind* of value, where serde had to guess at its type.
//!
//! An untagged enum takes the first variant that fits, and a flattened `Option` turns an error into `None`. Either shows in
//! the description of the copy: a field is missing or new, or a number has another width. A `skip_deserializing` field may differ
//! like that too, and is told apart by the reader ignoring whatever is put in its place.

use std::collections::HashMap;
use std::ops::Range;

use super::describe::Tag;
use super::parse::{Parser, Refusal, likeness};
use crate::digest::mix;

/// A value that no type expects: a variant with no name.
const NONSENSE: [u8; 4] = [Tag::Variant as u8, 0, 0, Tag::Unit as u8];

/// A value or a field's name, somewhere in a description.
struct Feature {
    /// A digest of the names and kinds on the way to it.
    path: u64,
    /// Which of the fields it is in, most closely.
    field: Option<usize>,
    is_name: bool,
}

struct Outline<'de> {
    parser: Parser<'de>,
    len: usize,
    features: Vec<Feature>,
    /// Where the value of each field or entry lies.
    fields: Vec<Range<usize>>,
}

impl<'de> Outline<'de> {
    fn of(description: &'de [u8]) -> Result<Self, Refusal> {
        let parser = Parser::new(description, None)?;
        let mut outline = Self { parser, len: description.len(), features: Vec::new(), fields: Vec::new() };
        outline.walk(1, None).map(|()| outline)
    }

    fn position(&self) -> usize {
        self.len - self.parser.rest().len()
    }

    fn walk(&mut self, path: u64, field: Option<usize>) -> Result<(), Refusal> {
        let tag = self.parser.peek()?;
        let mut path = mix(path, tag as u64);
        match tag {
            Tag::Variant | Tag::UnitVariant => {
                path = mix(path, likeness(self.parser.read::<(u8, &str, u32)>()?.1.as_bytes()));
            }
            Tag::Some | Tag::Seq | Tag::Map | Tag::Struct => _ = self.parser.takes(tag)?,
            _ => self.parser.skip()?,
        }
        self.features.push(Feature { path, field, is_name: false });
        if matches!(tag, Tag::Variant | Tag::Some) {
            return self.walk(path, field);
        }
        while matches!(tag, Tag::Seq | Tag::Map | Tag::Struct) && !self.parser.takes(Tag::End)? {
            if tag == Tag::Seq { self.walk(path, field)? } else { self.walk_entry(path, field)? }
        }
        Ok(())
    }

    fn walk_entry(&mut self, path: u64, outer: Option<usize>) -> Result<(), Refusal> {
        let (start, is_skipped) = (self.parser.rest(), self.parser.peek()? == Tag::Skipped);
        if is_skipped {
            self.parser.read::<(u8, &str)>().map(drop)?
        } else {
            self.parser.skip()?
        }
        let path = mix(path, likeness(&self.parser.since(start)[1..]));
        self.features.push(Feature { path, field: outer, is_name: true });
        if !is_skipped {
            let field = self.fields.len();
            self.fields.push(self.position()..0);
            self.walk(path, Some(field))?;
            self.fields[field].end = self.position();
        }
        Ok(())
    }
}

/// What a copy lacks of a value.
pub(super) enum Loss {
    Nothing,
    /// Only parts of fields. This is the value's description with nonsense in those fields.
    InFields(Vec<u8>),
    Other,
}

/// Compares the description of a value with that of its copy.
pub(super) fn loss(sent: &[u8], back: &[u8]) -> Result<Loss, Refusal> {
    let (outline, mut surplus) = (Outline::of(sent)?, HashMap::<u64, isize>::new());
    outline.features.iter().for_each(|feature| *surplus.entry(feature.path).or_default() += 1);
    let copy = Outline::of(back)?.features;
    copy.iter().for_each(|feature| *surplus.entry(feature.path).or_default() -= 1);
    // A field that was not sent belongs to another variant, whose default filled it in.
    if copy.iter().any(|feature| feature.is_name && surplus[&feature.path] < 0) {
        return Ok(Loss::Other);
    }
    let lost = outline.features.iter().filter(|feature| surplus[&feature.path] > 0);
    let Some(mut fields) = lost.map(|feature| feature.field).collect::<Option<Vec<_>>>() else {
        return Ok(Loss::Other);
    };
    if fields.is_empty() {
        return Ok(Loss::Nothing);
    }
    fields.sort_unstable();
    let (mut spoilt, mut at) = (Vec::new(), 0);
    for range in fields.into_iter().map(|field| &outline.fields[field]) {
        // A field inside one that has been replaced has gone with it.
        if range.start >= at {
            spoilt.extend(sent[at..range.start].iter().chain(&NONSENSE));
            at = range.end;
        }
    }
    Ok(Loss::InFields([&spoilt, &sent[at..]].concat()))
}
