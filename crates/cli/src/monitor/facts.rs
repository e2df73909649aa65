//! What a node has said of itself.

use std::collections::{BTreeMap, HashMap};

use redis_semaphore_client::Error;

use super::cluster::ClusterView;

/// With its address.
pub type Node = (String, Result<Facts, Error>);

/// What one node says of itself.
#[derive(Default)]
pub struct Facts {
    pub module: Option<String>,
    pub info: HashMap<String, String>,
    /// None outside a cluster.
    pub cluster: Option<Result<ClusterView, Error>>,
    /// The outcome of a trial lease, if it is a primary that serves any name.
    pub probe: Option<Result<(), Error>>,
    /// Only `doctor` asks for these two.
    pub settings: Option<Result<BTreeMap<String, String>, Error>>,
    pub denials: Option<Result<Denials, Error>>,
}

/// What a client needs and the user may not use.
#[derive(Default)]
pub struct Denials {
    pub commands: Vec<&'static str>,
    pub keys: Vec<Vec<u8>>,
}

impl Facts {
    pub fn is_primary(&self) -> bool {
        self.field("role") == Some("master")
    }

    pub fn server_version(&self) -> String {
        // Valkey also gives the Redis version that it forked from.
        match self.field("valkey_version") {
            Some(version) => format!("Valkey {version}"),
            None => format!("Redis {}", self.field("redis_version").unwrap_or("?")),
        }
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.info.get(name).map(String::as_str)
    }

    pub fn count(&self, name: &str) -> i64 {
        self.field(name).and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    /// Whether it is a primary that some of its Sentinels don't back.
    pub fn misses_sentinels(&self) -> bool {
        self.is_primary()
            && self.cluster.is_none()
            && self.count("semaphore_voters_backing") < self.count("semaphore_voters")
    }

    /// What a primary's lease rests on, if it has voters or replicas.
    pub fn primary_lease(&self) -> Option<String> {
        let [voters, backing, in_sync, out_of_sync, age_ms] = [
            "voters",
            "voters_backing",
            "replicas_in_sync",
            "replicas_out_of_sync",
            "proof_age_ms",
        ]
        .map(|field| self.count(&format!("semaphore_{field}")));
        let replicas = format!("{in_sync} of {} replicas are in sync", in_sync + out_of_sync);
        let proof = match age_ms {
            ..0 => "it has no proof".into(),
            _ => format!("its proof is {:.1} s old", age_ms as f64 / 1000.0),
        };
        let mut text = match voters {
            0 => format!("it has no voters, and {replicas}"),
            _ => format!("{backing} of {voters} voters back it, {replicas}, and {proof}"),
        };
        if self.count("semaphore_long_leases") > 0 {
            text += ". Keep `dir` on a volume: replicas alone don't protect its long leases";
        }
        (self.is_primary() && voters + in_sync + out_of_sync > 0).then_some(text)
    }

    pub fn setting(&self, name: &str) -> Option<&String> {
        self.settings()?.get(name)
    }

    pub fn settings(&self) -> Option<&BTreeMap<String, String>> {
        self.settings.as_ref()?.as_ref().ok()
    }

    pub fn cluster(&self) -> Option<&ClusterView> {
        self.cluster.as_ref()?.as_ref().ok()
    }
}
