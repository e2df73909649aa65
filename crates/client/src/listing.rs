//! Finds semaphores by their keys.

use std::collections::BTreeSet;
use std::sync::Arc;

use bstr::BString;
use futures_util::future::join_all;
use redis::{Value, cmd, from_redis_value};

use crate::error::{Error, Result};
use crate::inspection::Permission;
use crate::network::{Network, Node};
use crate::reply::{Fields, module_version};
use crate::status::Status;
use crate::target::Target;

const OWNERS_SUFFIX: &[u8] = b":owners";
/// The field that marks a hash as a semaphore's.
const SUMMARY_FIELD: &str = "semaphore";
const BATCH: usize = 500;

pub async fn list(network: Arc<Network>, pattern: BString) -> Result<Vec<(BString, Status)>> {
    let names = network.retrying(|| candidates(&network, &pattern)).await?;
    let mut found = Vec::new();
    for batch in Vec::from_iter(names).chunks(BATCH) {
        for described in join_all(batch.iter().map(|name| describe(&network, name))).await {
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
async fn candidates(network: &Arc<Network>, pattern: &[u8]) -> Result<BTreeSet<BString>> {
    let mut names = BTreeSet::new();
    for node in network.primaries().await? {
        // Otherwise a server without the module would look like one without semaphores.
        if module_version(node.call(&cmd("HELLO")).await?)?.is_none() {
            return Err(Error::NoModule);
        }
        names.extend(scan(&node, pattern, b"", "hash").await?);
        names.extend(scan(&node, pattern, OWNERS_SUFFIX, "zset").await?);
    }
    Ok(names)
}

async fn scan(node: &Node, pattern: &[u8], suffix: &[u8], kind: &str) -> Result<Vec<BString>> {
    let (mut names, mut cursor) = (Vec::new(), 0_u64);
    loop {
        let mut command = cmd("SCAN");
        command.arg(cursor).arg("MATCH").arg([pattern, suffix].concat());
        command.arg("TYPE").arg(kind).arg("COUNT").arg(BATCH);
        let keys: Vec<Vec<u8>>;
        (cursor, keys) = from_redis_value(node.call(&command).await?)?;
        names.extend(keys.iter().filter_map(|key| key.strip_suffix(suffix)).map(BString::from));
        if cursor == 0 {
            return Ok(names);
        }
    }
}

async fn describe(network: &Arc<Network>, name: &BString) -> Result<Option<(BString, Status)>> {
    let target = Target { network: Arc::clone(network), name: name.clone() };
    let reply = target.call_with_retries(&target.command("SEM.STATUS")).await?;
    let status = Status::read(&mut Fields::of(reply)?)?;
    // Any sorted set whose name ends in `:owners` reads as a semaphore that nobody holds.
    let is_real = status.holders > 0
        || target.call_with_retries(target.command("HEXISTS").arg(SUMMARY_FIELD)).await?
            == Value::Int(1);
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
