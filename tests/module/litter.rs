use testbed::{Connection, wait_until};

use crate::support::*;

/// The deadlines of the keys that exist; -1 is none.
fn deadlines(redis: &mut Connection) -> Vec<i64> {
    let all = KEYS.map(|key| redis.ok(format!("PEXPIRETIME {key}")).int());
    all.into_iter().filter(|&deadline| deadline != -2).collect()
}

#[test]
fn one_off_names_leave_no_key_whether_released_or_abandoned() {
    let (_server, mut redis) = start();
    for batch in 0..20 {
        redis.pipeline((batch * 1000..(batch + 1) * 1000).flat_map(|index| {
            let owner = if index % 2 == 0 { "a" } else { "nobody" };
            let extra = ["", "SLOT", "PERMITS 2"][index % 3];
            [
                format!("SEM.ACQUIRE job{index} LIMIT 2 OWNER a TTL 100 {extra}"),
                format!("SEM.RELEASE job{index} {owner}"),
            ]
        }));
    }
    assert_eq!(redis.info_int("semaphore_granted"), 20_000);
    wait_until("every key has expired", || redis.call("DBSIZE") == 0);
}

#[test]
fn keys_outlast_the_latest_expiry_by_less_than_ten_seconds() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 5 OWNER a TTL 20000");
    let steps = [
        "SEM.ACQUIRE s LIMIT 5 OWNER b TTL 90000",
        "SEM.ACQUIRE s LIMIT 5 TTL 30000",
        "SEM.REFRESH s a TTL 900000",
        "SEM.REFRESH s a TTL 40000",
        "SEM.REFRESH s b TTL 94000",
        "SEM.REFRESH s b TTL 98000",
        "DEL s:fencing",
        "SEM.ACQUIRE s LIMIT 5 TTL 1000",
    ];
    for step in steps {
        redis.ok(step);
        let latest = redis.ok("ZRANGE s:owners -1 -1 WITHSCORES").list()[1].int();
        assert_eq!(
            deadlines(&mut redis)
                .iter()
                .filter(|&deadline| (latest..latest + 10_000).contains(deadline))
                .count(),
            if step.starts_with("DEL") { 2 } else { 3 },
            "{step}"
        );
    }
}

#[test]
fn keys_are_gone_within_two_minutes_of_the_last_release_of_a_long_lease() {
    let (_server, mut redis) = start();
    for (length, ending) in [
        ("TTL 86400000", "SEM.RELEASE s a"),
        ("PERSIST", "SEM.RELEASE s a"),
        ("PERSIST", "SEM.RESET s"),
    ] {
        redis.take(&format!("LIMIT 9 OWNER a {length}"));
        redis.take("LIMIT 9 TTL 100");
        redis.ok(ending);
        let now = redis.now_ms();
        assert!(
            deadlines(&mut redis).iter().all(|deadline| (0..now + 120_000).contains(deadline)),
            "{length} {ending}"
        );
    }
}

#[test]
fn a_set_limit_lasts_until_it_is_unset() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 1 OWNER a");
    redis.pipeline(["SEM.SETLIMIT s 2", "SEM.ACQUIRE s OWNER b", "SEM.RELEASE s a"]);
    assert_eq!(redis.call("PTTL s"), -1);
    redis.ok("SEM.UNSETLIMIT s");
    assert!(redis.ok("PTTL s").int() > 0);
    redis.pipeline(["SEM.SETLIMIT s 2", "SEM.RELEASE s b", "SEM.UNSETLIMIT s"]);
    assert_eq!(redis.call("EXISTS s"), 0);
}

#[test]
fn reads_and_refused_calls_create_no_key() {
    let (_server, mut redis) = start();
    redis.ok("ZADD s:owners 99999999999999 foreign");
    for name in ["s", "unknown"] {
        let calls = [
            "STATUS {} FULL",
            "CHECK {} a 1",
            "REFRESH {} a",
            "RELEASE {} a",
            "CLEANUP {}",
            "UNSETLIMIT {}",
            "INCRLIMIT {} 1",
            "ACQUIRE {}",
            "ACQUIRE {} LIMIT 1 PERMITS 2",
        ];
        redis.pipeline(calls.map(|call| format!("SEM.{}", call.replace("{}", name))));
    }
    assert!(redis.call("SEM.ACQUIRE s LIMIT 1 BLOCK 1").is_nil());
    assert_eq!(redis.call("SEM.RESET unknown"), 0);
    assert_eq!(redis.call("DBSIZE"), 1);
}

#[test]
fn dead_holders_are_counted_even_if_nobody_calls_before_their_keys_expire() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 1 TTL 1");
    redis.pipeline(["SEM.ACQUIRE released LIMIT 1 OWNER a TTL 1000", "SEM.RELEASE released a"]);
    // A crowd's keys are deleted in the background first, or the server would free them at one go.
    redis.pipeline(
        ["MULTI"]
            .into_iter()
            .chain(["SEM.ACQUIRE crowd LIMIT 9999 TTL 1000"; 2000])
            .chain(["EXEC"]),
    );
    wait_until("every key is gone", || redis.call("DBSIZE") == 0);
    assert_eq!(redis.info_int("semaphore_expired"), 2001);
    assert!(redis.info_int("lazyfreed_objects") >= 2);
}
