//! Something other than the module changes a semaphore's keys.

use testbed::{Reply, Server, wait_until};

use crate::support::*;

#[test]
fn an_owner_that_was_put_there_holds_one_permit_with_no_token() {
    let (_server, mut redis) = start();
    redis.ok("ZADD s:owners inf forever 99999999999999.5 fraction -inf lapsed");
    let lease = redis.ok("SEM.STATUS s OWNER fraction")["lease"].clone();
    assert_eq!(
        [&lease["permits"], &lease["token"], &lease["slot"]],
        [&Reply::Int(1), &Reply::Nil, &Reply::Nil]
    );
    assert_eq!(redis.take("LIMIT 3")["used"], 3);
    assert!(redis.call("SEM.ACQUIRE s LIMIT 3").is_nil());
    assert_eq!(redis.call("PTTL s:owners"), -1);

    let before = redis.now_ms();
    assert!(
        (before..=redis.now_ms() + 1000)
            .contains(&(redis.ok("SEM.REFRESH s fraction").int() - 30_000))
    );
    assert!(redis.call("SEM.REFRESH s fraction TOKEN 1").is_nil());
    assert_eq!(redis.call("SEM.RELEASE s forever"), 1);
    assert_eq!(redis.status("used"), 2);
}

#[test]
fn removing_owners_frees_their_weights_and_slots_for_waiters() {
    let (server, mut redis) = start();
    for others in [0, 40] {
        for removal in [
            "ZREM s:owners heavy slotted",
            "DEL s:owners",
            "DEL s s:owners s:fencing",
            "FLUSHALL",
            "FLUSHDB ASYNC",
            "SWAPDB 0 1",
        ] {
            redis.ok("FLUSHALL");
            let limit = format!("LIMIT {} TTL 600000", others + 4);
            redis.pipeline((0..others).map(|_| format!("SEM.ACQUIRE s {limit}")));
            redis.take(&format!("{limit} OWNER heavy PERMITS 3"));
            redis.take(&format!("{limit} OWNER slotted SLOT"));
            let mut heavy = wait(&server, &format!("{limit} PERMITS 3"));
            let mut slotted = wait(&server, &format!("{limit} SLOT"));
            redis.ok(removal);
            let left = if removal.starts_with("ZREM") { others } else { 0 };
            assert_eq!(heavy.receive()["used"], left + 3, "{removal}");
            assert_eq!(slotted.receive()["slot"], 0, "{removal}");
            assert!(redis.call("SEM.REFRESH s heavy").is_nil());
            assert_eq!(redis.status("used"), left + 4);
        }
    }
}

#[test]
fn waiters_notice_within_250_ms() {
    let (server, mut redis) = start();
    wait_until("a removal just after the waiter came is noticed in time", || {
        redis.ok("SEM.RESET s");
        redis.take("LIMIT 1 OWNER a PERSIST");
        let mut waiter = wait(&server, "LIMIT 1");
        redis.ok("ZREM s:owners a");
        waiter.receive()["waited"].int() <= 250
    });
}

#[test]
fn a_removal_shows_in_status_at_once_even_when_an_addition_hides_it() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 5 OWNER heavy PERMITS 4");
    redis.pipeline(["ZADD s:owners 99999999999999 foreign", "ZREM s:owners heavy"]);
    assert_eq!(redis.status("used"), 1);
    assert_eq!(redis.take("LIMIT 5 PERMITS 4")["used"], 5);
    redis.ok("ZADD s:owners 99999999999999 heavy");
    assert!(redis.ok("SEM.STATUS s OWNER heavy")["lease"]["token"].is_nil());
}

#[test]
fn a_score_that_was_lowered_wakes_the_waiter() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER a PERSIST");
    let mut waiter = wait(&server, "LIMIT 1");
    redis.ok("ZADD s:owners 1 a");
    assert_eq!(waiter.receive()["used"], 1);
}

#[test]
fn waiters_stay_with_their_database_and_face_the_holders_that_were_swapped_in() {
    let (server, mut redis) = start();
    redis.ok("SELECT 1");
    redis.take("LIMIT 2 OWNER incoming SLOT");
    redis.ok("SELECT 0");
    redis.take("LIMIT 2 OWNER outgoing PERMITS 2");
    let mut waiters = ["b", "c"].map(|owner| wait(&server, &format!("LIMIT 2 OWNER {owner} SLOT")));
    redis.ok("SWAPDB 0 1");
    assert_eq!(waiters[0].receive()["slot"], 1);
    assert_eq!(
        (redis.holders(), redis.queue()),
        (vec!["b".into(), "incoming".into()], vec!["c".into()])
    );
    redis.ok("SELECT 1");
    assert_eq!((redis.status("used").int(), redis.status("waiters").int()), (2, 0));
}

#[test]
fn deleting_the_hash_drops_the_set_limit_and_keeps_the_holders() {
    let (server, mut redis) = start();
    redis.ok("SEM.SETLIMIT s 1");
    redis.take("OWNER a");
    let (mut without_limit, mut with_limit) = (wait(&server, ""), wait(&server, "LIMIT 2"));
    redis.ok("DEL s");
    assert_eq!(without_limit.receive().code(), Some("SEMNOLIMIT"));
    assert_eq!(with_limit.receive()["used"], 2);
}

#[test]
fn waiters_are_told_when_a_key_is_overwritten_with_another_type() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 TTL 600000");
    let mut waiter = wait(&server, "LIMIT 1");
    redis.ok("SET s:owners mine");
    assert_eq!(waiter.receive().code(), Some("WRONGTYPE"));
    assert_eq!(redis.call("GET s:owners"), "mine");
}

#[test]
fn a_fencing_key_of_another_type_stops_grants_but_no_holder_and_is_left_alone() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER a TTL 5000");
    let mut waiter = wait(&server, "LIMIT 1");
    redis.pipeline(["DEL s:fencing", "RPUSH s:fencing mine", "PEXPIREAT s:fencing 99999999999999"]);
    for call in ["SEM.ACQUIRE s LIMIT 2", "SEM.ACQUIRE s OWNER a", "SEM.STATUS s"] {
        assert_eq!(redis.call(call).code(), Some("WRONGTYPE"), "{call}");
    }
    for length in ["TTL 25000", "TTL 20000"] {
        assert!(redis.ok(format!("SEM.REFRESH s a {length}")).int() > redis.now_ms());
    }
    assert_eq!(redis.call("SEM.RELEASE s a"), 1);
    assert_eq!(waiter.receive().code(), Some("WRONGTYPE"));
    assert_eq!(redis.call("LINDEX s:fencing 0"), "mine");
    assert_eq!(redis.call("PEXPIRETIME s:fencing"), 99_999_999_999_999);
}

#[test]
fn a_refresh_stores_its_expiry_exactly_whatever_the_score_was() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 1 OWNER a");
    for score in ["inf", "1e300", "99999999999999.5", "99999999999999"] {
        redis.ok(format!("ZADD s:owners {score} a"));
        let expiry = redis.ok("SEM.REFRESH s a").int();
        assert_eq!(redis.call(format!("ZCOUNT s:owners {expiry} {expiry}")), 1, "{score}");
    }
}

#[test]
fn an_applications_own_sorted_set_is_refused_and_left_alone() {
    let (_server, mut redis) = start();
    let yesterday = redis.now_ms() - 86_400_000;
    for members in
        ["1 ann 2 bob", "-5 ann", "-inf ann", "0 ann inf bob", &format!("{yesterday} ann")]
    {
        for neighbour in ["PING", "SET s:fencing north-side"] {
            redis.pipeline(["FLUSHALL", &format!("ZADD s:owners {members}"), neighbour]);
            let before = redis.digest();
            for call in crate::bad_input::COMMANDS {
                assert_eq!(redis.call(call).code(), Some("WRONGTYPE"), "{call} on {members}");
            }
            assert_eq!((redis.digest(), redis.call("PTTL s:owners").int()), (before, -1));
        }
    }
}

#[test]
fn a_lease_that_was_added_by_hand_still_lapses() {
    let (_server, mut redis) = start();
    let soon = redis.now_ms() + 100;
    redis.ok(format!("ZADD s:owners {soon} foreign"));
    assert!(granted_at(&redis.take("LIMIT 1 BLOCK 0")) >= soon);
}

#[test]
fn a_flush_just_after_a_save_wakes_the_waiters_of_many_semaphores() {
    let server = Server::with(&["save 3600 1"]);
    let mut redis = server.connect();
    let ask = |index| format!("SEM.ACQUIRE s{index} LIMIT 1 TTL 30000 BLOCK 0");
    redis.pipeline((0..201).map(ask));
    let waiters: Vec<_> = (0..201).map(|index| server.park(ask(index))).collect();
    redis.ok("SAVE");
    assert!(redis.call("SEM.ACQUIRE s0 LIMIT 1 BLOCK 450").is_nil(), "time to recheck the queues");
    redis.ok("FLUSHALL");
    for mut waiter in waiters {
        assert!(waiter.receive()["waited"].int() < 25_000);
    }
}

#[test]
fn a_limit_that_comes_in_from_outside_wakes_the_waiter() {
    let (server, mut redis) = start();
    for way in ["SWAPDB", "COPY", "RESTORE", "HSET"] {
        redis.pipeline(["FLUSHALL", "SEM.SETLIMIT s 0", "SEM.SETLIMIT five 5", "COPY five s DB 1"]);
        let mut waiter = wait(&server, "");
        let Reply::Bytes(dump) = redis.ok("DUMP five") else { panic!("no dump") };
        let summary = redis.ok("HGET five semaphore").text();
        let reply = match way {
            "SWAPDB" => redis.call("SWAPDB 0 1"),
            "COPY" => redis.call("COPY five s REPLACE"),
            "RESTORE" => redis.call_args(&[&b"RESTORE"[..], b"s", b"0", &dump, b"REPLACE"]),
            _ => redis.call_args(&["HSET", "s", "semaphore", &summary]),
        };
        assert_eq!(reply.code(), None);
        assert_eq!(waiter.receive()["limit"], 5, "{way}");
    }
}

#[test]
fn no_key_outside_the_three_matters() {
    let (server, mut redis) = start();
    for suffix in ["parked", "probed", "parked:", "probed:"] {
        redis.call_args(&["SET", &format!("s:\0{suffix}"), "mine"]);
    }
    redis.take("LIMIT 1 OWNER a");
    let mut waiter = wait(&server, "LIMIT 1");
    redis.ok("SEM.REFRESH s a TTL 20");
    assert_eq!(waiter.receive()["used"], 1);
}

#[test]
fn a_removal_among_thousands_of_weighted_holders_frees_its_weight() {
    let (server, mut redis) = start();
    let limit = "LIMIT 9000 PERMITS 3 TTL 30000";
    redis.pipeline((0..3000).map(|index| format!("SEM.ACQUIRE s {limit} OWNER {index}")));
    redis.ok("ZREM s:owners 1234");
    redis.wait_for_status("used", 8997);
    redis.take(limit);
    let mut waiter = wait(&server, limit);
    redis.ok("ZREM s:owners 77");
    assert_eq!(waiter.receive()["used"], 9000);
}
