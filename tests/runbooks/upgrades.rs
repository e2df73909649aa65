//! Rolling upgrades from the previous release, under the load of that release's `redis-sem`.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;
use testbed::{Launch, Server, paths};

use crate::load::{Load, TAGS};
use crate::manual::Step;
use crate::support::*;
use crate::switches::switch_under_sentinel;

fn previous(file: &str) -> PathBuf {
    let path = paths::root().join(".tools/previous").join(file);
    assert!(path.exists(), "{} is missing: `make test-runbooks` builds it", path.display());
    path
}

/// The folder from which the nodes load the module.
struct Installation(TempDir);

impl Installation {
    fn of_previous_release() -> Self {
        let installation = Self(TempDir::new().unwrap());
        installation.install(previous("module.so"));
        installation
    }

    fn install(&self, library: PathBuf) {
        let staged = self.0.path().join("new");
        fs::copy(library, &staged).unwrap();
        fs::rename(staged, self.0.path().join("module.so")).unwrap();
    }

    fn launch(&self, config: &[&str]) -> Launch {
        Launch { module: Some(self.0.path().join("module.so")), ..production(config) }
    }
}

fn version(node: &Server) -> i64 {
    node.connect()
        .ok("MODULE LIST")
        .list()
        .iter()
        .find(|module| module["name"] == "semaphore")
        .unwrap()["ver"]
        .int()
}

/// Leaves a set limit and a lease without an end on the primary of the first tag.
fn leave_lasting_state(primary: &Server) {
    let (mut client, tag) = (primary.connect(), TAGS[0]);
    client.ok(format!("SEM.SETLIMIT {{{tag}}}:lasting 7"));
    client.ok(format!("SEM.ACQUIRE {{{tag}}}:lasting OWNER long-job PERMITS 3 PERSIST BLOCK 0"));
}

/// Runs `upgrade` under load, and checks the outcome with the new `redis-sem`.
fn check(url: &str, tags: &[&'static str], upgrade: impl FnOnce(&mut Load)) {
    let mut load = Load::start(&previous("redis-sem"), url, tags);
    upgrade(&mut load);
    load.finish();
    let lasting = format!("{{{}}}:lasting", TAGS[0]);
    assert!(sem(url, &format!("status {lasting}")).contains("3 of 7 in use"));
    assert_eq!(sem(url, &format!("run {lasting} --group new -- echo ran")), "ran\n");
    sem(url, "doctor");
}

fn restart_replica(replica: &mut Server) {
    Step::new("Restart a replica").node("REPLICA", replica).run_at(replica);
}

fn upgrade_standalone(persistence: &str) {
    let installation = Installation::of_previous_release();
    let mut server = installation.launch(&[persistence]).start();
    let old_version = version(&server);
    leave_lasting_state(&server);
    check(&server.url(), &TAGS[..1], |load| {
        installation.install(paths::module());
        load.assert_flows();
        Step::new("Upgrade a primary without Sentinel")
            .node("PRIMARY", &server)
            .run_at(&mut server);
        assert_eq!(server.connect().info("semaphore_grace_reason"), "none");
    });
    assert!(version(&server) > old_version);
}

#[test]
fn standalone_with_a_log() {
    upgrade_standalone("appendonly yes");
}

#[test]
fn standalone_without_persistence() {
    upgrade_standalone("appendonly no");
}

#[test]
fn under_sentinel() {
    let installation = Installation::of_previous_release();
    let (mut group, url) = sentinels(&installation.launch(&["appendonly yes"]));
    let old_version = version(&group.nodes[0]);
    leave_lasting_state(&group.nodes[0]);
    check(&url, &TAGS[..1], |load| {
        installation.install(paths::module());
        for replica in &mut group.nodes[1..] {
            restart_replica(replica);
            load.assert_flows();
        }
        let new = switch_under_sentinel(&mut group, 0);
        // The previous release hands over no proof.
        assert_eq!(group.nodes[new].connect().info("semaphore_grace_reason"), "promotion");
    });
    assert!(group.nodes.iter().all(|node| version(node) > old_version));
}

#[test]
fn in_a_cluster() {
    let installation = Installation::of_previous_release();
    let mut cluster = cluster(&installation.launch(&["appendonly yes"]));
    let old_version = version(&cluster.nodes[0]);
    leave_lasting_state(&cluster.nodes[0]);
    let url = format!("{}?node=127.0.0.1:{}", cluster.nodes[0].url(), cluster.nodes[1].port());
    check(&url, &TAGS, |load| {
        installation.install(paths::module());
        let (primaries, replicas) = cluster.nodes.split_at_mut(3);
        replicas.iter_mut().for_each(restart_replica);
        load.assert_flows();
        for (primary, replica) in primaries.iter_mut().zip(replicas) {
            let step = Step::new("Upgrade a primary in a cluster").node("REPLICA", replica);
            step.node("PRIMARY", primary).run_at(primary);
            assert_ne!(replica.connect().info("semaphore_grace_reason"), "promotion");
            load.assert_flows();
        }
    });
    assert!(cluster.nodes.iter().all(|node| version(node) > old_version));
}

#[test]
fn what_the_previous_release_stored_opens_whole_and_that_release_refuses_a_window() {
    for appends in ["no", "yes"] {
        let installation = Installation::of_previous_release();
        let mut server = installation.launch(&[&format!("appendonly {appends}")]).start();
        let mut client = server.connect();
        client.ok("SEM.ENDGRACE");
        client.ok("SEM.SETLIMIT pool 3 GROUP acme");
        client.ok("SEM.ACQUIRE pool LIMIT 9 OWNER a PERSIST PERMITS 2 SLOT GROUP acme");
        client.ok("SEM.ACQUIRE rate LIMIT 9 TTL 600000 PERMITS 4");
        let leases = client.ok("SEM.STATUS pool FULL")["leases"].clone();

        let mut restart_with = |library| {
            server.shut_down("SAVE");
            installation.install(library);
            server.restart();
            server.connect()
        };
        let mut client = restart_with(paths::module());
        let status = client.ok("SEM.STATUS pool FULL GROUP acme");
        assert!(
            status["leases"] == leases && status["group_used"] == 2 && status["group_limit"] == 3
        );
        assert_eq!(client.ok("SEM.ACQUIRE rate LIMIT 9 WINDOW 600000 BLOCK 0")["used"], 5);

        let mut client = restart_with(previous("module.so"));
        let before = client.ok("HLEN rate");
        assert!(client.call("SEM.ACQUIRE rate LIMIT 9").error().contains("stored in format 3"));
        assert_eq!(client.ok("HLEN rate"), before);
        assert_eq!(client.ok("SEM.STATUS pool FULL")["leases"], leases);
    }
}
