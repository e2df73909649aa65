//! How serde reads and writes the fields that have no obvious form.
//!
//! The server's replies and the other languages' options both give times in milliseconds.

use std::time::{Duration, SystemTime};

use bstr::{BString, ByteSlice};
use serde::{Deserialize, Deserializer, Serializer};

/// None for nil, and for the -1 that stands for "never".
pub fn optional_ms<'de, D: Deserializer<'de>>(reader: D) -> Result<Option<Duration>, D::Error> {
    let ms = Option::<f64>::deserialize(reader)?.filter(|&ms| ms >= 0.0);
    Ok(ms.map(|ms| Duration::from_micros((ms * 1000.0).round() as u64)))
}

pub fn ms<'de, D: Deserializer<'de>>(reader: D) -> Result<Duration, D::Error> {
    optional_ms(reader).map(Option::unwrap_or_default)
}

pub fn unix_ms<'de, D: Deserializer<'de>>(reader: D) -> Result<Option<SystemTime>, D::Error> {
    Ok(optional_ms(reader)?.map(|since| SystemTime::UNIX_EPOCH + since))
}

/// A name, an owner or a group as text. Other clients may have used any bytes, which come out as `\xff`.
pub fn readable(bytes: &[u8]) -> String {
    let chunks = bytes.as_bstr().utf8_chunks();
    chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
}

pub fn text<S: Serializer>(bytes: &BString, writer: S) -> Result<S::Ok, S::Error> {
    writer.serialize_str(&readable(bytes))
}

pub fn optional_text<S: Serializer>(bytes: &Option<BString>, writer: S) -> Result<S::Ok, S::Error> {
    match bytes {
        Some(bytes) => text(bytes, writer),
        None => writer.serialize_none(),
    }
}
