//! Leases that the server confirms: no call holds up another, and a release outlasts an outage.

use std::time::Duration;

use redis_semaphore_client::Loss;
use testbed::{Disk, Launch, Server, wait_until};

use crate::support::*;

#[test]
fn thousands_are_kept_alive_on_a_slow_disk_and_no_connection_is_blocked() {
    let launch = Launch::shimmed(&["semaphore.confirm all"]);
    let (primary, replica) = (launch.clone().start(), launch.start());
    replica.follow(&primary);
    primary.set_disk(Disk::Slow);
    // One at a time, a round of refreshes would take longer than the leases last.
    let semaphore = semaphore(&primary.url()).limit(4000).ttl(Duration::from_secs(8));
    let started = Vec::from_iter((0..4000).map(|_| start(semaphore.acquire())));
    let permits = Vec::from_iter(started.into_iter().map(|it| it.finish().unwrap()));
    let deadlines = Vec::from_iter(permits.iter().map(|permit| permit.deadline()));
    let mut observer = primary.connect();
    wait_until("every lease is refreshed", || {
        assert!(observer.info_int("blocked_clients") <= 1, "only the listener blocks");
        permits.iter().zip(&deadlines).all(|(permit, before)| permit.deadline() > *before)
    });
    assert!(permits.iter().all(|permit| permit.loss().is_none()));
    drop(permits);
    wait_for_count(&primary, "holders", 0);
}

#[test]
fn a_refresh_that_waits_for_a_full_disk_holds_up_no_other_lease() {
    let server = Launch::shimmed(&[]).start();
    let long = semaphore(&server.url()).limit(2);
    let (waiting, short) = (ok(long.acquire()), ok(long.clone().ttl(SHORT_TTL).acquire()));
    server.set_disk(Disk::Full);
    let mut refresh = start(waiting.refresh());
    let mut observer = server.connect();
    wait_until("the refresh waits", || observer.info_int("semaphore_waiters") == 1);

    ok(short.refresh());
    observer.ok(format!("SEM.REVOKE {NAME} {}", short.owner()));
    assert_eq!(finish(short.lost()), Loss::Revoked);
    assert_eq!(observer.info_int("semaphore_waiters"), 1);
    assert!(!refresh.is_done());
    server.set_disk(Disk::Healthy);
    refresh.finish().unwrap();
}

#[test]
fn a_release_that_meets_an_outage_is_retried_after_its_caller_has_moved_on() {
    let mut server = Server::with(&["semaphore.confirm all"]);
    let permit = ok(semaphore(&server.url()).acquire());
    server.kill();
    ok(permit.release());
    server.restart();
    wait_for_count(&server, "holders", 0);
    assert_eq!(server.connect().info_int("semaphore_released"), 1);
}
