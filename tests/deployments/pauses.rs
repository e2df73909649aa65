//! Leases that lapse while the server takes no writes. A timer that wrote then would crash it.

use testbed::{Connection, Proxy, Server, wait_until};

use crate::support::*;

#[test]
fn grants_resume_with_writes_after_client_pause() {
    let (primary, replica) = pair(&[]);
    let mut lapse = Lapse::after(&primary, &format!("CLIENT PAUSE {LONG} WRITE"));
    let mut client = primary.connect();
    lapse.assert_held_back(&mut client);
    client.ok("CLIENT UNPAUSE");
    let token = lapse.waiter.receive()["token"].int();
    replica.catch_up(&primary);
    assert_eq!(status(&mut replica.connect())["token"], token);
}

#[test]
fn a_bound_lease_whose_connection_closes_during_a_pause_is_released_after_it() {
    let (primary, _replica) = pair(&[]);
    let (mut holder, mut client) = (primary.connect(), primary.connect());
    holder.ok(wait_as("holder") + " BIND");
    let mut waiter = primary.park(wait_as("waiter"));
    client.ok(format!("CLIENT PAUSE {LONG} WRITE"));
    drop(holder);
    wait_until("the close is seen", || client.info_int("semaphore_bound_leases") == 0);
    let later = client.now_ms() + 200;
    wait_for_clock(&mut client, later);
    assert_eq!(status(&mut client)["waiters"], 1);
    client.ok("CLIENT UNPAUSE");
    assert_eq!(waiter.receive()["owner"], "waiter");
}

/// A primary that waits for its replica, whose link hangs, while a lease has lapsed before a waiter.
struct Lagging {
    primary: Server,
    replica: Server,
    link: Proxy,
    lapse: Lapse,
    client: Connection,
    _operator: Connection,
}

impl Lagging {
    fn during(command: &str, sign: &str) -> Self {
        let config = [LONG_GRACE, "shutdown-timeout 600"];
        let (primary, replica) = (Server::with(&config), Server::with(&config));
        let link = Proxy::to(primary.port());
        replica.connect().ok(format!("REPLICAOF 127.0.0.1 {}", link.port()));
        replica.wait_in_sync(&primary);
        // Neither command runs in a transaction, so a setting holds the hand-off back until it has begun.
        let lapse = Lapse::after(&primary, "CONFIG SET min-replicas-to-write 2");
        link.hang();
        let (mut client, mut operator) = (primary.connect(), primary.connect());
        client.ok("PUBLISH replica lags");
        operator.send(command);
        wait_until("the server waits for its replica", || client.ok("INFO").text().contains(sign));
        client.ok("CONFIG SET min-replicas-to-write 0");
        let later = client.now_ms() + 200;
        wait_for_clock(&mut client, later);
        lapse.assert_held_back(&mut client);
        Self { primary, replica, link, lapse, client, _operator: operator }
    }

    fn failover() -> Self {
        Self::during("FAILOVER", "master_failover_state:waiting-for-sync")
    }

    fn shutdown() -> Self {
        Self::during("SHUTDOWN", "shutdown_in_milliseconds")
    }
}

#[test]
fn a_failover_sends_waiters_away_and_the_new_primary_grants_at_once() {
    let mut set = Lagging::failover();
    set.link.resume();
    assert_eq!(set.lapse.waiter.receive().code(), Some("UNBLOCKED"));
    wait_for_role(&set.replica, "master");
    wait_for_role(&set.primary, "slave");
    let mut new = set.replica.connect();
    assert!(!set.replica.log().contains("after a promotion"));
    assert_eq!(hold(&mut new, "waiter")["used"], 1);
}

#[test]
fn grants_resume_when_a_failover_is_aborted() {
    let mut set = Lagging::failover();
    set.client.ok("FAILOVER ABORT");
    set.link.resume();
    assert_eq!(set.lapse.waiter.receive()["owner"], "waiter");
}

#[test]
fn a_shutdown_that_waits_for_a_replica_grants_nothing_and_exits_cleanly() {
    let mut set = Lagging::shutdown();
    set.link.resume();
    assert!(set.primary.wait_exit().success());
    assert!(set.lapse.waiter.try_receive().is_err());
    assert_eq!(status(&mut set.replica.connect())["holders"], 0);
}

#[test]
fn grants_resume_when_a_shutdown_is_aborted() {
    let mut set = Lagging::shutdown();
    set.client.ok("SHUTDOWN ABORT");
    set.link.resume();
    assert_eq!(set.lapse.waiter.receive()["owner"], "waiter");
}
