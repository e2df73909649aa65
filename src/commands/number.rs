use redis_semaphore_core::{MAX_DURATION_MS, MAX_NAMES, MAX_PERMITS, MAX_TOKEN};

/// A numeric argument, and what it takes.
#[derive(Debug)]
pub struct Number {
    pub name: &'static str,
    pub unit: &'static str,
    pub min: i64,
    pub max: i64,
}

const fn count(name: &'static str, min: i64, max: i64) -> Number {
    Number { name, unit: "", min, max }
}

const fn milliseconds(name: &'static str, min: i64) -> Number {
    Number { name, unit: " of milliseconds", min, max: MAX_DURATION_MS }
}

pub const LIMIT: Number = count("LIMIT", 1, MAX_PERMITS);
pub const GROUP_LIMIT: Number = count("GROUPLIMIT", 1, MAX_PERMITS);
pub const NUMKEYS: Number = count("numkeys", 1, MAX_NAMES as i64);
pub const PERMITS: Number = count("PERMITS", 1, MAX_PERMITS);
pub const PRIORITY: Number = count("PRIORITY", i32::MIN as i64, i32::MAX as i64);
pub const TOKEN: Number = count("TOKEN", 0, MAX_TOKEN);
pub const COUNT: Number = count("COUNT", 1, 10_000);
pub const SET_LIMIT: Number = count("the limit", 0, MAX_PERMITS);
pub const DELTA: Number = count("delta", -MAX_PERMITS, MAX_PERMITS);
pub const TTL: Number = milliseconds("TTL", 1);
pub const BLOCK: Number = milliseconds("BLOCK", 0);
pub const SENIORITY: Number = milliseconds("SENIORITY", 0);
