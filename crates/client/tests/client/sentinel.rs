//! Sentinels that name a server which is not the primary.

use std::time::Duration;

use testbed::{Proxy, Server, wait_until};

use crate::support::*;

/// Long enough for a busy machine, and shorter than a lone Sentinel's 50 s in error.
const TTL: Duration = Duration::from_secs(12);

fn through_a_planned_failover(permissions: &str) {
    let config = ["semaphore.failover-grace 1000"];
    let (mut old, new) = (Server::with(&config), Server::with(&config));
    new.follow(&old);
    for server in [&old, &new] {
        server.connect().ok(format!("ACL SETUSER app on >pw ~* {permissions}"));
    }
    let sentinel = lone_sentinel(&old, "");
    let mut observer = sentinel.connect();
    wait_until("it knows the replica", || observer.ok("SENTINEL MASTER main")["num-slaves"] == "1");
    let url = format!("redis://app:pw@127.0.0.1:{}?sentinel=main", sentinel.port());
    let semaphore = semaphore(&url).ttl(TTL);
    let holder = ok(semaphore.acquire());
    let waiter = start(semaphore.acquire());
    wait_for_count(&old, "waiters", 1);

    old.connect().ok("FAILOVER");
    wait_for_count(&new, "waiters", 1);
    wait_for_refresh(&holder);
    assert!(ok(client(&url).semaphore(NAME).check(holder.owner(), holder.token())));

    // The maintenance that the failover was for.
    old.kill();
    wait_for_refresh(&holder);
    ok(holder.release());
    ok(waiter.finish().unwrap().release());
    assert_eq!(observer.ok("SENTINEL MASTER main")["port"].int(), i64::from(old.port()));
}

#[test]
fn a_holder_and_a_waiter_follow_the_old_primarys_role() {
    through_a_planned_failover("+@all");
}

#[test]
fn so_do_those_of_a_user_who_may_not_ask_for_the_role() {
    through_a_planned_failover("+@all -role");
}

#[test]
fn the_fastest_sentinel_does_not_win_if_it_names_a_replica() {
    let (primary, replica, stranger) = (Server::start(), Server::start(), Server::start());
    replica.follow(&stranger);
    // Nothing tells the client whom this replica follows.
    replica.connect().ok("ACL SETUSER default -role");
    let (wrong, right) = (lone_sentinel(&replica, ""), lone_sentinel(&primary, ""));
    let slow = Proxy::to(right.port());
    slow.delay(Duration::from_millis(20));
    let url = format!("{}?sentinel=main&node=127.0.0.1:{}", wrong.url(), slow.port());
    let _permit = ok(semaphore(&url).acquire());
    assert_eq!(status(&primary)["holders"], 1);
}
