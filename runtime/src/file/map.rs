//! Maps as files. `docs/files.md` describes the format, which every later release has to read.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::Hash;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytemuck::{cast_slice, pod_collect_to_vec};
use ciborium::Value;

use super::save::{save, write_at};
use super::{agree, ask_first, blame, check_same, open_again, open_ordinary, part};
use crate::lifetimes::Exports;
use crate::team::Call;
use crate::{DistributedMap, Result, Team, Wire};

const MARK: &[u8; 16] = b"Lamellae map\r\n\x1a\0";
const VERSION: u64 = 1;

/// After the mark come the version, and the row that says where the index is.
const HEADER: usize = MARK.len() + 8 + size_of::<Row>();

/// A block ends with the entry that takes it past this many bytes.
const BLOCK: usize = 1 << 20;

/// Where some bytes start, how many they are, how many items they hold, and their CRC-32.
type Row = [u64; 4];

fn row(start: u64, bytes: &[u8], items: usize) -> Row {
    [start, bytes.len() as u64, items as u64, crc32fast::hash(bytes).into()]
}

fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn to_words(bytes: &[u8]) -> Vec<u64> {
    pod_collect_to_vec::<_, u64>(bytes).into_iter().map(u64::from_le).collect()
}

const DAMAGED: &str = "it is cut short or damaged";

/// The bytes that a row stands for, if they are whole.
fn read_row(file: &File, [start, len, _, sum]: Row) -> Result<Vec<u8>, String> {
    let size = file.metadata().map_err(|error| error.to_string())?.len();
    let mut bytes = vec![
        0;
        if start.checked_add(len).is_some_and(|end| end <= size) {
            len as usize
        } else {
            return Err(DAMAGED.into());
        }
    ];
    file.read_exact_at(&mut bytes, start).map_err(|error| error.to_string())?;
    if u64::from(crc32fast::hash(&bytes)) == sum { Ok(bytes) } else { Err(DAMAGED.into()) }
}

/// The rows of the blocks.
fn read_index(path: &Path) -> Result<Vec<Row>, String> {
    let (file, mut header) = (open_ordinary(path).map_err(|error| error.to_string())?, [0; HEADER]);
    let len = file.read_at(&mut header, 0).map_err(|error| error.to_string())?;
    if header[..len.min(MARK.len())] != MARK[..len.min(MARK.len())] {
        return Err("it is not a saved map".into());
    }
    let size = file.metadata().map_err(|error| error.to_string())?.len();
    match to_words(&header[MARK.len()..])[..] {
        _ if len < HEADER => Err(DAMAGED.into()),
        [VERSION, start, len, items, sum]
            if start.checked_add(len) == Some(size) && items.checked_mul(32) == Some(len) =>
        {
            Ok(cast_slice(&to_words(&read_row(&file, [start, len, items, sum])?)).to_vec())
        }
        [VERSION, ..] => Err(DAMAGED.into()),
        ref other => {
            Err(format!("it is a map of version {}, and this release reads version {VERSION}; upgrade", other[0]))
        }
    }
}

fn decode<K: Wire, V: Wire>(bytes: &mut &[u8]) -> Result<(K, V), String> {
    ciborium::from_reader_with_buffer(bytes, &mut [0; 4096]).map_err(|error| match error {
        ciborium::de::Error::Semantic(_, cause) => cause,
        ciborium::de::Error::RecursionLimitExceeded => "it is nested over 250 levels deep; flatten it".into(),
        other => other.to_string(),
    })
}

/// Counts each float in `value`, by its bits.
fn count_floats(value: &Value, found: &mut BTreeMap<u64, usize>) {
    match value {
        Value::Float(float) => *found.entry(float.to_bits()).or_default() += 1,
        Value::Tag(_, value) => count_floats(value, found),
        Value::Array(values) => values.iter().for_each(|value| count_floats(value, found)),
        Value::Map(pairs) => pairs.iter().flat_map(|(key, value)| [key, value]).for_each(|it| count_floats(it, found)),
        _ => {}
    }
}

/// [`decode`], but it refuses to round an `f64` to an `f32`, which serde would do in silence.
fn decode_exactly<K: Wire, V: Wire>(bytes: &mut &[u8]) -> Result<(K, V), String> {
    /// Starts a float that four bytes cannot hold.
    const DOUBLE: u8 = 0xfb;
    let (all, entry, mut again) = (*bytes, decode(bytes)?, Vec::new());
    let saved = &all[..all.len() - bytes.len()];
    if !saved.contains(&DOUBLE) || ciborium::into_writer(&entry, &mut again).is_err() || again == saved {
        return Ok(entry);
    }
    let [saved, loaded] = [saved, &again].map(|bytes| {
        let mut found = BTreeMap::new();
        ciborium::from_reader(bytes).iter().for_each(|value| count_floats(value, &mut found));
        found
    });
    let change = |float: f64| loaded.get(&float.to_bits()).cmp(&saved.get(&float.to_bits()));
    let is_rounded = |&float: &f64| !float.is_nan() && change(float).is_lt() && change(f64::from(float as f32)).is_gt();
    let rounded = saved.keys().map(|&bits| f64::from_bits(bits)).find(is_rounded);
    rounded.map_or(Ok(entry), |float| Err(format!("an `f32` cannot hold {float:?}; load it as an `f64`")))
}

impl<K: Wire + Hash + Eq, V: Wire> DistributedMap<K, V> {
    /// Appends an entry to `bytes`, if it would load again as it is.
    fn encode(&self, key: &K, value: &V, bytes: &mut Vec<u8>) -> Result<(), String> {
        let (start, lifetimes) = (bytes.len(), &self.team().rt.lifetimes);
        ciborium::into_writer(&(key, value), &mut *bytes).map_err(|error| match error {
            ciborium::ser::Error::Value(cause) => cause,
            other => other.to_string(),
        })?;
        let size = |key: &K, value: &V| Exports::measure(lifetimes, key) + Exports::measure(lifetimes, value);
        let copy = decode::<K, V>(&mut &bytes[start..])?;
        let cause = "it would load as another value, as `Some(None)` and `Some(())` would as `None`";
        if size(&copy.0, &copy.1) == size(key, value) { Ok(()) } else { Err(cause.into()) }
    }

    /// Completes every PE's writes, and saves the entries in a file that any number of PEs, and any later release, can
    /// [load](Team::load_map). If that fails, a file that was there is left as it was. It needs the `files` feature.
    /// Collective.
    #[track_caller]
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (team, path) = (self.team(), path.as_ref());
        check_same(team, self.call("save"), &[path])?;
        let (_, taken) = (self.count()?, team.region::<u64>(1)?);
        save(team, path, &mut |file| {
            let (mut rows, mut bytes, mut items) = (Vec::new(), Vec::new(), 0);
            let write = |entries: &std::collections::HashMap<K, V, _>| {
                for (left, (key, value)) in (0..entries.len()).rev().zip(entries) {
                    self.encode(key, value, &mut bytes)
                        .map_err(|cause| blame(path)(format!("cannot save an entry: {cause}")))?;
                    items += 1;
                    if bytes.len() >= BLOCK || left == 0 {
                        let start = HEADER as u64 + taken.at(0).fetch_add(0, bytes.len() as u64)?;
                        rows.extend(row(start, &bytes, std::mem::take(&mut items)));
                        write_at(file, path, &bytes, start).map(|()| bytes.clear())?;
                    }
                }
                Ok(())
            };
            let written = { write }(&self.local());
            agree(team, path, written)?;
            let Some(index) = team.gather_varying(0, rows)?.map(|rows| to_bytes(&rows.concat())) else { return Ok(()) };
            let start = HEADER as u64 + taken.at(0).load(0)?;
            let header =
                [&MARK[..], &to_bytes(&[VERSION]), &to_bytes(&row(start, &index, index.len() / size_of::<Row>()))];
            write_at(file, path, &index, start).and_then(|()| write_at(file, path, &header.concat(), 0))
        })
    }
}

impl Team {
    /// Loads a map that was [saved](DistributedMap::save). The file has the names of fields and variants, so a struct may
    /// have gained fields with defaults since. It needs the `files` feature. Collective.
    #[track_caller]
    pub fn load_map<K: Wire + Hash + Eq, V: Wire>(&self, path: impl AsRef<Path>) -> Result<DistributedMap<K, V>> {
        let path = path.as_ref();
        check_same(self, Call::new("load_map").of::<(K, V)>(), &[path])?;
        let (rows, map) = (ask_first(self, path, || read_index(path).map_err(blame(path)))?, self.distributed_map()?);
        let wrong_type = |cause| blame(path)(format!("an entry is no `{}`: {cause}", std::any::type_name::<(K, V)>()));
        let load = |file: File| {
            part(rows.len() as u64, self.my_pe(), self.num_pes()).map(|at| rows[at as usize]).try_for_each(|row| {
                let block = read_row(&file, row).map_err(blame(path))?;
                let mut bytes = &block[..];
                (0..row[2]).try_for_each(|_| {
                    decode_exactly(&mut bytes).map_err(wrong_type).and_then(|(key, value)| map.insert(key, value))
                })
            })
        };
        let loaded = open_again(self, path, File::options().read(true)).and_then(load);
        agree(self, path, loaded.and(map.quiet()))?;
        let (found, saved) = (map.count()? as u64, rows.iter().map(|row| row[2]).sum::<u64>());
        let cause = format!("its {saved} keys are only {found} different ones as `{}`", std::any::type_name::<K>());
        if found == saved { Ok(map) } else { Err(blame(path)(cause)) }
    }
}
