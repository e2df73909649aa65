//! Reads the module's maps, in RESP2 and RESP3 alike.

use std::mem;
use std::time::{Duration, SystemTime};

use bstr::BString;
use redis::{FromRedisValue, Value, from_redis_value};

use crate::error::{Error, Result};

pub struct Fields(Vec<(Value, Value)>);

impl Fields {
    pub fn of(reply: Value) -> Result<Self> {
        let fields =
            reply.into_map_iter().map_err(|it| Error::Protocol(format!("not a map: {it:?}")));
        Ok(Self(fields?.collect()))
    }

    /// A field that is missing reads as nil.
    pub fn take<T: FromRedisValue>(&mut self, field: &str) -> Result<T> {
        let found = self.0.iter_mut().find(|(name, _)| match name {
            Value::BulkString(name) => name == field.as_bytes(),
            Value::SimpleString(name) => name == field,
            _ => false,
        });
        from_redis_value(found.map_or(Value::Nil, |(_, value)| mem::replace(value, Value::Nil)))
            .map_err(|error| Error::Protocol(format!("{field}: {error}")))
    }

    pub fn bytes(&mut self, field: &str) -> Result<BString> {
        self.take(field).map(BString::new)
    }

    /// Milliseconds; none for nil, and for the -1 that stands for "never".
    pub fn duration(&mut self, field: &str) -> Result<Option<Duration>> {
        let ms: Option<i64> = self.take(field)?;
        Ok(ms.and_then(|ms| ms.try_into().ok()).map(Duration::from_millis))
    }

    pub fn time(&mut self, field: &str) -> Result<Option<SystemTime>> {
        Ok(self.duration(field)?.map(|since| SystemTime::UNIX_EPOCH + since))
    }

    /// Of a grant or a lease; empty without any.
    pub fn slots(&mut self) -> Result<Vec<u64>> {
        let (first, all): (Option<u64>, Option<_>) = (self.take("slot")?, self.take("slots")?);
        Ok(all.unwrap_or_else(|| first.into_iter().collect()))
    }

    pub fn list<T>(&mut self, field: &str, read: fn(Self) -> Result<T>) -> Result<Vec<T>> {
        self.take::<Vec<Value>>(field)?.into_iter().map(|item| read(Self::of(item)?)).collect()
    }
}

/// Reads what an acquire of this many names was granted.
pub fn grants(reply: Value, names: usize) -> Result<Vec<Fields>> {
    match reply {
        grant if names == 1 => Ok(vec![Fields::of(grant)?]),
        Value::Array(grants) if grants.len() == names => {
            grants.into_iter().map(Fields::of).collect()
        }
        _ => Err(Error::Protocol(format!("not {names} grants"))),
    }
}

/// Reads the reply to `HELLO`, which gives version 1.2.3 as 10203.
pub fn module_number(hello: Value) -> Result<Option<u64>> {
    let read = |mut module: Fields| Ok((module.bytes("name")?, module.take::<u64>("ver")?));
    let modules = Fields::of(hello)?.list("modules", read)?;
    Ok(modules.into_iter().find_map(|(name, number)| (name == "semaphore").then_some(number)))
}

pub fn module_version(hello: Value) -> Result<Option<String>> {
    let text = |number| format!("{}.{}.{}", number / 10_000, number / 100 % 100, number % 100);
    Ok(module_number(hello)?.map(text))
}
