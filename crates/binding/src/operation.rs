//! Every call that needs no lease.

use std::time::Duration;

use redis_semaphore_client::{BString, Call, Client, Status, readable};
use serde::{Deserialize, Serialize};

use crate::{Result, duration, read};

#[derive(Deserialize)]
struct Order {
    /// The semaphore, or for `list` a pattern.
    name: BString,
    #[serde(flatten)]
    operation: Operation,
}

/// Each is the Rust client's method of that name. With a group it is that group's.
#[derive(Deserialize)]
#[serde(tag = "operation", rename_all = "snake_case")]
enum Operation {
    List,
    Status { group: Option<BString> },
    Details { count: u32 },
    Standing { owner: BString },
    Check { owner: BString, token: u64 },
    Refresh { owner: BString, ttl: Option<f64> },
    SetLimit { limit: u64, group: Option<BString> },
    SetLimitIfUnset { limit: u64 },
    AddToLimit { delta: i64 },
    UnsetLimit { group: Option<BString> },
    Pause { length: f64, group: Option<BString> },
    Resume { group: Option<BString> },
    Revoke { owner: BString },
    Evict { owner: BString, timeout: Option<f64> },
    ForceRelease { owner: BString },
    Cleanup,
    Reset,
}

#[derive(Serialize)]
struct Listed {
    name: String,
    status: Status,
}

/// Runs `{"operation": "set_limit", "name": "jobs", "limit": 3}` or the like, and gives the result as JSON.
pub async fn perform(client: Client, order: String) -> Result<String> {
    let Order { name, operation } = read(&order)?;
    let semaphore = client.semaphore(&name);
    match operation {
        Operation::List => {
            let found = client.list(name).await?.into_iter();
            let listed = found.map(|(name, status)| Listed { name: readable(&name), status });
            Ok(text(Vec::from_iter(listed)))
        }
        Operation::Status { group: None } => json(semaphore.status()).await,
        Operation::Status { group: Some(id) } => json(semaphore.group(id).status()).await,
        Operation::Details { count } => json(semaphore.details_without_groups(count)).await,
        Operation::Standing { owner } => json(semaphore.standing(owner)).await,
        Operation::Check { owner, token } => json(semaphore.check(owner, token)).await,
        Operation::Refresh { owner, ttl } => {
            json(semaphore.refresh(owner, ttl.map(duration))).await
        }
        Operation::SetLimit { limit, group: None } => json(semaphore.set_limit(limit)).await,
        Operation::SetLimit { limit, group: Some(id) } => {
            json(semaphore.group(id).set_limit(limit)).await
        }
        Operation::SetLimitIfUnset { limit } => json(semaphore.set_limit_if_unset(limit)).await,
        Operation::AddToLimit { delta } => json(semaphore.add_to_limit(delta)).await,
        Operation::UnsetLimit { group: None } => json(semaphore.unset_limit()).await,
        Operation::UnsetLimit { group: Some(id) } => json(semaphore.group(id).unset_limit()).await,
        Operation::Pause { length, group: None } => json(semaphore.pause(duration(length))).await,
        Operation::Pause { length, group: Some(id) } => {
            json(semaphore.group(id).pause(duration(length))).await
        }
        Operation::Resume { group: None } => json(semaphore.resume()).await,
        Operation::Resume { group: Some(id) } => json(semaphore.group(id).resume()).await,
        Operation::Revoke { owner } => json(semaphore.revoke(owner)).await,
        Operation::Evict { owner, timeout } => {
            json(semaphore.evict_timeout(owner, timeout.map_or(Duration::MAX, duration))).await
        }
        Operation::ForceRelease { owner } => json(semaphore.force_release(owner)).await,
        Operation::Cleanup => json(semaphore.cleanup()).await,
        Operation::Reset => json(semaphore.reset()).await,
    }
}

async fn json(call: Call<redis_semaphore_client::Result<impl Serialize>>) -> Result<String> {
    Ok(text(call.await?))
}

fn text(result: impl Serialize) -> String {
    serde_json::to_string(&result).expect("a result has only text and numbers")
}
