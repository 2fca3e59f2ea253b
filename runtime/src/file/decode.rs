//! Turning the bytes of a file into those of its text.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

pub(super) type Text = Box<dyn BufRead>;

const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";

/// The first bytes of a reader, and a reader that still starts with them.
fn peek(mut reader: impl Read + 'static) -> io::Result<(Vec<u8>, Text)> {
    let mut head = Vec::new();
    reader.by_ref().take(100).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(BufReader::with_capacity(1 << 16, Cursor::new(head).chain(reader)))))
}

/// The text of a file, as UTF-8 with no byte-order mark; and, if the file holds it as it is, from which byte on.
pub(super) fn open(file: impl Read + 'static) -> io::Result<(Text, Option<u64>)> {
    let (head, packed) = peek(file)?;
    let (bytes, is_packed): (Box<dyn Read>, _) = match head[..] {
        [0x1f, 0x8b, ..] => (Box::new(flate2::bufread::MultiGzDecoder::new(packed)), true),
        [b'B', b'Z', b'h', _, 0x31, 0x41, 0x59, 0x26, ..] | [b'B', b'Z', b'h', _, 0x17, 0x72, 0x45, 0x38, ..] => {
            (Box::new(bzip2::bufread::MultiBzDecoder::new(packed)), true)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => (Box::new(lzma_rust2::XzReader::new(packed, true)), true),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(packed)?;
            // The most that `zstd --long` writes.
            (decoder.window_log_max(31).map(|()| Box::new(decoder))?, true)
        }
        _ => (packed, false),
    };
    let (head, bytes) = peek(bytes)?;
    let is_wide = head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff");
    let (start, text) = peek(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes))?;
    if start.contains(&0) {
        return Err(io::Error::other(
            "it is not text, but perhaps an archive, a spreadsheet, or UTF-16 with no byte-order mark; unpack it, or save it as UTF-8",
        ));
    }
    let skipped = if head.starts_with(UTF8_MARK) { UTF8_MARK.len() as u64 } else { 0 };
    Ok((text, (!is_packed && !is_wide).then_some(skipped)))
}
