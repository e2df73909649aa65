//! What `doctor`, `ready` and the exporter make of the facts.

use std::collections::{BTreeMap, BTreeSet};

use redis_semaphore_client::{Error, SentinelReport, Status};

use self::Severity::{Broken, Unsafe, Warning};
use super::cluster::SLOTS;
use super::facts::{Denials, Facts, Node};
use crate::show::text::shown;

const PERSIST_IT: &str = "and the same in redis.conf";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Some semaphore can't be granted or refreshed now.
    Broken,
    /// One fault could break a limit or end the jobs, or it can't be checked.
    Unsafe,
    Warning,
}

pub struct Finding {
    pub severity: Severity,
    /// None for a finding about the whole set-up.
    pub nodes: Vec<String>,
    pub problem: String,
    pub fix: String,
    /// What `ready` makes of it.
    pub delays: Delays,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Delays {
    Nothing,
    /// The next step of a procedure should wait, though semaphores work.
    NextStep,
    Grants,
}

impl Finding {
    fn delaying(self, delays: Delays) -> Self {
        Self { delays, ..self }
    }
}

impl Severity {
    pub fn word(self) -> &'static str {
        match self {
            Broken => "broken",
            Unsafe => "unsafe",
            Warning => "warning",
        }
    }

    fn finding(self, problem: impl Into<String>, fix: impl Into<String>) -> Finding {
        let delays = if self == Broken { Delays::Grants } else { Delays::Nothing };
        Finding {
            severity: self,
            nodes: Vec::new(),
            problem: problem.into(),
            fix: fix.into(),
            delays,
        }
    }
}

pub fn replicas_unknown(error: &Error) -> Finding {
    Unsafe.finding(
        format!("the replicas can't be found, so they are not checked: {error}"),
        "allow the URL's user +info +cluster|shards, and the Sentinels' user +sentinel|replicas",
    )
}

pub fn url_leads_to_replica() -> Finding {
    let fix = "point that address at the primary, or give the clients the Sentinels' URL";
    Broken.finding("the URL leads to a replica, so clients that use it get READONLY", fix)
}

/// For a semaphore that the user has named.
pub fn of_semaphore(name: &[u8], status: Result<Status, Error>) -> Option<Finding> {
    let name = shown(name);
    match status {
        Err(error) if matches!(error.code(), Some("WRONGTYPE" | "CROSSSLOT" | "ERR")) => {
            Some(Broken.finding(
                format!("{name} can't be used: {error}"),
                "choose another name, or delete its keys",
            ))
        }
        Ok(status) if !status.paused.is_zero() || status.limit == Some(0) => Some(Warning.finding(
            format!("{name} is paused"),
            "`redis-sem pause NAME off`, or `redis-sem limit NAME none`",
        )),
        _ => None,
    }
}

pub fn nodes_unknown(error: &Error) -> Finding {
    Broken.finding(
        format!("the nodes can't be found: {error}"),
        "start the servers, or correct the URL",
    )
}

/// A finding that several nodes share is given once.
pub fn of(
    nodes: &[Node],
    sentinels: &[(String, Result<SentinelReport, Error>)],
    user: Option<&str>,
) -> Vec<Finding> {
    let known =
        nodes.iter().filter_map(|(address, facts)| Some((&**address, facts.as_ref().ok()?)));
    let known = Vec::from_iter(known);
    let of_node = |facts: &Result<Facts, Error>| match facts {
        Ok(facts) => {
            let checks = [of_module, of_service, of_primary_lease, of_settings];
            checks
                .iter()
                .flat_map(|check| check(facts))
                .chain(of_permissions(facts, user))
                .collect()
        }
        Err(error) => vec![unchecked(error)],
    };
    let of_nodes = nodes.iter().map(|(address, facts)| (address, of_node(facts)));
    let of_sentinels =
        sentinels.iter().map(|(address, report)| (address, of_sentinel(report, &known)));
    let mut all = Vec::<Finding>::new();
    for (address, own) in of_nodes.chain(of_sentinels) {
        for finding in own {
            match all.iter_mut().find(|earlier| earlier.problem == finding.problem) {
                Some(earlier) => earlier.nodes.push(address.clone()),
                None => all.push(Finding { nodes: vec![address.clone()], ..finding }),
            }
        }
    }
    all.extend(of_coverage(&known));
    all.extend(differences(&known));
    all.extend(of_standbys(&known));
    all
}

/// Whether the node does its job just now. The probe shows any cause, and the rest is what a probe can't reach.
fn of_service(facts: &Facts) -> Vec<Finding> {
    let mut found = Vec::new();
    let denied = |what: &str, error: &Error, rules: &str| {
        Unsafe
            .finding(
                format!("{what} can't be checked: {error}"),
                format!("allow the URL's user {rules}"),
            )
            .delaying(Delays::Grants)
    };
    match &facts.probe {
        // The findings on the module explain these.
        Some(Err(error))
            if error.code() == Some("SEMGRACE") && facts.count("semaphore_grace_ms") > 0 => {}
        Some(Err(error)) if error.code() == Some("NOPERM") => {
            let rules = "`(~sem:probe:* +sem.acquire +sem.refresh +sem.release)`, or pass --probe";
            found.push(denied("whether it grants", error, rules));
        }
        Some(Err(error)) => {
            found.push(Broken.finding(format!("a trial lease failed: {error}"), cure_for(error)))
        }
        _ => {}
    }
    match &facts.cluster {
        Some(Err(error)) => found.push(denied("whether it grants", error, "+cluster|nodes")),
        Some(Ok(view)) if !view.moving.is_empty() => found.push(Broken.finding(
            format!("slot {} is being moved, so its semaphores may get TRYAGAIN", view.moving[0]),
            "unless a reshard is under way, finish the move with `redis-cli --cluster fix`",
        )),
        _ => {}
    }
    if !facts.is_primary() && facts.field("master_link_status") != Some("up") {
        let finding = Warning.finding(
            "it is not in sync with a primary",
            "wait for its sync; its log says if that fails",
        );
        found.push(finding.delaying(Delays::NextStep));
    }
    found
}

fn cure_for(error: &Error) -> &'static str {
    match error.code() {
        Some("MISCONF") => "make room on its disk, or make `dir` writable",
        Some("OOM") => "raise maxmemory, or move other data to another server",
        Some("NOREPLICAS") => "`CONFIG SET min-replicas-to-write 0`; the module doesn't need it",
        Some("CLUSTERDOWN") => {
            "bring the failed nodes back; `redis-cli --cluster check` names them"
        }
        _ => {
            "read its log. If it is silent, look for a CLIENT PAUSE, a slow disk or a silent replica"
        }
    }
}

/// Whether every name has a primary that answers.
fn of_coverage(nodes: &[(&str, &Facts)]) -> Vec<Finding> {
    let primaries =
        Vec::from_iter(nodes.iter().map(|node| node.1).filter(|facts| facts.is_primary()));
    let fix = "start it again, or promote one of its replicas";
    let Some(views) = primaries.iter().map(|facts| facts.cluster()).collect::<Option<Vec<_>>>()
    else {
        return Vec::new();
    };
    if views.is_empty() {
        return vec![Broken.finding("no primary answers", fix)];
    }
    let mut found = Vec::new();
    let served = BTreeSet::from_iter(views.iter().flat_map(|view| view.own_slots())).len();
    if served < SLOTS {
        found.push(
            Broken.finding(format!("{} slots have no primary that answers", SLOTS - served), fix),
        );
    }
    let mut all_views = nodes.iter().filter_map(|(_, facts)| facts.cluster());
    if all_views.any(|view| view.handshakes > 0 || view.known != views[0].known) {
        let finding =
            Warning.finding("the nodes don't all know each other yet", "wait a few seconds");
        found.push(finding.delaying(Delays::NextStep));
    }
    found
}

fn of_sentinel(report: &Result<SentinelReport, Error>, nodes: &[(&str, &Facts)]) -> Vec<Finding> {
    let report = match report {
        Ok(report) => report,
        Err(error) => {
            let fix = "start it, or allow the Sentinels' user +sentinel|master";
            return vec![Warning.finding(format!("the Sentinel can't be checked: {error}"), fix)];
        }
    };
    let number = |field: &str| report.get(field).and_then(|it| it.parse().ok()).unwrap_or(0);
    let setting = "down-after-milliseconds";
    let fix = format!("`SENTINEL SET SERVICE {setting} 5000` on each Sentinel");
    let mut found = Vec::from_iter(
        nodes.first().and_then(|(_, facts)| slow_failover(setting, number(setting), facts, fix)),
    );
    if number("num-other-sentinels") + 1 < number("quorum") {
        found.push(
            Unsafe
                .finding(
                    "it knows too few Sentinels to reach its quorum",
                    "start more, or lower the quorum",
                )
                .delaying(Delays::NextStep),
        );
    }
    found
}

/// A job under `redis-sem run` survives an outage of 0.4 of its TTL.
fn slow_failover(setting: &str, ms: i64, facts: &Facts, fix: String) -> Option<Finding> {
    let survived_ms = facts.count("semaphore_default_ttl_ms") * 2 / 5;
    let problem = format!(
        "{setting} is {ms}, so a failover ends the jobs, which survive only {survived_ms} ms"
    );
    (1..=ms)
        .contains(&survived_ms)
        .then(|| Unsafe.finding(problem, fix + ", or raise semaphore.default-ttl"))
}

fn unchecked(error: &Error) -> Finding {
    let fix = match error.code() {
        Some("NOPERM") => "allow the URL's user +info",
        Some("WRONGPASS" | "NOAUTH") => "give every node the same users: ACLs are not replicated",
        _ => "start it, or make the address that it announces reachable from clients",
    };
    Unsafe.finding(format!("it can't be checked: {error}"), fix).delaying(Delays::NextStep)
}

fn of_module(facts: &Facts) -> Vec<Finding> {
    let mut found = Vec::new();
    if facts.module.is_none() {
        let severity = if facts.is_primary() { Broken } else { Unsafe };
        found.push(severity.finding(
            "the semaphore module is not loaded",
            "add `loadmodule /path/to/libredis_semaphore.so` to redis.conf and restart; \
             a replica needs it too, since it may become the primary",
        ));
    }
    if let Some(version) = facts.module.as_ref().filter(|&it| it != env!("CARGO_PKG_VERSION")) {
        found.push(Warning.finding(
            format!("it runs version {version} of the module, but this is redis-sem {}", env!("CARGO_PKG_VERSION")),
            "clients need a module as new as they are. Restart it after an upgrade; if that doesn't help, its loadmodule line or your PATH names an older copy",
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
        ).delaying(Delays::Grants));
    }
    found
}

fn of_primary_lease(facts: &Facts) -> Vec<Finding> {
    const ENDGRACE: &str = "run `redis-sem endgrace`, but only once no other server can be the primary, and every holder that this one may not know of has stopped";
    let mut found = Vec::new();
    if !facts.is_primary() {
        return found;
    }
    let [voters, backing] =
        ["semaphore_voters", "semaphore_voters_backing"].map(|it| facts.count(it));
    let stopped = |why: &str| format!("it neither grants nor refreshes, because {why}");
    match facts.field("semaphore_waiting_for") {
        Some("voters") => found.push(Broken.finding(
            stopped("no majority of its Sentinels or the cluster's primaries backs it"),
            format!("bring them back; if they are gone for good, {ENDGRACE}"),
        )),
        Some("demotion") => found.push(Broken.finding(
            stopped("the Sentinels name another primary"),
            "wait until they make it a replica; if the address that they name is its own, set \
             replica-announce-ip and replica-announce-port to it",
        )),
        Some("replicas_after_stop") => found.push(Broken.finding(
            stopped("a replica could still take over from its last stop"),
            format!("start its replicas, or wait for one grace period, or {ENDGRACE}"),
        )),
        Some("replicas_after_stall") => {
            found.push(Broken.finding(stopped("it was stalled a moment ago"), "wait a second"))
        }
        // A cluster's voters are asked too seldom for these counts to be fresh, and it lists its nodes.
        _ if facts.cluster.is_some() => {}
        _ if voters > 0 && 2 * backing <= voters => {
            let problem = "no majority of its Sentinels backs it, so there can be no failover, and one more fault stops it";
            found.push(
                Unsafe
                    .finding(problem, "bring them back, and check their auth-pass")
                    .delaying(Delays::NextStep),
            );
        }
        _ if backing < voters || facts.count("semaphore_replicas_out_of_sync") > 0 => {
            found.push(Warning.finding(
                "a voter or a replica is missing, so one more fault may stop the primary",
                "bring it back",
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
    let timeout_ms = facts.setting("cluster-node-timeout").and_then(|ms| ms.parse().ok());
    if let Some(ms) = timeout_ms.filter(|_| facts.cluster.is_some()) {
        let fix = format!("`CONFIG SET cluster-node-timeout 5000`, {PERSIST_IT}");
        found.extend(slow_failover("cluster-node-timeout", ms, facts, fix));
    }
    if let Some(Err(error)) = &facts.settings {
        found.push(Warning.finding(
            format!("its settings are checked only as far as INFO shows them: {error}"),
            "allow the URL's user +config|get",
        ));
    }
    found
}

fn of_permissions(facts: &Facts, user: Option<&str>) -> Vec<Finding> {
    let Denials { commands, keys } = match &facts.denials {
        None => return Vec::new(),
        Some(Ok(denials)) => denials,
        Some(Err(error)) => {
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
    let settings = nodes.iter().flat_map(|(_, facts)| facts.settings().into_iter().flatten());
    let ours = settings.map(|(name, _)| name).filter(|name| name.starts_with("semaphore."));
    for name in BTreeSet::from_iter(ours) {
        // Any mix of the two modes is safe.
        let severity = if name == "semaphore.confirm" { Warning } else { Unsafe };
        let finding = compare(name, &align, &|facts| facts.setting(name).cloned());
        found.push(finding.map(|finding| Finding { severity, ..finding }));
    }
    if nodes.iter().any(|(_, facts)| facts.settings().is_none()) {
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
        (address.into(), Ok(Facts { module: Some(module.into()), info, ..Facts::default() }))
    }

    #[test]
    fn versions_that_differ_are_named_with_their_nodes() {
        let redis = ("redis_version", "7.2.4");
        let nodes = [
            node("a", "0.2.0", &[redis]),
            node("b", "0.1.0", &[redis]),
            node("c", "0.2.0", &[redis, ("valkey_version", "9.0.0")]),
        ];
        let problems = of(&nodes, &[], None).into_iter().map(|found| found.problem);
        let problems = Vec::from_iter(problems.filter(|problem| problem.contains("differs")));
        let expected = [
            "the server's version differs: Redis 7.2.4 on a, b; Valkey 9.0.0 on c",
            "the module's version differs: 0.1.0 on b; 0.2.0 on a, c",
        ];
        assert_eq!(problems, expected);
    }
}
