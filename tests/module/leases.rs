use testbed::Reply;

use crate::support::*;

#[test]
fn grants_up_to_the_limit_and_no_further() {
    let (_server, mut redis) = start();
    assert_eq!(redis.take("LIMIT 2 OWNER a")["used"], 1);
    assert_eq!(redis.take("LIMIT 2 OWNER b")["used"], 2);
    assert!(redis.call("SEM.ACQUIRE s LIMIT 2 OWNER c").is_nil());
    assert_eq!(redis.call("SEM.RELEASE s a"), 1);
    assert_eq!(redis.call("SEM.RELEASE s a"), 0);
    assert_eq!(redis.take("LIMIT 2 OWNER c")["used"], 2);
}

#[test]
fn a_grant_has_the_same_fields_in_both_protocols_whether_direct_or_handed_off() {
    for protocol in [2, 3] {
        let (server, mut redis) = start();
        let mut waiter = server.connect();
        redis.ok(format!("HELLO {protocol}"));
        waiter.ok(format!("HELLO {protocol}"));
        let before = redis.now_ms();
        let direct = redis.take("LIMIT 1 OWNER a TTL 50000");
        assert!((before..=redis.now_ms()).contains(&granted_at(&direct)));
        assert_eq!(direct["waited"], 0);
        let mut waiter = server.park_on(waiter, "SEM.ACQUIRE s LIMIT 1 OWNER a2 TTL 50000 BLOCK 0");
        redis.ok("SEM.RELEASE s a");

        for grant in [direct, waiter.receive()] {
            assert_eq!(matches!(grant, Reply::Map(_)), protocol == 3);
            assert_eq!(
                field_names(&grant),
                ["owner", "token", "expires_at", "ttl", "waited", "used", "limit"]
            );
            assert_eq!(
                [&grant["ttl"], &grant["used"], &grant["limit"]].map(Reply::int),
                [50_000, 1, 1]
            );
        }
        assert!(redis.call("SEM.ACQUIRE s LIMIT 1 BLOCK 1").is_nil());
    }
}

#[test]
fn state_lives_in_three_plain_keys() {
    let (server, mut redis) = start();
    let grant = redis.take("LIMIT 1 OWNER a");
    let _waiter = wait(&server, "LIMIT 1");
    assert_eq!(KEYS.map(|key| redis.ok(format!("TYPE {key}")).text()), ["hash", "zset", "string"]);
    assert_eq!(redis.ok("DBSIZE"), 3);
    assert_eq!(redis.ok("ZSCORE s:owners a").int(), grant["expires_at"].int());
    assert_eq!(redis.ok("GET s:fencing").int(), grant["token"].int());
}

#[test]
fn the_defaults_are_a_new_uuid_and_thirty_seconds() {
    let (_server, mut redis) = start();
    let grants = [redis.take("LIMIT 2"), redis.take("LIMIT 2")];
    assert_ne!(grants[0]["owner"], grants[1]["owner"]);
    for grant in grants {
        assert_eq!(uuid::Uuid::parse_str(&grant["owner"].text()).unwrap().get_version_num(), 4);
        assert_eq!(grant["ttl"], 30_000);
    }
}

#[test]
fn options_come_in_any_order_and_letter_case() {
    let (_server, mut redis) = start();
    let grant = redis.ok("sem.acquire s Slot ttl 70000 nX owner A limit 3");
    assert_eq!([&grant["ttl"], &grant["limit"], &grant["slot"]].map(Reply::int), [70_000, 3, 0]);
    assert_eq!(redis.ok("Sem.Status s count 1 owner A full")["lease"]["owner"], "A");
    assert_eq!(redis.call("sem.release s a"), 0, "owners keep their case");
}

#[test]
fn names_and_owners_may_hold_any_bytes() {
    let (_server, mut redis) = start();
    let name = b"\0\xff\r\n name".as_slice();
    for (used, owner) in
        [b"\xff\0\r\n".as_slice(), b"\xfe\0\r\n", b"semaphore"].into_iter().enumerate()
    {
        let grant = redis.call_args(&[b"SEM.ACQUIRE", name, b"LIMIT", b"3", b"OWNER", owner]);
        assert_eq!(grant["owner"], Reply::Bytes(owner.into()));
        assert_eq!(grant["used"], used as i64 + 1);
    }
    assert_eq!(redis.call_args(&[b"SEM.RELEASE", name, b"\xfe\0\r\n"]), 1);
    assert_eq!(redis.call_args(&[b"SEM.STATUS", name])["used"], 2);
}

#[test]
fn each_database_has_its_own_semaphores_and_timers() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER zero");
    let (mut other, mut waiter) = (server.connect(), server.connect());
    other.ok("SELECT 5");
    waiter.ok("SELECT 5");
    other.take("LIMIT 1 OWNER five");
    let mut waiter = server.park_on(waiter, "SEM.ACQUIRE s LIMIT 1 OWNER next BLOCK 0");
    assert_eq!(redis.status("waiters"), 0);
    other.ok("SEM.REFRESH s five TTL 20");
    assert_eq!(waiter.receive()["owner"], "next");
    assert_eq!((redis.holders(), other.holders()), (vec!["zero".into()], vec!["next".into()]));
}

#[test]
fn a_refresh_restarts_the_lease_for_the_length_it_last_had_and_keeps_the_token() {
    let (_server, mut redis) = start();
    let grant = redis.take("LIMIT 1 OWNER a TTL 500000");
    for (option, length) in [("", 500_000), ("TTL 70000", 70_000), ("", 70_000)] {
        let before = redis.now_ms();
        let expires_at = redis.ok(format!("SEM.REFRESH s a {option}")).int();
        assert!((before..=redis.now_ms()).contains(&(expires_at - length)));
        assert_eq!(redis.ok("ZSCORE s:owners a").int(), expires_at);
    }
    assert_eq!(redis.ok("SEM.STATUS s OWNER a")["lease"]["token"], grant["token"]);
}

#[test]
fn a_lapsed_lease_is_never_revived_and_its_late_release_adds_no_capacity() {
    let (_server, mut redis) = start();
    let late = redis.take("LIMIT 1 OWNER late TTL 5");
    redis.outlive(&late);
    assert_eq!(redis.call(format!("SEM.CHECK s late {}", late["token"].int())), 0);
    assert!(redis.call("SEM.REFRESH s late").is_nil());
    redis.take("LIMIT 1 OWNER next");
    assert_eq!(redis.call("SEM.RELEASE s late"), 0);
    assert!(redis.call("SEM.ACQUIRE s LIMIT 1").is_nil());
}

#[test]
fn a_persistent_lease_has_no_expiry_until_a_refresh_gives_it_one() {
    let (_server, mut redis) = start();
    let grant = redis.take("LIMIT 1 OWNER a PERSIST");
    assert_eq!([&grant["ttl"], &grant["expires_at"]].map(Reply::int), [-1, -1]);
    assert_eq!(redis.call("SEM.REFRESH s a"), -1);
    assert_eq!(redis.ok("SEM.STATUS s OWNER a")["lease"]["expires_at"], -1);
    assert_eq!(redis.call("PTTL s:owners"), -1);
    assert!(redis.ok("SEM.REFRESH s a TTL 50000").int() > 0);
    assert!(redis.ok("PTTL s:owners").int() > 0);
    assert_eq!(redis.call("SEM.REFRESH s a PERSIST"), -1);
    assert_eq!(redis.call("PTTL s"), -1);
}

#[test]
fn a_token_ties_refresh_release_and_check_to_one_grant() {
    let (_server, mut redis) = start();
    let old = redis.take("LIMIT 1 OWNER a")["token"].int();
    let new = redis.take("LIMIT 1 OWNER a")["token"].int();
    assert!(redis.call(format!("SEM.REFRESH s a TOKEN {old}")).is_nil());
    assert_eq!(redis.call(format!("SEM.RELEASE s a TOKEN {old}")), 0);
    assert_eq!(redis.call(format!("SEM.CHECK s a {old}")), 0);
    assert_eq!(redis.call(format!("SEM.CHECK s a {new}")), 1);
    assert!(redis.ok(format!("SEM.REFRESH s a TOKEN {new}")).int() > 0);
    assert_eq!(redis.call(format!("SEM.RELEASE s a TOKEN {new}")), 1);
    assert_eq!(redis.call(format!("SEM.CHECK s a {new}")), 0);
}

#[test]
fn cleanup_counts_the_lapsed_leases_that_it_purges() {
    let (_server, mut redis) = start();
    for (live, lapsed) in [(1, 3), (1, 2000), (700, 2000)] {
        redis.ok("FLUSHALL");
        redis.pipeline(
            (0..live + lapsed)
                .map(|index| format!("SEM.ACQUIRE s LIMIT 99999 OWNER {index} PERMITS 2")),
        );
        redis.pipeline((0..lapsed).map(|index| format!("ZADD s:owners 1 {index}")));
        assert_eq!((redis.status("holders").int(), redis.status("used").int()), (live, 2 * live));
        assert_eq!(redis.call("SEM.CLEANUP s"), lapsed);
        assert_eq!((redis.ok("ZCARD s:owners").int(), redis.ok("HLEN s").int()), (live, live + 1));
        assert_eq!(redis.call("SEM.CLEANUP s"), 0);
    }
}

#[test]
fn reset_ends_leases_and_waits_but_keeps_the_limit_and_the_tokens() {
    let (server, mut redis) = start();
    redis.ok("SEM.SETLIMIT s 3");
    redis.take("OWNER a PERMITS 2");
    let last = redis.take("OWNER b SLOT");
    let mut waiter = wait(&server, "");
    assert_eq!(redis.call("SEM.RESET s"), 2);
    assert_eq!(waiter.receive().code(), Some("UNBLOCKED"));
    assert!(redis.call("SEM.REFRESH s a").is_nil());
    let next = redis.take("SLOT");
    assert_eq!([&next["used"], &next["limit"], &next["slot"]].map(Reply::int), [1, 3, 0]);
    assert!(next["token"].int() > last["token"].int());
}
