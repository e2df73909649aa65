//! Finds where one reply ends and the next begins.

use crate::error::{Error, Result};

/// One element of a reply. An array's or a map's own elements follow it.
#[derive(Clone, Copy, Debug)]
pub enum Element<'a> {
    Nil,
    /// An integer's digits, or a simple string.
    Line(&'a [u8]),
    Text(&'a [u8]),
    Error(&'a [u8]),
    /// This many elements follow. A map has two for each entry.
    Aggregate(usize),
}

/// Takes the first element off the input, or gives none if it has not all come yet.
pub fn next_element<'a>(input: &mut &'a [u8]) -> Result<Option<Element<'a>>> {
    let Some((&kind, after_kind)) = input.split_first() else { return Ok(None) };
    if !b"+-:,#_$=*~%>".contains(&kind) {
        return Err(malformed(input));
    }
    let Some(end) = after_kind.iter().position(|&byte| byte == b'\r') else { return Ok(None) };
    let (line, Some(mut rest)) = (&after_kind[..end], after_kind.get(end + 2..)) else {
        return Ok(None);
    };
    let length = || atoi::atoi::<u32>(line).map(|it| it as usize).ok_or_else(|| malformed(input));
    let element = match kind {
        b'-' => Element::Error(line),
        b'_' => Element::Nil,
        b'$' | b'*' if line == b"-1" => Element::Nil,
        b'$' | b'=' => {
            let length = length()?;
            let Some(text) = rest.split_off(..length + 2) else { return Ok(None) };
            // A verbatim string begins with its format, such as `txt:`.
            let start = if kind == b'=' { length.min(4) } else { 0 };
            Element::Text(&text[start..length])
        }
        b'*' | b'~' | b'>' => Element::Aggregate(length()?),
        b'%' => Element::Aggregate(length()? * 2),
        _ => Element::Line(line),
    };
    *input = rest;
    Ok(Some(element))
}

/// Takes up to `missing` values off the input, with all that they contain, and counts them off.
pub fn skip(input: &mut &[u8], missing: &mut usize) -> Result<()> {
    while *missing > 0
        && let Some(element) = next_element(input)?
    {
        *missing -= 1;
        if let Element::Aggregate(length) = element {
            *missing += length;
        }
    }
    Ok(())
}

fn malformed(input: &[u8]) -> Error {
    let start = input[..input.len().min(20)].escape_ascii();
    Error::Protocol(format!(
        "\"{start}\" is not Redis's protocol: check the URL's port, and its rediss://"
    ))
}

/// The bytes that a connection has received, cut into whole replies.
#[derive(Default)]
pub struct Frames {
    buffer: Vec<u8>,
    /// Where the next reply begins, how far it has been scanned, and how many values it still lacks there.
    start: usize,
    scanned: usize,
    missing: usize,
}

impl Frames {
    pub fn receive(&mut self, bytes: &[u8]) {
        self.buffer.drain(..self.start);
        self.scanned -= self.start;
        self.start = 0;
        self.buffer.extend_from_slice(bytes);
    }

    pub fn next(&mut self) -> Result<Option<&[u8]>> {
        let mut rest = &self.buffer[self.scanned..];
        self.missing = self.missing.max(1);
        skip(&mut rest, &mut self.missing)?;
        self.scanned = self.buffer.len() - rest.len();
        if self.missing > 0 {
            return Ok(None);
        }
        let start = std::mem::replace(&mut self.start, self.scanned);
        Ok(Some(&self.buffer[start..self.scanned]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_are_the_same_however_the_bytes_are_cut() {
        let replies: [&[u8]; 6] = [
            b"+OK\r\n",
            b"$-1\r\n",
            b"*0\r\n",
            b"%1\r\n$4\r\n\r\n\r\n\r\n*2\r\n:1\r\n_\r\n",
            b"-ERR no\r\n",
            b"$0\r\n\r\n",
        ];
        let stream = replies.concat();
        for size in 1..=stream.len() {
            let (mut frames, mut found) = (Frames::default(), Vec::new());
            for chunk in stream.chunks(size) {
                frames.receive(chunk);
                while let Some(frame) = frames.next().unwrap() {
                    found.push(frame.to_vec());
                }
            }
            assert_eq!(found, replies, "in chunks of {size}");
        }
    }

    #[test]
    fn another_protocol_is_refused_at_its_first_byte() {
        for start in [&b"HTTP/1.1 400"[..], b"\x15\x03\x03", b"$x\r\n"] {
            let mut frames = Frames::default();
            frames.receive(start);
            assert!(matches!(frames.next(), Err(Error::Protocol(_))));
        }
    }
}
