//! Groups, `SEM.RESIZE` and several slots.

use testbed::{Connection, Reply, wait_until};

use crate::support::*;

/// Used, waiters and limit.
fn group(redis: &mut Connection, id: &str) -> (i64, i64, Reply) {
    let status = redis.ok(format!("SEM.STATUS s GROUP {id}"));
    (status["group_used"].int(), status["group_waiters"].int(), status["group_limit"].clone())
}

#[test]
fn a_quiet_group_goes_before_a_noisy_ones_backlog_and_equals_take_turns() {
    let (_server, mut redis) = start();
    redis.ok("SEM.LISTEN box");
    for owner in ["n0", "n1", "n2", "n3", "n4", "q0", "q1", "r0"] {
        redis.ok(format!(
            "SEM.ACQUIRE s LIMIT 1 INBOX box BLOCK 0 OWNER {owner} GROUP {}",
            &owner[..1]
        ));
    }
    assert_eq!(redis.status("queue").list()[0]["group"], "q");
    let mut served = Vec::new();
    while let Some(holder) = redis.holders().pop() {
        redis.ok(format!("SEM.RELEASE s {holder}"));
        served.push(holder);
    }
    assert_eq!(served, ["n0", "n1", "q0", "r0", "n2", "q1", "n3", "n4"]);
    assert_eq!(redis.ok("HKEYS s").list(), ["semaphore"]);
}

#[test]
fn a_groups_limit_holds_up_only_its_own_and_a_set_limit_overrides_it() {
    let (server, mut redis) = start();
    redis.take("LIMIT 9 GROUP a GROUPLIMIT 2 PERMITS 2 OWNER first");
    let mut waiter = wait(&server, "LIMIT 9 GROUP a GROUPLIMIT 2");
    redis.take("LIMIT 9 GROUP b GROUPLIMIT 2");
    redis.take("LIMIT 9");
    assert_eq!(group(&mut redis, "a"), (2, 1, Reply::Int(2)));
    assert_eq!(
        redis.call("SEM.ACQUIRE s LIMIT 9 GROUP b GROUPLIMIT 2 PERMITS 3").code(),
        Some("SEMLIMIT")
    );
    assert_eq!(redis.call("SEM.ACQUIRE s LIMIT 9 GROUP b OWNER first").code(), Some("SEMHELD"));

    assert_eq!(
        redis.pipeline([
            "SEM.SETLIMIT s 0 GROUP a",
            "SEM.SETLIMIT s 5 group a nx",
            "SEM.RELEASE s first"
        ]),
        [1, 0, 1]
    );
    assert_eq!(group(&mut redis, "a"), (0, 1, Reply::Int(0)));
    assert_eq!(redis.pipeline(["SEM.UNSETLIMIT s GROUP a"; 2]), [1, 0]);
    assert_eq!(waiter.receive()["used"], 3);
    assert_eq!(group(&mut redis, "nobody"), (0, 0, Reply::Nil));
}

#[test]
fn a_groups_count_follows_lapses_outside_writes_and_reloads() {
    let (server, mut redis) = start();
    for others in [0, 2000] {
        for ending in [
            "SEM.REFRESH s a TTL 1",
            "ZREM s:owners a",
            "ZADD s:owners 1 a",
            "DEL s:owners",
            "SEM.RESIZE s a 1",
        ] {
            redis.ok("FLUSHALL");
            redis.pipeline(
                (0..others).map(|index| format!("SEM.ACQUIRE s LIMIT 9999 GROUP g{index}")),
            );
            redis.take("LIMIT 9999 GROUP g GROUPLIMIT 3 PERMITS 3 OWNER a");
            let mut waiter = wait(&server, "LIMIT 9999 GROUP g GROUPLIMIT 3 PERMITS 2");
            redis.ok("DEBUG RELOAD");
            assert_eq!(group(&mut redis, "g").0, 3);
            redis.ok(ending);
            assert!(waiter.receive()["token"].int() > 0);
            assert_eq!(
                group(&mut redis, "g").0,
                2 + i64::from(ending.contains("RESIZE")),
                "{ending}"
            );
        }
    }
}

#[test]
fn a_lease_shrinks_at_will_and_grows_only_into_free_room_that_nobody_waits_for() {
    let (server, mut redis) = start();
    let grant = redis.take("LIMIT 9 OWNER a PERMITS 4 GROUP g GROUPLIMIT 6");
    assert_eq!(redis.pipeline(["SEM.RESIZE s a 7", "SEM.RESIZE s a 6"]), [4, 6]);
    let mut waiter = wait(&server, "LIMIT 9 PERMITS 8");
    assert_eq!(redis.pipeline(["SEM.RESIZE s a 2", "SEM.RESIZE s a 3"]), [2, 2]);
    assert!(
        redis.call("SEM.RESIZE s a 1 TOKEN 5").is_nil() && redis.call("SEM.RESIZE s b 1").is_nil()
    );
    assert_eq!(redis.call(format!("SEM.RESIZE s a 1 TOKEN {}", grant["token"].int())), 1);
    assert_eq!(waiter.receive()["used"], 9);
    assert_eq!(redis.call("SEM.RESIZE s a 2"), 1);
    let lease = &redis.ok("SEM.STATUS s OWNER a")["lease"];
    assert!(lease["token"] == grant["token"] && lease["expires_at"] == grant["expires_at"]);
}

#[test]
fn several_slots_are_the_lowest_free_numbers() {
    let (_server, mut redis) = start();
    ["a", "b", "c"]
        .iter()
        .for_each(|owner| _ = redis.take(&format!("LIMIT 99 SLOT OWNER {owner}")));
    redis.pipeline(["SEM.RELEASE s a", "SEM.RELEASE s c"]);
    let grant = redis.take("LIMIT 99 SLOT PERMITS 3 OWNER wide");
    assert!(grant["slot"] == 0 && grant["slots"].list() == [0, 2, 3], "{grant:?}");
    assert!(redis.call("SEM.RESIZE s wide 1").error().contains("slots can't be resized"));
    let widest = redis.take("LIMIT 99 SLOT PERMITS 64 OWNER widest")["slots"].clone();
    assert_eq!(widest.list(), (4..68).collect::<Vec<_>>());
    assert_eq!(redis.ok("SEM.STATUS s OWNER widest")["lease"]["slots"], widest);
    redis.ok("SEM.RELEASE s wide");
    assert_eq!(redis.take("LIMIT 99 SLOT PERMITS 4")["slots"].list(), [0, 2, 3, 68]);
}

#[test]
fn a_resize_keeps_to_the_groups_limit_and_keeps_its_count_readable() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 10 OWNER a GROUP g GROUPLIMIT 2");
    redis.take("LIMIT 10 OWNER b GROUP g");
    assert_eq!(
        redis.pipeline(["SEM.RELEASE s b", "SEM.RESIZE s a 9", "SEM.RELEASE s a"]),
        [1, 1, 1]
    );
    let most = 1_i64 << 48;
    redis.ok(format!("SEM.SETLIMIT s {most} GROUP g"));
    redis.take(&format!("LIMIT {most} PERMITS {most} OWNER a GROUP g"));
    assert_eq!(redis.call("SEM.RESIZE s a 1"), 1);
    assert_eq!(group(&mut redis, "g"), (1, 0, Reply::Int(most)));
}

#[test]
fn a_lapsed_crowd_leaves_nothing_but_a_groups_set_limit() {
    let (_server, mut redis) = start();
    redis.ok("SEM.SETLIMIT s 5 GROUP kept");
    redis.pipeline(
        (0..3000).map(|index| format!("SEM.ACQUIRE s LIMIT 9999 TTL 2000 GROUP g{index}")),
    );
    wait_until("the records are gone", || redis.call("HLEN s") == 2);
    assert_eq!(group(&mut redis, "kept"), (0, 0, Reply::Int(5)));
}
