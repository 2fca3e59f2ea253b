//! Writing a file whole or not at all.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, linkat};

use super::{NOT_ORDINARY, agree, ask_first, blame, check_same, descriptor, is_stream, links, open_again};
use crate::team::Call;
use crate::{Error, Result, Sum, Team};

/// How a draft's name starts and ends.
const DRAFT: [&str; 2] = [".lamellae-", ".part"];

/// A draft that nothing has written to for this long was left by a job that was killed. A lock would tell sooner, but on
/// some cluster file systems other hosts do not see one.
const ABANDONED: Duration = Duration::from_secs(24 * 60 * 60);

fn is_draft(name: &str) -> bool {
    let numbers = name.strip_prefix(DRAFT[0]).and_then(|rest| rest.strip_suffix(DRAFT[1])?.split_once('-'));
    numbers.is_some_and(|(process, time)| process.parse::<u32>().is_ok() && time.parse::<u128>().is_ok())
}

/// PE 0's hold on a file that is being written. Dropping it removes the file.
struct Draft {
    file: File,
    /// Its hidden name beside the target. Until it is whole it has none if it can, so that a killed job leaves nothing.
    name: PathBuf,
    is_named: bool,
    target: PathBuf,
}

impl Draft {
    /// Makes an empty file that has the permissions of the one at `path`.
    fn new(path: &Path, is_named: bool) -> io::Result<Self> {
        if is_stream(path) {
            return Err(io::Error::other(NOT_ORDINARY));
        }
        let target = links(path).last().unwrap_or_default();
        let old = std::fs::metadata(&target).ok();
        // Renaming would replace a file that the user may not write.
        old.iter().try_for_each(|_| File::options().append(true).open(&target).map(drop))?;
        let unique = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name = target.with_file_name(format!("{}{}-{unique}{}", DRAFT[0], std::process::id(), DRAFT[1]));
        let file = match is_named {
            true => File::create_new(&name)?,
            false => File::options().write(true).custom_flags(libc::O_TMPFILE).open(name.with_file_name(""))?,
        };
        let draft = Self { file, name, is_named, target };
        if is_named {
            // The save can go on in a folder that cannot be listed.
            let _ = draft.remove_abandoned();
        }
        old.map_or(Ok(()), |old| draft.file.set_permissions(old.permissions())).map(|()| draft)
    }

    /// Removes the abandoned drafts beside this one, whose own time is by the same clock as theirs. A process lists a folder only once.
    fn remove_abandoned(&self) -> io::Result<()> {
        static LISTED: parking_lot::Mutex<BTreeSet<PathBuf>> = parking_lot::Mutex::new(BTreeSet::new());
        let folder = self.name.with_file_name(".");
        if !LISTED.lock().insert(folder.clone()) {
            return Ok(());
        }
        let now = self.file.metadata()?.modified()?;
        let is_old = |written| now.duration_since(written).is_ok_and(|age| age > ABANDONED);
        for entry in std::fs::read_dir(folder)?.flatten() {
            let is_draft = entry.file_name().to_str().is_some_and(is_draft);
            if is_draft && entry.metadata().and_then(|it| it.modified()).is_ok_and(is_old) {
                // It may be another user's.
                let _ = std::fs::remove_file(entry.path());
            }
        }
        Ok(())
    }

    fn path(&self) -> PathBuf {
        if self.is_named {
            self.name.clone()
        } else {
            format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()).into()
        }
    }

    fn commit(self) -> io::Result<()> {
        if !self.is_named {
            linkat(CWD, self.path(), CWD, &self.name, AtFlags::SYMLINK_FOLLOW)?;
        }
        std::fs::rename(&self.name, &self.target)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // After the rename there is none.
        let _ = std::fs::remove_file(&self.name);
    }
}

fn cannot_write(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| blame(path)(format!("cannot write it: {error}"))
}

/// Has PE 0 make a draft, and every PE open it.
#[track_caller]
fn open_draft(team: &Team, path: &Path, is_named: bool) -> Result<(Option<Draft>, File)> {
    let (mut draft, identity) = (None, |it: Metadata| (it.dev(), it.ino()));
    let (name, expected) = ask_first(team, path, || {
        let made = draft.insert(Draft::new(path, is_named).map_err(cannot_write(path))?);
        Ok((made.path().into_os_string(), made.file.metadata().map(identity).map_err(cannot_write(path))?))
    })?;
    // In another namespace of process ids, a path in `/proc` may lead to something else.
    let opened = match is_named || std::fs::metadata(&name).map(identity).ok() == Some(expected) {
        true => open_again(team, name.as_ref(), File::options().write(true)),
        false => Err(blame(path)("the draft cannot be reached")),
    };
    Ok((draft, agree(team, path, opened)?))
}

/// Has every PE `write` its part of a new file, which then takes the place of that at `path`. `write` must give every PE
/// the same outcome of any collective that it makes.
#[track_caller]
pub(super) fn save(team: &Team, path: &Path, write: &mut dyn FnMut(&File) -> Result<()>) -> Result<()> {
    let unnamed = (team.state().hierarchy.by_host.len() == 1).then(|| open_draft(team, path, false).ok()).flatten();
    let (draft, file) = if let Some(opened) = unnamed { opened } else { open_draft(team, path, true)? };
    // A network file system may report a full disk no sooner than the sync.
    let written = agree(team, path, write(&file).and_then(|()| file.sync_data().map_err(cannot_write(path))));
    let commit = || draft.filter(|_| written.is_ok()).map_or(Ok(()), Draft::commit).map_err(cannot_write(path));
    ask_first(team, path, commit).and(written)
}

pub(super) fn write_at(file: &File, path: &Path, bytes: &[u8], at: u64) -> Result<()> {
    file.write_all_at(bytes, at).map_err(cannot_write(path))
}

impl Team {
    /// Writes every PE's `bytes` to one file, in the order of the PEs. If that fails, a file that was there is left as it
    /// was. The path may also be that of a pipe or a device, or `-` for standard output, which PE 0 writes to. Collective.
    #[doc(alias = "write_ordered")]
    #[track_caller]
    pub fn write_file(&self, path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> Result<()> {
        write_file(self, path.as_ref(), bytes.as_ref())
    }
}

#[track_caller]
fn write_file(team: &Team, path: &Path, bytes: &[u8]) -> Result<()> {
    check_same(team, Call::new("write_file"), &[path])?;
    if ask_first(team, path, || Ok(is_stream(path)))? {
        return stream(team, path, bytes);
    }
    let at = team.exclusive_scan(bytes.len() as u64, Sum)?.unwrap_or(0);
    save(team, path, &mut |file| write_at(file, path, bytes, at))
}

/// A standard stream is not opened again, because the program's own writes would then go over these.
fn open_stream(path: &Path) -> io::Result<File> {
    match if path == Path::new("-") { Some(1) } else { descriptor(path) } {
        Some(1) => io::stdout().flush().and_then(|()| io::stdout().as_fd().try_clone_to_owned()).map(File::from),
        Some(2) => io::stderr().as_fd().try_clone_to_owned().map(File::from),
        _ => File::options().append(true).open(path),
    }
}

/// The PEs take turns to hand their bytes to PE 0.
#[track_caller]
fn stream(team: &Team, path: &Path, bytes: &[u8]) -> Result<()> {
    const STEP: usize = 4 << 20;
    let opened = (team.my_pe() == 0).then(|| open_stream(path)).transpose().map_err(blame(path));
    let (mut file, mut written) = (agree(team, path, opened)?, Ok(()));
    for (pe, len) in team.all_gather(bytes.len())?.into_iter().enumerate() {
        for start in (0..len).step_by(STEP) {
            let piece = if pe == team.my_pe() { &bytes[start..len.min(start + STEP)] } else { &[] };
            if let Some((pieces, file)) = team.gather_varying(0, piece)?.zip(file.as_mut()) {
                written = written.and_then(|()| file.write_all(&pieces[pe]));
            }
        }
    }
    agree(team, path, written.map_err(blame(path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_draft_removes_those_that_killed_jobs_left_and_nothing_else() {
        let folder = std::env::temp_dir().join(format!("lamellae-drafts-{}", std::process::id()));
        std::fs::create_dir(&folder).unwrap();
        let files = [
            (".lamellae-1-2.part", 25),
            (".lamellae-3-4.part", 23),
            ("video.part", 25),
            (".lamellae-my-notes.part", 25),
        ];
        for (name, hours) in files {
            let written = SystemTime::now() - Duration::from_secs(hours * 60 * 60);
            File::create(folder.join(name)).unwrap().set_modified(written).unwrap();
        }
        Draft::new(&folder.join("saved"), true).unwrap().commit().unwrap();
        let is_kept = files.map(|(name, _)| folder.join(name).exists());
        std::fs::remove_dir_all(folder).unwrap();
        assert_eq!(is_kept, [false, true, true, true]);
    }
}
