use testbed::Reply;

use crate::support::*;

#[test]
fn a_retry_after_a_lost_reply_gives_one_lease_whoever_waits_and_whatever_the_limit() {
    let (server, mut redis) = start();
    let first = redis.take("LIMIT 2 OWNER a PERMITS 2");
    let _waiter = wait(&server, "LIMIT 2 OWNER b PRIORITY 9");
    redis.ok("SEM.SETLIMIT s 0");
    let second = redis.take("LIMIT 1 OWNER a TTL 90000");
    assert!(second["token"].int() > first["token"].int());
    assert_eq!([&second["used"], &second["ttl"]].map(Reply::int), [2, 90_000]);
    assert_eq!(redis.call("SEM.RELEASE s a"), 1);
    assert_eq!(redis.status("used"), 0, "there is no hold count");
}

#[test]
fn a_retry_keeps_its_slot_and_may_not_change_the_lease() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 5 OWNER a SLOT");
    redis.take("LIMIT 5 OWNER b SLOT");
    redis.take("LIMIT 5 OWNER plain");
    redis.ok("SEM.RELEASE s a");
    redis.take("LIMIT 5 OWNER b");
    assert_eq!(redis.take("LIMIT 5 OWNER b SLOT PERMITS 1")["slot"], 1);
    for options in ["OWNER b PERMITS 2", "OWNER plain SLOT", "OWNER plain NX"] {
        assert_eq!(
            redis.call(format!("SEM.ACQUIRE s LIMIT 5 {options}")).code(),
            Some("SEMHELD"),
            "{options}"
        );
    }
}

#[test]
fn a_blocking_retry_replaces_the_older_call_and_keeps_its_place_at_the_same_priority() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER holder");
    let mut old = wait(&server, "LIMIT 1 OWNER a");
    let mut other = wait(&server, "LIMIT 1 OWNER b");
    assert_eq!(redis.call("SEM.ACQUIRE s LIMIT 1 OWNER a BLOCK 0 NX").code(), Some("SEMHELD"));
    assert!(
        redis.call("SEM.ACQUIRE s LIMIT 1 OWNER a").is_nil(),
        "a call that doesn't block replaces nothing"
    );

    let mut retry = wait(&server, "LIMIT 1 OWNER a");
    assert_eq!(old.receive().code(), Some("UNBLOCKED"));
    drop(old);
    assert_eq!(redis.queue(), ["a", "b"]);

    let _demoted = wait(&server, "LIMIT 1 OWNER a PRIORITY -1");
    assert_eq!(retry.receive().code(), Some("UNBLOCKED"));
    redis.ok("SEM.RELEASE s holder");
    assert_eq!(other.receive()["owner"], "b");
    assert_eq!(redis.queue(), ["a"]);
}

#[test]
fn a_retry_that_fits_is_granted_at_once() {
    let (server, mut redis) = start();
    redis.take("LIMIT 3 OWNER holder");
    let mut large = wait(&server, "LIMIT 3 OWNER a PERMITS 3");
    let mut behind = wait(&server, "LIMIT 3 OWNER b");
    assert_eq!(redis.take("LIMIT 3 OWNER a BLOCK 0 PRIORITY -1")["used"], 3);
    assert_eq!(large.receive().code(), Some("UNBLOCKED"));
    assert_eq!(behind.receive()["used"], 2);
}

#[test]
fn a_release_with_a_token_leaves_the_owners_wait_alone() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER holder");
    let mut waiter = wait(&server, "LIMIT 1 OWNER a");
    assert_eq!(redis.call("SEM.RELEASE s a TOKEN 1"), 0);
    assert_eq!(redis.queue(), ["a"]);
    assert_eq!(redis.call("SEM.RELEASE s a"), 0);
    assert!(waiter.receive().is_nil());
}
