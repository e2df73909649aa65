//! Builds a command.

use std::time::Duration;

use bstr::BString;

/// A command's words, encoded but for their count, so that more can be added.
#[derive(Clone, Debug, Default)]
pub struct Command {
    words: usize,
    encoded: Vec<u8>,
}

/// Makes a [`Command`] of these [`Words`].
macro_rules! command {
    ($($words:expr),+ $(,)?) => {{
        let mut command = $crate::resp::Command::default();
        $(command.add($words);)+
        command
    }};
}
pub(crate) use command;

impl Command {
    pub fn add(&mut self, words: impl Words) -> &mut Self {
        words.add_to(self);
        self
    }

    /// Adds an option's keyword and its value, if it has one.
    pub fn option(&mut self, keyword: &str, value: Option<impl Words>) -> &mut Self {
        self.add(value.map(|value| (keyword, value)))
    }

    pub fn flag(&mut self, keyword: &str, is_set: bool) -> &mut Self {
        self.add(is_set.then_some(keyword))
    }

    pub fn clear(&mut self) {
        self.words = 0;
        self.encoded.clear();
    }

    pub fn write_to(&self, out: &mut Vec<u8>) {
        write_header(out, b'*', self.words as i64);
        out.extend_from_slice(&self.encoded);
    }
}

pub fn write_header(out: &mut Vec<u8>, kind: u8, number: i64) {
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    out.extend_from_slice(b"\r\n");
}

pub fn write_text(out: &mut Vec<u8>, text: &[u8]) {
    write_header(out, b'$', text.len() as i64);
    out.extend_from_slice(text);
    out.extend_from_slice(b"\r\n");
}

/// What stands for no word, one or several.
pub trait Words {
    fn add_to(&self, command: &mut Command);
}

impl Words for [u8] {
    fn add_to(&self, command: &mut Command) {
        command.words += 1;
        write_text(&mut command.encoded, self);
    }
}

impl Words for str {
    fn add_to(&self, command: &mut Command) {
        self.as_bytes().add_to(command);
    }
}

impl Words for BString {
    fn add_to(&self, command: &mut Command) {
        self.as_slice().add_to(command);
    }
}

macro_rules! numbers {
    ($($number:ty),+) => {$(
        impl Words for $number {
            fn add_to(&self, command: &mut Command) {
                itoa::Buffer::new().format(*self).add_to(command);
            }
        }
    )+};
}
numbers!(i32, u32, i64, u64, usize);

/// In milliseconds, rounded up, so that no lease, window or pause is shorter than asked.
impl Words for Duration {
    fn add_to(&self, command: &mut Command) {
        u64::try_from(self.as_micros().div_ceil(1000)).unwrap_or(u64::MAX).add_to(command);
    }
}

impl<T: Words + ?Sized> Words for &T {
    fn add_to(&self, command: &mut Command) {
        (**self).add_to(command);
    }
}

impl<T: Words> Words for Option<T> {
    fn add_to(&self, command: &mut Command) {
        if let Some(words) = self {
            words.add_to(command);
        }
    }
}

impl<A: Words, B: Words> Words for (A, B) {
    fn add_to(&self, command: &mut Command) {
        command.add(&self.0).add(&self.1);
    }
}
