//! Finds semaphores by their keys.

use std::collections::BTreeMap;

use bstr::BString;
use futures_util::future::{join_all, try_join, try_join_all};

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
/// A step of this many keys takes the server about a millisecond.
const KEYS_PER_SCAN: usize = 2_000;

pub async fn list(handle: Handle, pattern: BString) -> Result<Vec<(BString, Status)>> {
    let names = candidates(&handle, &pattern).await?;
    let mut found = Vec::new();
    for batch in Vec::from_iter(names).chunks(BATCH) {
        let all = batch.iter().map(|(name, has_owners)| describe(&handle, name, *has_owners));
        for described in join_all(all).await {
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
/// its sorted set. Gives each name with whether it has that.
async fn candidates(handle: &Handle, pattern: &[u8]) -> Result<BTreeMap<BString, bool>> {
    let layout = handle.driver().layout().await?;
    let searches = layout
        .primaries()
        .into_iter()
        .map(|address| search(Server::new(handle.clone(), address.clone()), pattern));
    let mut names = BTreeMap::new();
    for (hashes, sets) in try_join_all(Vec::from_iter(searches)).await? {
        hashes.into_iter().for_each(|name| _ = names.entry(name).or_default());
        names.extend(sets.into_iter().map(|name| (name, true)));
    }
    names.retain(|name, _| !name.starts_with(PROBE_PREFIX.as_bytes()));
    Ok(names)
}

async fn search(node: Server, pattern: &[u8]) -> Result<(Vec<BString>, Vec<BString>)> {
    // Otherwise a server without the module would look like one without semaphores.
    node.module_version().await?.ok_or(Error::NoModule)?;
    try_join(scan(&node, pattern, b"", "hash"), scan(&node, pattern, OWNERS_SUFFIX, "zset")).await
}

async fn scan(node: &Server, pattern: &[u8], suffix: &[u8], kind: &str) -> Result<Vec<BString>> {
    let (mut names, mut cursor) = (Vec::new(), 0_u64);
    loop {
        let pattern = [pattern, suffix].concat();
        let keys: Vec<BString>;
        (cursor, keys) = node
            .ask(command![
                "SCAN",
                cursor,
                "MATCH",
                &pattern[..],
                "TYPE",
                kind,
                "COUNT",
                KEYS_PER_SCAN
            ])
            .await?;
        names.extend(keys.iter().filter_map(|key| key.strip_suffix(suffix)).map(BString::from));
        if cursor == 0 {
            return Ok(names);
        }
    }
}

async fn describe(
    handle: &Handle,
    name: &BString,
    has_owners: bool,
) -> Result<Option<(BString, Status)>> {
    let is_marked = handle.target(name).ask(command!["HEXISTS", name, SUMMARY_FIELD]).await?;
    if !(is_marked || has_owners) {
        return Ok(None);
    }
    let status: Status = handle.target(name).ask(command!["SEM.STATUS", name]).await?;
    // Any sorted set whose name ends in `:owners` reads as a semaphore that nobody holds.
    Ok((is_marked || status.holders > 0).then(|| (name.clone(), status)))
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
