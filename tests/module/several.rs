//! `SEM.MACQUIRE`. The core's property tests cover its order in more detail.

use std::thread;

use testbed::{Reply, wait_until};

use crate::acl::log_in;
use crate::support::*;

fn each(grants: &Reply, field: &str) -> Vec<i64> {
    grants.list().iter().map(|grant| grant[field].int()).collect()
}

#[test]
fn each_name_gets_an_ordinary_lease_with_its_own_options() {
    for protocol in [2, 3] {
        let (_server, mut redis) = start();
        redis.ok(format!("HELLO {protocol}"));
        let call = "sem.macquire 3 s t u limit 5 ttl 9000 for u permits 2 slot persist for s limit 7 owner a group g";
        let grants = redis.ok(call);
        assert_eq!(
            [each(&grants, "limit"), each(&grants, "used"), each(&grants, "ttl")],
            [[7, 5, 5], [1, 1, 2], [9000, 9000, -1]]
        );
        assert_eq!(grants.list()[2]["slots"].list(), [0, 1]);
        assert_eq!(
            ["s", "t"]
                .map(|name| redis.ok(format!("SEM.STATUS {name} GROUP g"))["group_used"].int()),
            [1, 1]
        );

        let again = redis.ok(call);
        assert!(
            each(&again, "used") == [1, 1, 2]
                && each(&again, "token")[0] > each(&grants, "token")[2]
        );
        assert_eq!(redis.call(format!("SEM.RELEASE t a TOKEN {}", each(&again, "token")[1])), 1);
        assert!(redis.ok("SEM.REFRESH s a").int() > 0);
    }
}

#[test]
fn a_refusal_or_an_error_at_one_name_takes_nothing_at_any() {
    let (_server, mut redis) = start();
    redis.pipeline(["SEM.ACQUIRE full LIMIT 1", "SET text x", "SET bad:fencing x"]);
    let before = redis.digest();
    for (call, code) in [
        ("2 s full LIMIT 1", None),
        ("2 s full LIMIT 1 BLOCK 5", None),
        ("2 s text LIMIT 1", Some("WRONGTYPE")),
        ("2 s bad LIMIT 1", Some("ERR")),
        ("2 s t FOR s LIMIT 1", Some("SEMNOLIMIT")),
        ("2 s t LIMIT 1 BLOCK 0 FOR t PERMITS 2", Some("SEMLIMIT")),
    ] {
        let reply = redis.call(format!("SEM.MACQUIRE {call}"));
        assert!(reply.code() == code && (code.is_some() || reply.is_nil()), "{call}: {reply:?}");
        assert_eq!((redis.digest(), redis.status("waiters").int()), (before.clone(), 0), "{call}");
    }
}

#[test]
fn a_waiter_holds_nothing_and_delays_nobody_at_a_name_that_has_room() {
    let (server, mut redis) = start();
    let licence = redis.ok("SEM.ACQUIRE t LIMIT 1 OWNER old");
    let mut waiter =
        server.park("SEM.MACQUIRE 2 s t OWNER both BLOCK 0 LIMIT 1 FOR s LIMIT 3 PERMITS 2");
    assert_eq!((redis.status("used").int(), redis.queue()), (0, vec!["both".into()]));
    let why = redis.ok("SEM.STATUS s FULL")["queue"].list()[0].clone();
    assert!(why["blocked_by"] == "t" && why["reason"] == "limit");
    redis.take("LIMIT 3");
    redis.take("LIMIT 3 PERMITS 2 OWNER brief");
    redis.ok("SEM.RELEASE s brief");
    redis.ok("SEM.REFRESH t old TTL 20");
    let grants = waiter.receive();
    assert!(each(&grants, "used") == [3, 1] && each(&grants, "token")[1] > licence["token"].int());
}

#[test]
fn whatever_ends_the_wait_at_one_name_ends_it_at_all() {
    let (server, mut redis) = start();
    for (ending, code) in [
        ("SEM.RELEASE s both", None),
        ("SEM.RELEASE t both", None),
        ("SEM.SETLIMIT s 1", Some("SEMLIMIT")),
        ("SEM.RESET t", Some("UNBLOCKED")),
        ("SET t:fencing x", Some("ERR")),
        ("SET s x", Some("WRONGTYPE")),
    ] {
        redis.pipeline(["FLUSHALL", "SEM.ACQUIRE t LIMIT 2 OWNER old"]);
        let mut waiter = server.park("SEM.MACQUIRE 2 s t OWNER both BLOCK 0 LIMIT 2 PERMITS 2");
        redis.pipeline([ending, "SEM.RELEASE t old"]);
        let reply = waiter.receive();
        assert!(reply.code() == code && (code.is_some() || reply.is_nil()), "{ending}: {reply:?}");
        assert!(
            redis.ok("SEM.QUEUES").list().is_empty() && redis.call("EXISTS s:owners t:owners") == 0,
            "{ending}"
        );
    }
}

#[test]
fn an_inbox_gets_one_event_under_the_first_name_and_unread_grants_go_back() {
    let (server, mut redis) = start();
    let mut listener = server.connect();
    listener.ok("SEM.LISTEN box");
    redis.take("LIMIT 1 OWNER old");
    for owner in ["a", "b"] {
        assert_eq!(
            redis.call(format!("SEM.MACQUIRE 2 t s LIMIT 1 OWNER {owner} INBOX box BLOCK 0")),
            "WAITING"
        );
    }
    redis.ok("SEM.RELEASE s old");
    let events = listener.ok("SEM.LISTEN box BLOCK 0");
    let [event] = events.list() else { panic!("{events:?}") };
    assert!(
        event["name"] == "t" && event["owner"] == "a" && each(&event["grant"], "used") == [1, 1]
    );

    redis.pipeline(["SEM.RELEASE s a", "SEM.RELEASE t a"]);
    assert_eq!(redis.holders(), ["b"]);
    drop(listener);
    wait_until("both leases end", || redis.call("EXISTS s:owners t:owners") == 0);
}

#[test]
fn every_name_needs_its_three_keys_at_the_call_and_at_the_grant() {
    let (server, mut redis) = start();
    let call = "SEM.MACQUIRE 2 s t LIMIT 1 BLOCK 0";
    for patterns in ["~s* ~t:*", "~s* ~t ~t:owners", "~s* %R~t*"] {
        assert_eq!(log_in(&server, &format!("+@all {patterns}")).call(call).code(), Some("NOPERM"));
    }
    redis.take("LIMIT 1 OWNER old");
    let mut waiter = server.park_on(log_in(&server, "+sem.macquire +client ~s* ~t*"), call);
    redis.pipeline(["ACL SETUSER worker resetkeys ~s*", "SEM.RELEASE s old"]);
    assert_eq!(waiter.receive().code(), Some("NOPERM"));
    wait_until("both leases end", || redis.call("EXISTS s:owners t:owners") == 0);
}

#[test]
fn callers_that_name_the_same_semaphores_in_any_order_all_finish_within_every_limit() {
    let (server, mut redis) = start();
    thread::scope(|scope| {
        for (index, names) in
            ["s t", "t s", "t u", "u s", "s u", "u t"].iter().cycle().take(12).enumerate()
        {
            let mut worker = server.connect();
            scope.spawn(move || {
                for _ in 0..100 {
                    let options = format!(
                        "OWNER w{index} PERMITS {} GROUP g{} GROUPLIMIT 2",
                        1 + index % 2,
                        index % 5
                    );
                    let grants =
                        worker.ok(format!("SEM.MACQUIRE 2 {names} LIMIT 3 BLOCK 0 {options}"));
                    assert!(each(&grants, "used").iter().all(|&used| used <= 3));
                    names.split(' ').for_each(|name| {
                        assert_eq!(worker.call(format!("SEM.RELEASE {name} w{index}")), 1)
                    });
                }
            });
        }
    });
    assert_eq!(
        (redis.info_int("semaphore_granted"), redis.info_int("semaphore_waiters")),
        (2400, 0)
    );
}

#[test]
fn one_release_lets_in_more_waits_than_fit_in_one_batch() {
    let (_server, mut redis) = start();
    redis.pipeline(["SEM.LISTEN box", "SEM.ACQUIRE s LIMIT 900 PERMITS 900 OWNER old"]);
    redis.pipeline(
        (0..900)
            .map(|index| format!("SEM.MACQUIRE 2 t{} s LIMIT 900 INBOX box BLOCK 0", index % 3)),
    );
    redis.ok("SEM.RELEASE s old");
    redis.wait_for_status("used", 900);
}
