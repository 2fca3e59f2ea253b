//! Merging what several writers write to one file, so that their lines do not mix.

use std::collections::BTreeMap;
use std::time::Duration;

/// A line longer than this goes out in pieces.
const LONGEST_LINE: usize = 64 << 20;

/// How long an unfinished line that somebody may be watching is held back.
pub(super) const HOLD: Duration = Duration::from_millis(100);

/// The start of a line.
#[derive(Default)]
struct Unfinished {
    text: Vec<u8>,
    /// When the oldest of that text came.
    since: Duration,
    /// The line has a carriage return, as a progress bar does.
    is_redrawn: bool,
    /// Part of it has gone out, and has been ended to make way for another writer.
    was_cut: bool,
}

#[derive(Default)]
pub(super) struct Lines {
    /// What is ready to be written.
    pub(super) merged: Vec<u8>,
    pub(super) is_terminal: bool,
    unfinished: BTreeMap<usize, Unfinished>,
    /// The writer whose line the merged text ends in the middle of.
    open: Option<usize>,
}

impl Lines {
    /// Takes what `writer` wrote.
    pub(super) fn add(&mut self, writer: usize, mut bytes: &[u8], now: Duration) {
        let mut line = self.unfinished.remove(&writer).unwrap_or_default();
        if std::mem::take(&mut line.was_cut) && line.text.is_empty() {
            bytes = bytes.strip_prefix(b"\n").unwrap_or(bytes);
        }
        if let Some(last) = bytes.iter().rposition(|&byte| byte == b'\n') {
            self.pass(writer, &std::mem::take(&mut line).text);
            self.pass(writer, bytes.split_off(..=last).expect("it was found there"));
        }
        if line.text.is_empty() {
            line.since = now;
        }
        line.is_redrawn |= bytes.contains(&b'\r');
        line.text.extend_from_slice(bytes);
        if line.text.len() > LONGEST_LINE {
            self.pass(writer, &std::mem::take(&mut line.text));
        }
        if !line.text.is_empty() || self.open == Some(writer) {
            self.unfinished.insert(writer, line);
        }
    }

    fn pass(&mut self, writer: usize, bytes: &[u8]) {
        let Some(&last) = bytes.last() else { return };
        if let Some(other) = self.open.filter(|&other| other != writer) {
            self.merged.push(b'\n');
            self.unfinished.entry(other).and_modify(|line| line.was_cut = true);
        }
        self.merged.extend_from_slice(bytes);
        self.open = (last != b'\n').then_some(writer);
    }

    /// Passes on the prompts and progress bars that have been held long enough. Returns whether any is still held.
    pub(super) fn show_watched(&mut self, now: Duration) -> bool {
        let (mut due, mut is_held) = (Vec::new(), false);
        for (&writer, line) in &mut self.unfinished {
            if !line.text.is_empty() && (self.is_terminal || line.is_redrawn) {
                if now.saturating_sub(line.since) >= HOLD {
                    due.push((writer, std::mem::take(&mut line.text)));
                } else {
                    is_held = true;
                }
            }
        }
        due.into_iter().for_each(|(writer, text)| self.pass(writer, &text));
        is_held
    }

    /// Passes on the rest from a writer that has gone.
    pub(super) fn end(&mut self, writer: usize) {
        let line = self.unfinished.remove(&writer).unwrap_or_default();
        self.pass(writer, &line.text);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_line_that_is_watched_goes_out_unfinished() {
        for (is_terminal, start, merged) in [
            (false, "ab", "other\nab\n"),
            (true, "ab", "ab\nother\n"),
            (false, "\r50%", "\r50%\nother\n"),
            (false, "ab\r", "ab\r\nother\n"),
        ] {
            let mut lines = Lines { is_terminal, ..Lines::default() };
            lines.add(0, start.as_bytes(), Duration::ZERO);
            assert_eq!(lines.show_watched(HOLD / 2), start != "ab" || is_terminal);
            assert!(lines.merged.is_empty() && !lines.show_watched(HOLD));
            lines.add(1, b"other\n", HOLD);
            lines.add(0, b"\n", HOLD);
            assert_eq!(String::from_utf8_lossy(&lines.merged), merged);
        }
    }
}
