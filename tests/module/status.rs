use testbed::Reply::{self, Int, Nil};

use crate::support::*;

fn values(map: &Reply) -> Vec<Reply> {
    map.fields().into_iter().map(|(_, value)| value.clone()).collect()
}

#[test]
fn an_unknown_semaphore_is_empty() {
    let (_server, mut redis) = start();
    let status = redis.ok("SEM.STATUS s");
    assert_eq!(
        field_names(&status),
        [
            "limit",
            "limit_set",
            "used",
            "available",
            "holders",
            "waiters",
            "token",
            "grace",
            "reserved",
            "paused"
        ]
    );
    assert_eq!(
        values(&status),
        [Nil, Int(0), Int(0), Nil, Int(0), Int(0), Nil, Int(0), Int(0), Int(0)]
    );
}

#[test]
fn the_limit_is_the_set_one_or_else_the_latest_grants_while_anyone_holds() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 9 OWNER a PERMITS 3");
    let token = redis.take("LIMIT 5 OWNER b")["token"].clone();
    assert_eq!(
        values(&redis.ok("SEM.STATUS s")),
        [Int(5), Int(0), Int(4), Int(1), Int(2), Int(0), token, Int(0), Int(0), Int(0)]
    );
    redis.ok("SEM.SETLIMIT s 7");
    assert_eq!(values(&redis.ok("SEM.STATUS s"))[..4], [Int(7), Int(1), Int(4), Int(3)]);
    redis.pipeline(["SEM.UNSETLIMIT s", "SEM.RELEASE s a", "SEM.RELEASE s b"]);
    assert_eq!(redis.status("limit"), Nil);
}

#[test]
fn lapsed_leases_do_not_count_and_are_not_purged_by_a_read() {
    let (_server, mut redis) = start();
    let grant = redis.take("LIMIT 3 OWNER a PERMITS 2 TTL 5");
    redis.outlive(&grant);
    let status = redis.ok("SEM.STATUS s OWNER a FULL");
    assert_eq!(
        [&status["used"], &status["holders"], &status["limit"], &status["lease"]],
        [&Int(0), &Int(0), &Nil, &Nil]
    );
    assert!(status["leases"].list().is_empty());
    assert_eq!(redis.call("ZCARD s:owners"), 1);
}

#[test]
fn owner_shows_a_lease_or_a_place() {
    let (server, mut redis) = start();
    let grant = redis.take("LIMIT 1 OWNER a SLOT");
    let _waiters = ["b", "c"].map(|owner| wait(&server, &format!("LIMIT 1 OWNER {owner}")));
    let status = redis.ok("SEM.STATUS s OWNER a");
    assert_eq!(field_names(&status)[8..], ["lease", "position", "reserved", "paused"]);
    assert_eq!(
        field_names(&status["lease"]),
        [
            "owner",
            "token",
            "permits",
            "acquired_at",
            "expires_at",
            "slot",
            "revoked",
            "slots",
            "group"
        ]
    );
    let expected = [
        grant["token"].clone(),
        Int(1),
        Int(granted_at(&grant)),
        grant["expires_at"].clone(),
        Int(0),
        Int(0),
        grant["slots"].clone(),
        Nil,
    ];
    assert_eq!(values(&status["lease"])[1..], expected);
    assert_eq!(status["position"], Nil);
    assert_eq!(values(&redis.ok("SEM.STATUS s OWNER c"))[8..10], [Nil, Int(2)]);
}

#[test]
fn full_lists_leases_by_expiry_and_waiters_in_serving_order_up_to_count() {
    let (server, mut redis) = start();
    redis.take("LIMIT 3 OWNER never PERSIST");
    redis.take("LIMIT 3 OWNER soon TTL 60000");
    redis.take("LIMIT 3 OWNER later TTL 600000");
    let _others = ["b", "c"].map(|owner| wait(&server, &format!("LIMIT 3 OWNER {owner}")));
    let mut urgent = server.connect();
    let id = urgent.ok("CLIENT ID");
    let _urgent =
        server.park_on(urgent, "SEM.ACQUIRE s LIMIT 3 OWNER urgent PERMITS 2 PRIORITY 4 BLOCK 0");

    let status = redis.ok("SEM.STATUS s FULL");
    assert_eq!(owners_in(&status["leases"]), ["soon", "later", "never"]);
    let head = &status["queue"].list()[0];
    assert_eq!(
        field_names(head),
        [
            "owner",
            "permits",
            "priority",
            "waited",
            "client_id",
            "limit",
            "group",
            "blocked_by",
            "reason"
        ]
    );
    assert_eq!([&head["permits"], &head["priority"], &head["client_id"]], [&Int(2), &Int(4), &id]);
    let short = redis.ok("SEM.STATUS s FULL COUNT 2");
    assert_eq!(
        [owners_in(&short["leases"]), owners_in(&short["queue"])],
        [["soon", "later"], ["urgent", "b"]]
    );

    redis.pipeline(["SEM.ACQUIRE many LIMIT 200"; 150]);
    assert_eq!(redis.ok("SEM.STATUS many FULL")["leases"].list().len(), 100);
}
