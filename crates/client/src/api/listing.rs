//! Finds semaphores by their keys.

use std::collections::BTreeSet;

use bstr::BString;
use futures_util::future::join_all;

use super::handle::Handle;
use super::inspection::{Permission, Server};
use crate::error::{Error, Result};
use crate::resp::command;
use crate::status::Status;

const OWNERS_SUFFIX: &[u8] = b":owners";
/// The field that marks a hash as a semaphore's.
const SUMMARY_FIELD: &str = "semaphore";
/// The usual start of the names for [`Server::probe`], which are left out of a list.
pub const PROBE_PREFIX: &str = "sem:probe:";
const BATCH: usize = 500;

pub async fn list(handle: Handle, pattern: BString) -> Result<Vec<(BString, Status)>> {
    let names = candidates(&handle, &pattern).await?;
    let mut found = Vec::new();
    for batch in Vec::from_iter(names).chunks(BATCH) {
        for described in join_all(batch.iter().map(|name| describe(&handle, name))).await {
            match described {
                Ok(semaphore) => found.extend(semaphore),
                Err(error) if is_not_ours(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(found)
}

/// A semaphore with only a set limit has just its hash; one that only Lua clients hold, just
/// its sorted set.
async fn candidates(handle: &Handle, pattern: &[u8]) -> Result<BTreeSet<BString>> {
    let mut names = BTreeSet::new();
    for address in handle.driver().layout().await?.primaries() {
        let node = Server::new(handle.clone(), address.clone());
        // Otherwise a server without the module would look like one without semaphores.
        if node.module_version().await?.is_none() {
            return Err(Error::NoModule);
        }
        names.extend(scan(&node, pattern, b"", "hash").await?);
        names.extend(scan(&node, pattern, OWNERS_SUFFIX, "zset").await?);
    }
    names.retain(|name| !name.starts_with(PROBE_PREFIX.as_bytes()));
    Ok(names)
}

async fn scan(node: &Server, pattern: &[u8], suffix: &[u8], kind: &str) -> Result<Vec<BString>> {
    let (mut names, mut cursor) = (Vec::new(), 0_u64);
    loop {
        let pattern = [pattern, suffix].concat();
        let keys: Vec<BString>;
        (cursor, keys) = node
            .ask(command!["SCAN", cursor, "MATCH", &pattern[..], "TYPE", kind, "COUNT", BATCH])
            .await?;
        names.extend(keys.iter().filter_map(|key| key.strip_suffix(suffix)).map(BString::from));
        if cursor == 0 {
            return Ok(names);
        }
    }
}

async fn describe(handle: &Handle, name: &BString) -> Result<Option<(BString, Status)>> {
    let status: Status = handle.target(name).ask(command!["SEM.STATUS", name]).await?;
    // Any sorted set whose name ends in `:owners` reads as a semaphore that nobody holds.
    let is_real = status.holders > 0
        || handle.target(name).ask(command!["HEXISTS", name, SUMMARY_FIELD]).await?;
    Ok(is_real.then(|| (name.clone(), status)))
}

/// Another application's hash, or a key that this user may not read.
fn is_not_ours(error: &Error) -> bool {
    let Error::Server { code, message } = error else { return false };
    match code.as_str() {
        "WRONGTYPE" | "CROSSSLOT" => true,
        "NOPERM" => Permission::denied_by(message) == Permission::NotThisKey,
        "ERR" => message.contains("name takes"),
        _ => false,
    }
}
