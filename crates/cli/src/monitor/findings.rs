//! What `doctor` makes of the facts.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use redis_semaphore_client::Error;

use self::Severity::{Unsafe, Warning};
use crate::show::text::shown;

const PERSIST_IT: &str = "and the same in redis.conf";

/// What one node says of itself.
pub struct Facts {
    pub module: Option<String>,
    pub info: HashMap<String, String>,
    pub settings: Result<BTreeMap<String, String>, Error>,
    pub denials: Result<Denials, Error>,
}

/// What a client needs and the user may not use.
#[derive(Default)]
pub struct Denials {
    pub commands: Vec<&'static str>,
    pub keys: Vec<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Unsafe,
    Warning,
}

pub struct Finding {
    pub severity: Severity,
    /// None for a finding about the whole set-up.
    pub nodes: Vec<String>,
    pub problem: String,
    pub fix: String,
}

impl Severity {
    pub fn word(self) -> &'static str {
        match self {
            Unsafe => "unsafe",
            Warning => "warning",
        }
    }

    fn finding(self, problem: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { severity: self, nodes: Vec::new(), problem: problem.into(), fix: fix.into() }
    }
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

    fn field(&self, name: &str) -> Option<&str> {
        self.info.get(name).map(String::as_str)
    }

    fn count(&self, name: &str) -> i64 {
        self.field(name).and_then(|count| count.parse().ok()).unwrap_or(0)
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

    fn setting(&self, name: &str) -> Option<&String> {
        self.settings.as_ref().ok()?.get(name)
    }
}

pub fn replicas_unknown(error: &Error) -> Finding {
    Unsafe.finding(
        format!("the replicas can't be found, so they are not checked: {error}"),
        "allow the URL's user +info +cluster|shards, and the Sentinels' user +sentinel|replicas",
    )
}

/// A finding that several nodes share is given once.
pub fn of(nodes: &[(String, Result<Facts, Error>)], user: Option<&str>) -> Vec<Finding> {
    let mut all = Vec::<Finding>::new();
    for (address, facts) in nodes {
        let own = match facts {
            Ok(facts) => [
                of_module(facts),
                of_primary_lease(facts),
                of_settings(facts),
                of_permissions(facts, user),
            ],
            Err(error) => [vec![unchecked(error)], vec![], vec![], vec![]],
        };
        for finding in own.into_iter().flatten() {
            match all.iter_mut().find(|earlier| earlier.problem == finding.problem) {
                Some(earlier) => earlier.nodes.push(address.clone()),
                None => all.push(Finding { nodes: vec![address.clone()], ..finding }),
            }
        }
    }
    let known =
        nodes.iter().filter_map(|(address, facts)| Some((&**address, facts.as_ref().ok()?)));
    let known = Vec::from_iter(known);
    all.extend(differences(&known));
    all.extend(of_standbys(&known));
    all
}

fn unchecked(error: &Error) -> Finding {
    let fix = match error.code() {
        Some("NOPERM") => "allow the URL's user +info",
        Some("WRONGPASS" | "NOAUTH") => "give every node the same users: ACLs are not replicated",
        _ => "start it, or make the address that it announces reachable from clients",
    };
    Unsafe.finding(format!("it can't be checked: {error}"), fix)
}

fn of_module(facts: &Facts) -> Vec<Finding> {
    let mut found = Vec::new();
    if facts.module.is_none() {
        found.push(Unsafe.finding(
            "the semaphore module is not loaded",
            "add `loadmodule /path/to/libredis_semaphore.so` to redis.conf and restart; \
             a replica needs it too, since it may become the primary",
        ));
    }
    if facts.field("semaphore_crash_detection") == Some("0") {
        found.push(Unsafe.finding(
            "the module can't write to `dir`, where it records its long leases and how it stopped",
            "make the folder that `CONFIG GET dir` names writable for the server, with space to \
             spare; the server's log has the error",
        ));
    }
    if facts.field("semaphore_damaged_journals").is_some_and(|count| count != "0") {
        found.push(Unsafe.finding(
            "the module found a journal that is damaged or in a newer format, so long leases may \
             have been lost",
            "check that every job with a long lease still holds it (`redis-sem status`); the \
             server's log names the file, which stays in `dir` with the ending .damaged, and the \
             next restart clears this finding",
        ));
    }
    if facts.field("semaphore_failover_grace_ms") == Some("0") {
        found.push(Unsafe.finding(
            "grace periods are off, so a crash or a failover can give one permit to two holders",
            format!("`CONFIG SET semaphore.failover-grace -1`, {PERSIST_IT}"),
        ));
    }
    let awaited = facts.field("semaphore_waiting_for").filter(|&awaited| awaited != "none");
    let reason = facts.field("semaphore_grace_reason").unwrap_or("see the log");
    // The next function explains a doubt.
    let is_explained = awaited.is_some() && reason == "role_in_doubt";
    if facts.is_primary() && facts.count("semaphore_grace_ms") > 0 && !is_explained {
        found.push(Warning.finding(
            format!("a grace period is holding grants back ({reason})"),
            "wait it out, or run `redis-sem endgrace` if no earlier holder can still be at work",
        ));
    }
    found
}

fn of_primary_lease(facts: &Facts) -> Vec<Finding> {
    const ENDGRACE: &str = "run `redis-sem endgrace` once no other server can be the primary";
    let mut found = Vec::new();
    if !facts.is_primary() {
        return found;
    }
    let stopped = |why: &str| format!("it neither grants nor refreshes, because {why}");
    match facts.field("semaphore_waiting_for") {
        Some("voters") => found.push(Warning.finding(
            stopped("no majority of its Sentinels or the cluster's primaries backs it"),
            format!("bring them back; if they are gone for good, {ENDGRACE}"),
        )),
        Some("demotion") => found.push(Warning.finding(
            stopped("the Sentinels name another primary"),
            "wait until they make it a replica; if the address that they name is its own, set \
             replica-announce-ip and replica-announce-port to it",
        )),
        Some("replicas_after_stop") => found.push(Warning.finding(
            stopped("a replica could still take over from its last stop"),
            format!("start its replicas, or wait for one grace period, or {ENDGRACE}"),
        )),
        _ if facts.count("semaphore_voters_backing") < facts.count("semaphore_voters")
            || facts.count("semaphore_replicas_out_of_sync") > 0 =>
        {
            found.push(Warning.finding(
                "a voter or a replica is missing, so one more fault may stop the primary",
                format!("bring it back; if it is gone for good, {ENDGRACE}"),
            ));
        }
        _ => {}
    }
    found
}

fn of_settings(facts: &Facts) -> Vec<Finding> {
    let mut found = Vec::new();
    if let Some(policy) = facts.field("maxmemory_policy").filter(|&policy| policy != "noeviction") {
        found.push(Unsafe.finding(
            format!("maxmemory-policy is {policy}, which can evict live leases and set limits"),
            format!(
                "`CONFIG SET maxmemory-policy noeviction`, {PERSIST_IT}; keep caches elsewhere"
            ),
        ));
    }
    let needed = facts.setting("min-replicas-to-write").and_then(|count| count.parse::<u32>().ok());
    let replicas = facts.field("connected_slaves").and_then(|count| count.parse().ok());
    if facts.is_primary() && needed > Some(0) && needed >= replicas {
        found.push(Warning.finding(
            "min-replicas-to-write leaves no replica to spare: with one down, every lease is lost",
            format!(
                "`CONFIG SET min-replicas-to-write 0`, {PERSIST_IT}; the module doesn't need it"
            ),
        ));
    }
    if let Err(error) = &facts.settings {
        found.push(Warning.finding(
            format!("its settings are checked only as far as INFO shows them: {error}"),
            "allow the URL's user +config|get",
        ));
    }
    found
}

fn of_permissions(facts: &Facts, user: Option<&str>) -> Vec<Finding> {
    let Denials { commands, keys } = match &facts.denials {
        Ok(denials) => denials,
        Err(error) => {
            let fix = match error {
                Error::OldModule => "upgrade the module",
                _ if error.code() == Some("NOPERM") => "allow the URL's user +acl|dryrun",
                _ => "give every node the same users and this version of the module",
            };
            return vec![Unsafe.finding(format!("permissions can't be checked: {error}"), fix)];
        }
    };
    let who = user.map_or("the URL's user".into(), |user| format!("user {user}"));
    let allow = |rules: &[String]| {
        let (user, rules) = (user.unwrap_or("USER"), rules.join(" "));
        format!("`ACL SETUSER {user} {rules}`, and the same in the ACL file")
    };
    let mut found = Vec::new();
    if !commands.is_empty() {
        let rules = commands.iter().map(|command| format!("+{}", command.to_lowercase()));
        let hint =
            if user.is_none() { "; or check the application's user with --user" } else { "" };
        found.push(Unsafe.finding(
            format!("{who} may not run {}, which clients need", commands.join(", ")),
            allow(&Vec::from_iter(rules)) + hint,
        ));
    }
    if !keys.is_empty() {
        let keys = Vec::from_iter(keys.iter().map(|key| shown(key)));
        found.push(Unsafe.finding(
            format!("{who} may not read and write {}", keys.join(", ")),
            allow(&["~PREFIX*".into()]) + "; a prefix covers all three keys of a semaphore",
        ));
    }
    found
}

/// Under `semaphore.confirm all`, the replicas whose promotion would still be followed by a grace period.
fn of_standbys(nodes: &[(&str, &Facts)]) -> Option<Finding> {
    let mut primaries = nodes.iter().filter(|(_, facts)| facts.is_primary());
    let all_confirm = primaries.all(|(_, facts)| facts.count("semaphore_confirms_all") == 1);
    let is_unready =
        |facts: &Facts| !facts.is_primary() && facts.count("semaphore_has_every_lease") == 0;
    let unready = nodes.iter().filter(|(_, facts)| is_unready(facts));
    let unready = Vec::from_iter(unready.map(|(address, _)| address.to_string()));
    let finding = Warning.finding(
        "a failover to this replica would have a grace period, though every lease is confirmed",
        "it must be in sync and have Sentinels or a cluster, its clock must be within 1 s of its \
         primary's, and behind NAT it needs replica-announce-ip",
    );
    let has_primary = nodes.iter().any(|(_, facts)| facts.is_primary());
    (has_primary && all_confirm && !unready.is_empty())
        .then_some(Finding { nodes: unready, ..finding })
}

fn differences(nodes: &[(&str, &Facts)]) -> Vec<Finding> {
    let compare = |what: &str, fix: &str, read: &dyn Fn(&Facts) -> Option<String>| {
        let mut having = BTreeMap::<_, Vec<_>>::new();
        for (address, value) in nodes.iter().filter_map(|&(node, facts)| Some((node, read(facts)?)))
        {
            having.entry(value).or_default().push(address);
        }
        let sides = having.iter().map(|(value, nodes)| format!("{value} on {}", nodes.join(", ")));
        let problem = format!("{what} differs: {}", Vec::from_iter(sides).join("; "));
        (having.len() > 1).then(|| Unsafe.finding(problem, fix))
    };
    let upgrade = "finish the upgrade, replicas first";
    let align = format!("`CONFIG SET` the same value on every node, {PERSIST_IT}");
    let mut found = vec![
        compare("the server's version", upgrade, &|facts| Some(facts.server_version())),
        compare("the module's version", upgrade, &|facts| facts.module.clone()),
    ];
    let settings = nodes.iter().flat_map(|(_, facts)| facts.settings.iter().flatten());
    let ours = settings.map(|(name, _)| name).filter(|name| name.starts_with("semaphore."));
    for name in BTreeSet::from_iter(ours) {
        // Any mix of the two modes is safe.
        let severity = if name == "semaphore.confirm" { Warning } else { Unsafe };
        let finding = compare(name, &align, &|facts| facts.setting(name).cloned());
        found.push(finding.map(|finding| Finding { severity, ..finding }));
    }
    if nodes.iter().any(|(_, facts)| facts.settings.is_err()) {
        found.push(compare("the grace period in ms", &align, &|facts| {
            facts.field("semaphore_failover_grace_ms").map(String::from)
        }));
    }
    found.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(address: &str, module: &str, info: &[(&str, &str)]) -> (String, Result<Facts, Error>) {
        let info = info.iter().map(|&(field, value)| (field.into(), value.into())).collect();
        let (settings, denials) = (Ok(BTreeMap::new()), Ok(Denials::default()));
        (address.into(), Ok(Facts { module: Some(module.into()), info, settings, denials }))
    }

    #[test]
    fn versions_that_differ_are_named_with_their_nodes() {
        let redis = ("redis_version", "7.2.4");
        let nodes = [
            node("a", "0.2.0", &[redis]),
            node("b", "0.1.0", &[redis]),
            node("c", "0.2.0", &[redis, ("valkey_version", "9.0.0")]),
        ];
        let problems = Vec::from_iter(of(&nodes, None).into_iter().map(|found| found.problem));
        let expected = [
            "the server's version differs: Redis 7.2.4 on a, b; Valkey 9.0.0 on c",
            "the module's version differs: 0.1.0 on b; 0.2.0 on a, c",
        ];
        assert_eq!(problems, expected);
    }
}
