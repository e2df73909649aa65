use std::fmt;
use std::ops::Index;

use redis::Value;

/// A server's reply, errors included. `reply["field"]` reads a map in RESP2 and RESP3 alike.
#[derive(Clone, PartialEq)]
pub enum Reply {
    Nil,
    Int(i64),
    Bytes(Vec<u8>),
    Error(String),
    List(Vec<Reply>),
    Map(Vec<(Reply, Reply)>),
}

impl Reply {
    pub fn is_nil(&self) -> bool {
        *self == Self::Nil
    }

    /// The first word of an error, such as `WRONGTYPE`.
    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Error(message) => message.split(' ').next(),
            _ => None,
        }
    }

    #[track_caller]
    pub fn error(&self) -> &str {
        let Self::Error(message) = self else { panic!("not an error: {self:?}") };
        message
    }

    /// An integer, or a string that spells one.
    #[track_caller]
    pub fn int(&self) -> i64 {
        match self {
            Self::Int(number) => *number,
            _ => self.text().parse().unwrap_or_else(|_| panic!("not a number: {self:?}")),
        }
    }

    #[track_caller]
    pub fn text(&self) -> String {
        let Self::Bytes(bytes) = self else { panic!("not a string: {self:?}") };
        String::from_utf8_lossy(bytes).into_owned()
    }

    #[track_caller]
    pub fn list(&self) -> &[Reply] {
        let Self::List(items) = self else { panic!("not an array: {self:?}") };
        items
    }

    /// The entries of a map, in the server's order.
    #[track_caller]
    pub fn fields(&self) -> Vec<(String, &Reply)> {
        match self {
            Self::Map(entries) => {
                entries.iter().map(|(name, value)| (name.text(), value)).collect()
            }
            Self::List(items) => {
                items.chunks_exact(2).map(|pair| (pair[0].text(), &pair[1])).collect()
            }
            _ => panic!("not a map: {self:?}"),
        }
    }

    #[track_caller]
    pub fn get(&self, field: &str) -> Option<&Reply> {
        self.fields().into_iter().find_map(|(name, value)| (name == field).then_some(value))
    }
}

impl From<Value> for Reply {
    fn from(value: Value) -> Self {
        let text = |text: String| Self::Bytes(text.into_bytes());
        match value {
            Value::Nil => Self::Nil,
            Value::Int(number) => Self::Int(number),
            Value::Boolean(flag) => Self::Int(flag.into()),
            Value::Okay => text("OK".into()),
            Value::Double(number) => text(number.to_string()),
            Value::SimpleString(line) | Value::VerbatimString { text: line, .. } => text(line),
            Value::BulkString(bytes) => Self::Bytes(bytes),
            Value::Array(items) | Value::Set(items) | Value::Push { data: items, .. } => {
                Self::List(items.into_iter().map(Self::from).collect())
            }
            Value::Map(entries) => Self::Map(
                entries.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            ),
            Value::ServerError(error) => {
                Self::Error(format!("{} {}", error.code(), error.details().unwrap_or_default()))
            }
            other => panic!("unexpected kind of reply: {other:?}"),
        }
    }
}

impl Index<&str> for Reply {
    type Output = Reply;

    #[track_caller]
    fn index(&self, field: &str) -> &Reply {
        let Some(value) = self.get(field) else { panic!("no field {field} in {self:?}") };
        value
    }
}

impl PartialEq<i64> for Reply {
    fn eq(&self, number: &i64) -> bool {
        *self == Self::Int(*number)
    }
}

impl PartialEq<&str> for Reply {
    fn eq(&self, text: &&str) -> bool {
        matches!(self, Self::Bytes(bytes) if bytes == text.as_bytes())
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nil => write!(out, "(nil)"),
            Self::Int(number) => write!(out, "{number}"),
            Self::Bytes(bytes) => write!(out, "\"{}\"", bytes.escape_ascii()),
            Self::Error(message) => write!(out, "(error) {message}"),
            Self::List(items) => out.debug_list().entries(items).finish(),
            Self::Map(entries) => {
                out.debug_map().entries(entries.iter().map(|(name, value)| (name, value))).finish()
            }
        }
    }
}
