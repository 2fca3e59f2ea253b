//! Reading text and CSV, and writing in order.

use std::path::{Path, PathBuf};

use fastrand::Rng;
use lamellae::file::{Input, Verdict};
use lamellae::{Error, Result, Wire, World};
use serde::{Deserialize, Serialize};

use crate::harness::job;

/// A folder that every PE sees.
pub struct Folder<'a>(&'a World, pub PathBuf);

impl<'a> Folder<'a> {
    pub fn new(world: &'a World) -> Result<Self> {
        let make = || {
            let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!(
                "files-{}-{}",
                std::process::id(),
                fastrand::u64(..)
            ));
            std::fs::create_dir_all(&path).map(|()| path).unwrap()
        };
        Ok(Self(world, world.broadcast_value(0, (world.my_pe() == 0).then(make))?))
    }

    /// Has PE 0 write a file, without the library's help.
    pub fn save(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<PathBuf> {
        self.0.sync()?;
        if self.0.my_pe() == 0 {
            std::fs::write(self.1.join(name), bytes).unwrap();
        }
        self.0.sync().map(|()| self.1.join(name))
    }

    fn open(&self, bytes: impl AsRef<[u8]>) -> Result<Input<'a>> {
        self.0.open_files([self.save("input", bytes)?])
    }

    pub fn names(&self) -> Vec<String> {
        Vec::from_iter(self.1.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()))
    }

    pub fn remove(self) -> anyhow::Result<()> {
        self.0.sync()?;
        if self.0.my_pe() == 0 {
            std::fs::remove_dir_all(&self.1)?;
        }
        Ok(())
    }
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// What `read` finds on all PEs, in their order.
fn found<T: Wire>(world: &World, read: impl FnOnce(&mut dyn FnMut(T) -> Verdict) -> Result<()>) -> Result<Vec<T>> {
    let mut mine = Vec::new();
    read(&mut |item| {
        mine.push(item);
        Ok(())
    })?;
    Ok(world.all_gather_value(mine)?.into_iter().flatten().collect())
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

#[test]
fn each_line_and_record_goes_to_one_pe() {
    job(|world| {
        let (folder, mut random) = (Folder::new(world)?, Rng::with_seed(1));
        for len in [0, 1, 2, 5, 9, 30, 200] {
            let mut text = || {
                String::from_iter(
                    (0..random.usize(..=len)).map(|_| ["a", "é", ">", "\n", "\r\n", "\r"][random.usize(..6)]),
                )
            };
            let texts = [text(), text(), text()];
            let paths = [
                folder.save("a", &texts[0])?,
                folder.save("b", format!("\u{feff}{}", texts[1]))?,
                folder.save("c", &texts[2])?,
            ];
            let plain = texts.clone().map(|text| text.replace("\r\n", "\n").replace('\r', "\n"));
            let numbered = Vec::from_iter(plain.iter().flat_map(|text| (1..).zip(text.lines().map(String::from))));
            let lines = found(world, |keep| world.open_files(&paths)?.lines(|line| keep(line.to_owned())))?;
            assert!(lines.iter().eq(numbered.iter().map(|it| &it.1)), "{texts:?}: {lines:?}");
            let number = |keep: &mut dyn FnMut(_) -> _| {
                world.open_files(&paths)?.numbered_lines(|at, line| keep((at, String::from_utf8(line.into())?)))
            };
            assert_eq!(found(world, number)?, numbered, "{texts:?}");

            let fasta = format!(">{}", texts[0]);
            let records = found(world, |keep| {
                folder.open(&fasta)?.records(|line| line.starts_with(b">"), |record| keep(record.to_owned()))
            })?;
            assert!(
                records.concat() == fasta
                    && records.iter().all(|it| it.starts_with('>') && !it.contains("\n>") && !it.contains("\r>"))
            );
        }
        folder.remove()
    });
}

/// Each fixture is two streams, of `one\ntw` and `o\n`, from the compressor's own program.
#[test]
fn packed_and_wide_text_is_read_and_damage_is_refused() {
    job(|world| {
        let folder = Folder::new(world)?;
        let read = |bytes: &[u8]| found(world, |keep| folder.open(bytes)?.lines(|line| keep(line.to_owned())));
        for name in ["gz", "bz2", "xz", "zst"].map(|suffix| fixture(&format!("two-streams.{suffix}"))) {
            let bytes = std::fs::read(&name).unwrap();
            assert_eq!(read(&bytes)?, ["one", "two"], "{name:?}");
            assert_error!(read(&bytes[..bytes.len() - 5]), Error::File { .. }, "input: ");
            assert_eq!(found(world, |keep| world.open_files([&name; 9])?.lines(|line| keep(line.len())))?, [3; 18]);
        }
        let lines = Vec::from_iter((0..9000).map(|at| format!("{at:070}é")));
        let wide = |text: &str| Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes));
        assert!(sorted(read(&wide(&lines.join("\r\n")))?) == lines);
        let refuse = |line: &str| if line >= &lines[8000][..] { Err("too far".into()) } else { Ok(()) };
        assert_error!(folder.open(wide(&lines.join("\n")))?.lines(refuse), Error::File { .. }, "input:8001: too far");
        assert_error!(read(&wide("text")[2..]), Error::File { .. }, "UTF-16");
        assert_eq!(read(b"BZh1 is text")?, ["BZh1 is text"]);
        folder.remove()
    });
}

#[test]
fn every_pe_hears_of_the_first_bad_line() {
    job(|world| {
        let folder = Folder::new(world)?;
        for bad in [1, 2, 57, 100] {
            let text =
                String::from_iter((1..=100).map(|line| if line == bad || line == 100 { "x\r\n" } else { "1\r\n" }));
            let paths = [folder.save("good", "title\n1\n2")?, folder.save("bad", format!("title\n{text}"))?];
            let read = world
                .open_files(paths)?
                .skip_while(|line| Ok(line == b"title"))?
                .lines(|line| Ok(line.parse::<u8>().map(drop)?));
            assert_error!(read, Error::File { .. }, &format!("bad:{}: invalid digit", bad + 1));
        }
        assert_error!(
            folder.open(b"a\nb\nca\xe9\n")?.lines(|_| Ok(())),
            Error::File { .. },
            "input:3: it is not UTF-8"
        );
        assert_error!(world.open_files([folder.1.join("none")]), Error::File { .. }, "none: No such file");
        if world.num_pes() > 1 {
            assert_error!(world.open_files([world.my_pe().to_string()]), Error::Mismatch { .. }, "open_files");
        }
        folder.remove()
    });
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Sale {
    note: String,
    amount: u32,
}

#[test]
fn csv_rows_may_span_lines_and_pes() {
    job(|world| {
        let (folder, mut random) = (Folder::new(world)?, Rng::with_seed(2));
        let read = |text: &str| found(world, |keep| folder.open(text)?.csv::<Sale>(keep));
        for (count, delimiter, ending) in
            [(0, ',', "\n"), (1, ',', "\n"), (3, ';', "\r\n"), (40, '\t', "\n"), (40, ',', "\r")]
        {
            let mut note = || {
                String::from_iter(
                    (0..random.usize(..30)).map(|_| ["\n", "\"", ",", "7,a\n", "\r\n"][random.usize(..5)]),
                )
            };
            let sales = Vec::from_iter((0..count).map(|amount| Sale { note: note(), amount }));
            let rows = sales.iter().map(|Sale { note, amount }| {
                format!("{amount}{delimiter}5\" nail{delimiter}\"{}\"{ending}", note.replace('"', "\"\""))
            });
            let empty = format!("{delimiter}{delimiter}{ending}");
            assert_eq!(
                read(&format!(
                    "\u{feff}amount{delimiter}item{delimiter} note{ending}{}{empty}",
                    String::from_iter(rows)
                ))?,
                sales
            );
        }
        let marked = Vec::from_iter((0..9).map(|amount| Sale { note: "\u{feff}".into(), amount }));
        assert_eq!(
            read(&String::from_iter(
                ["note,amount\n".into()].into_iter().chain((0..9).map(|at| format!("\u{feff},{at}\n")))
            ))?,
            marked
        );
        for text in [
            "note\tamount\ta, b, c, d\nx\t1\t\n",
            "sep=;\nnote;amount;a, b, c\nx;1;\n",
            "note;amount;a, b, c, d\nx;1;\n",
            "note,amount,\"a\tb\"\nx,1,\n",
        ] {
            assert_eq!(read(text)?, [Sale { note: "x".into(), amount: 1 }]);
        }
        assert_error!(world.open_files(["/dev/null"; 2]).map(drop), Error::File { .. }, "twice");
        for (text, words) in [
            ("note,amount\n\"a\nb\",1\n\nc,x\n", "input:5: column `amount` has \"x\""),
            ("note,amount\na,1\nb\n", "input:3: it has 1 fields"),
            ("note,amount\na,1\n\"b,2\nc,3\n", "input:3: a quote is never closed"),
            ("note,sum\na,1\n", "input:2: missing field `amount`"),
            ("Note,Amount\n", "input:1: the header has [\"Note\", \"Amount\"], and none of the columns"),
        ] {
            assert_error!(read(text), Error::File { .. }, words);
        }
        let pairs = |text: &str| found(world, |keep| folder.open(text)?.csv::<(u32, f32)>(keep));
        assert_eq!(pairs("from,2026\n1,2.5\n")?, [(1, 2.5)]);
        assert_error!(pairs("1,2.5\n3,4\n"), Error::File { .. }, "input:1: it has only numbers");
        folder.remove()
    });
}

#[test]
fn a_file_is_written_in_order_or_not_at_all() {
    use std::os::unix::fs::PermissionsExt;

    job(|world| {
        let (folder, part) = (Folder::new(world)?, |pe: usize| pe.to_string().repeat([3, 0, 70_000][pe % 3]));
        let (path, link) = (folder.save("out", "old".repeat(99_999))?, folder.1.join("link"));
        if world.my_pe() == 0 {
            std::fs::set_permissions(&path, PermissionsExt::from_mode(0o640))
                .and(std::os::unix::fs::symlink("out", &link))
                .unwrap();
        }
        world.write_file(&link, part(world.my_pe()))?;
        assert!(std::fs::read_to_string(&path).unwrap() == String::from_iter((0..world.num_pes()).map(part)));
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
        assert_error!(
            world.write_file(folder.1.join("none/out"), "x"),
            Error::File { .. },
            "none/out: cannot write it: No such"
        );
        assert_error!(world.write_file(&folder.1, "x"), Error::File { .. }, "directory");
        assert_error!(world.write_file("/dev/full", "x"), Error::File { .. }, "No space");
        assert_eq!(sorted(folder.names()), ["link", "out"]);
        folder.remove()
    });
}
