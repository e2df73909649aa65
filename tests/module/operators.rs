//! What an operator sees: the queues, the counters and the log.

use testbed::{Connection, wait_until};

use crate::acl::log_in;
use crate::support::*;

fn queues(redis: &mut Connection, options: &str) -> Vec<String> {
    redis
        .ok(format!("SEM.QUEUES {options}"))
        .list()
        .iter()
        .map(|queue| queue["name"].text())
        .collect()
}

#[test]
fn queues_lists_this_databases_waits_longest_first_as_far_as_the_user_may_read() {
    let (server, mut redis) = start();
    redis.pipeline([
        "SEM.SETLIMIT t 0",
        "SEM.ACQUIRE s LIMIT 2 PERMITS 2",
        "SEM.ACQUIRE idle LIMIT 1",
    ]);
    let _waiters = ["t", "s LIMIT 2", "s LIMIT 2 GROUP g PRIORITY 1", "t PRIORITY 5"]
        .map(|call| server.park(format!("SEM.ACQUIRE {call} BLOCK 0")));
    let listed = redis.ok("SEM.QUEUES");
    let [t, s] = listed.list() else { panic!("{listed:?}") };
    assert_eq!(field_names(s), ["name", "waiters", "waited", "used", "limit"]);
    assert_eq!(
        [&s["waiters"], &s["used"], &s["limit"], &t["used"], &t["limit"]].map(|field| field.int()),
        [2, 2, 2, 0, 0]
    );
    assert!(t["name"] == "t" && t["waited"].int() >= s["waited"].int());
    assert_eq!(queues(&mut redis, "count 1"), ["t"]);

    assert_eq!(queues(&mut log_in(&server, "+sem.queues %R~s* ~t"), "COUNT 1"), ["s"]);
    assert!(redis.ok("ACL LOG").list().is_empty());
    redis.ok("SELECT 1");
    assert!(queues(&mut redis, "").is_empty());
}

#[test]
fn resetstat_resets_the_counters_but_not_the_gauges_and_only_if_the_server_ran_it() {
    let (server, mut redis) = start();
    let mut stranger = log_in(&server, "+ping");
    for _ in 0..2 {
        redis.take("LIMIT 1 OWNER a TTL 5");
        redis.take("LIMIT 1 OWNER b BLOCK 0");
        let _waiter = wait(&server, "LIMIT 1 OWNER c");
        assert_eq!(stranger.call("CONFIG RESETSTAT").code(), Some("NOPERM"));
        assert_eq!(redis.info_int("semaphore_granted"), 2);
        redis.pipeline(["config resetstat", "SEM.REFRESH s nobody"]);
        let fields = ["granted", "expired", "handed_off", "wait_max_ms", "refresh_lost", "waiters"];
        assert_eq!(
            fields.map(|field| redis.info_int(&format!("semaphore_{field}"))),
            [0, 0, 0, 0, 1, 1]
        );
        redis.pipeline(["SEM.RELEASE s c", "SEM.RELEASE s b"]);
    }
}

#[test]
fn commands_right_after_resetstat_are_counted_and_those_right_before_are_not() {
    let (server, mut redis) = start();
    let take = |owner: &str| format!("SEM.ACQUIRE s LIMIT 1000 OWNER {owner}");
    for (before, after) in [(1, 100), (0, 3), (3, 0), (5, 2), (20, 900)] {
        redis.ok("SEM.RESET s");
        redis.info("semaphore_granted");
        let mut lines = Vec::from_iter((0..before).map(|n| take(&format!("before{n}"))));
        lines.extend(
            ["SEM.ACQUIRE s WRONG", "CONFIG RESETSTAT", "SEM.ACQUIRE s WRONG"].map(Into::into),
        );
        lines.extend((0..after).map(|n| take(&format!("after{n}"))));
        redis.pipeline(lines);
        assert_eq!(redis.info_int("semaphore_granted"), after, "after {before}");
    }

    // A call that is parked comes in the same turn as the reset.
    redis.ok("SEM.RESET s");
    let mut waiter = server.connect();
    waiter.send("SEM.ACQUIRE other LIMIT 1");
    waiter.send("CONFIG RESETSTAT");
    waiter.send("SEM.ACQUIRE s LIMIT 1 OWNER a");
    waiter.send("SEM.ACQUIRE s LIMIT 1 OWNER b BLOCK 0 SENIORITY 5000");
    wait_until("it is parked", || redis.info_int("semaphore_waiters") == 1);
    assert_eq!(redis.info_int("semaphore_granted"), 1);

    // So does the end of that call, whose client is killed.
    redis.pipeline(["CONFIG RESETSTAT", "SEM.ACQUIRE last LIMIT 1", "CLIENT KILL TYPE normal"]);
    assert_eq!(redis.info_int("semaphore_granted"), 1);
}

#[test]
fn the_log_records_revocations_resets_and_limit_changes_as_text() {
    let (server, mut redis) = start();
    redis.call_args(&["SEM.ACQUIRE", "s", "LIMIT", "1", "OWNER", "a\nb"]);
    redis.call_args(&["SEM.REVOKE", "s", "a\nb"]);
    redis.pipeline([
        "SEM.REVOKE s nobody",
        "SEM.SETLIMIT s 4",
        "SEM.SETLIMIT s 9 NX",
        "SEM.INCRLIMIT s 1",
        "SEM.SETLIMIT s 2 GROUP %s",
        "SEM.UNSETLIMIT s",
        "SEM.RESET s",
    ]);
    let log = server.log();
    let changes: Vec<_> = log
        .lines()
        .filter_map(|line| Some(line.split_once("'s' in database 0: user 'default' ")?.1))
        .collect();
    assert_eq!(
        changes,
        [
            r"revoked the lease of 'a\nb'",
            "set the limit to 4",
            "set the limit to 5",
            "set the limit of group '%s' to 2",
            "unset the limit",
            "reset it, which ended 1 leases"
        ]
    );
    redis.pipeline(["SEM.SETLIMIT s 1"; 5000]);
    assert!(server.log().contains("further changes in this second are not logged"));
}

#[test]
fn queues_held_lists_the_semaphores_by_their_oldest_lease() {
    let (_server, mut redis) = start();
    let hold =
        |name: &str, owner: u32| format!("SEM.ACQUIRE {name} LIMIT 999 OWNER {owner} PERSIST");
    let age = |redis: &mut Connection| {
        let then = redis.now_ms();
        wait_until("time passes", || redis.now_ms() > then + 1);
    };
    redis.ok(hold("oldest", 5));
    age(&mut redis);
    redis.ok(hold("next", 1));
    age(&mut redis);
    // These take the search several steps, and sort before and after the oldest.
    // They block, and Valkey 9.1 can stop reading a long pipeline of such calls.
    (10..700).for_each(|owner| _ = redis.ok(hold("oldest", owner)));
    redis.pipeline([hold("a", 1), hold("gone", 1), "SEM.RESET gone".into()]);

    assert_eq!(queues(&mut redis, "held 0"), ["oldest", "next", "a"]);
    assert_eq!(queues(&mut redis, "HELD 0 COUNT 1"), ["oldest"]);
    assert!(queues(&mut redis, "HELD 600000").is_empty() && queues(&mut redis, "").is_empty());
    let listed = redis.ok("SEM.QUEUES HELD 0");
    assert!(listed.list()[0]["held"].int() >= 4 && listed.list()[0]["used"] == 691);
}

#[test]
fn the_keys_of_a_busy_semaphore_become_tables_and_hold_nothing_more() {
    let (_server, mut redis) = start();
    redis.pipeline((0..40).map(|owner| format!("SEM.ACQUIRE s LIMIT 99 OWNER {owner} TTL 30000")));
    wait_until("both have changed", || {
        redis.pipeline(["SEM.ACQUIRE s LIMIT 99 OWNER other", "SEM.RELEASE s other"]);
        redis.ok("OBJECT ENCODING s") == "hashtable"
            && redis.ok("OBJECT ENCODING s:owners") == "skiplist"
    });
    assert!(redis.ok("ZCARD s:owners") == 40 && redis.ok("HLEN s") == 41);
}
