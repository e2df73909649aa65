//! Rolling upgrades from the previous release and back, under the load of that release's `redis-sem`.

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;
use testbed::{Launch, Server, paths};

use crate::load::{Load, TAGS};
use crate::manual::Step;
use crate::support::*;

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

/// Upgrades the nodes under load, from the last to the first, and checks the outcome with the new `redis-sem`.
/// With `goes_back` it then returns to the previous release in the same way.
fn upgrade(
    installation: &Installation,
    nodes: &mut [Server],
    url: &str,
    tags: &[&'static str],
    goes_back: bool,
) {
    let old_version = version(&nodes[0]);
    leave_lasting_state(&nodes[0]);
    let mut load = Load::start(&previous("redis-sem"), url, tags);
    let lasting = format!("{{{}}}:lasting", TAGS[0]);
    let mut roll = |library, nodes: &mut [Server]| {
        installation.install(library);
        for node in nodes.iter_mut().rev() {
            Step::new("Upgrade", url).run_at(node);
            load.assert_flows();
        }
        assert!(sem(url, &format!("status {lasting}")).contains("3 of 7 in use"));
    };
    roll(paths::module(), nodes);
    assert!(nodes.iter().all(|node| version(node) > old_version));
    assert_eq!(sem(url, &format!("run {lasting} --group new -- echo ran")), "ran\n");
    sem(url, "doctor");
    if goes_back {
        roll(previous("module.so"), nodes);
        assert!(nodes.iter().all(|node| version(node) == old_version));
    }
    load.finish();
}

#[test]
fn standalone_with_a_log_or_without_persistence() {
    for persistence in ["appendonly yes", "appendonly no"] {
        let installation = Installation::of_previous_release();
        let mut server = [installation.launch(&[persistence]).start()];
        open(&server);
        let url = server[0].url();
        upgrade(&installation, &mut server, &url, &TAGS[..1], true);
    }
}

#[test]
fn under_sentinel() {
    let installation = Installation::of_previous_release();
    let (mut group, url) = sentinels(&installation.launch(&["appendonly yes"]));
    upgrade(&installation, &mut group.nodes, &url, &TAGS[..1], true);
}

#[test]
fn in_a_cluster() {
    let installation = Installation::of_previous_release();
    let mut cluster = cluster(&installation.launch(&["appendonly yes"]));
    let url = format!("{}?node=127.0.0.1:{}", cluster.nodes[0].url(), cluster.nodes[1].port());
    upgrade(&installation, &mut cluster.nodes, &url, &TAGS, false);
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
