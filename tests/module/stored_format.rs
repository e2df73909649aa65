//! What a release stored must open in every later one. These values never change.

use testbed::Reply::{self, Int, Nil};

use crate::support::*;

#[test]
fn format_1_opens_whole() {
    let (_server, mut redis) = start();
    redis.ok("ZADD s:owners 4102444800000 plain 4102444800001 heavy 253402300799999 slotted");
    redis.ok("SET s:fencing 1700000005000002");
    redis.call_args(&[
        "HSET",
        "s",
        "semaphore",
        "1 6 9 2 2 1 1700000005000002",
        "s:0:0",
        "1",
        "o:plain",
        "1700000000000123 70000",
        "o:heavy",
        "1700000005000001 30000 - 2 4000",
        "o:slotted",
        "1700000005000002 -1 0",
    ]);
    let status = redis.ok("SEM.STATUS s FULL");
    assert_eq!(
        [&status["limit"], &status["limit_set"], &status["used"]].map(Reply::int),
        [6, 1, 5]
    );
    let details = |lease: &Reply| {
        ["token", "permits", "acquired_at", "expires_at", "slot"].map(|field| lease[field].clone())
    };
    assert_eq!(
        status["leases"].list().iter().map(details).collect::<Vec<_>>(),
        [
            [Int(1700000000000123), Int(1), Int(1700000000000), Int(4102444800000), Nil],
            [Int(1700000005000001), Int(3), Int(1700000001000), Int(4102444800001), Nil],
            [Int(1700000005000002), Int(1), Int(1700000005000), Int(-1), Int(0)],
        ]
    );
    assert!(redis.ok("SEM.REFRESH s plain").int() - redis.now_ms() > 30_000);
    assert_eq!(redis.take("SLOT")["slot"], 1);
}

#[test]
fn format_1_is_what_gets_written() {
    let (_server, mut redis) = start();
    let plain = redis.take("LIMIT 9 OWNER plain")["token"].int();
    assert_eq!(redis.call("HGET s semaphore"), "1 - 9 1");
    let slotted = redis.take("LIMIT 9 OWNER slotted SLOT PERSIST")["token"].int();
    let hash = redis.ok("HGETALL s");
    assert_eq!(hash["semaphore"].text(), format!("1 - 9 2 - 1 {slotted}"));
    assert_eq!(hash["o:plain"].text(), format!("{plain} 30000"));
    assert_eq!(hash["o:slotted"].text(), format!("{slotted} -1 0"));
    assert_eq!(hash["s:0:0"], "1");
}

#[test]
fn format_2_is_written_only_while_it_is_needed() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 9 OWNER plain");
    let wide = redis.take("LIMIT 9 OWNER wide SLOT PERMITS 3")["token"].int();
    let member = redis.take("LIMIT 9 OWNER member GROUP a|b GROUPLIMIT 4")["token"].int();
    redis.ok("SEM.SETLIMIT s 0 GROUP idle");
    let hash = redis.ok("HGETALL s");
    assert_eq!(hash["semaphore"].text(), format!("2 - 9 4 2 3 {member} 1 1 1"));
    assert_eq!(hash["o:wide"].text(), format!("{wide} 30000 0 2|1 2|"));
    assert_eq!(hash["o:member"].text(), format!("{member} 30000||a|b"));
    assert!(hash["g:a|b"] == "1 - 4" && hash["g:idle"] == "- 0", "{hash:?}");
    assert_eq!(redis.ok("SEM.STATUS s OWNER member")["lease"]["group"], "a|b");

    for call in ["SEM.RELEASE s wide", "SEM.RELEASE s member", "SEM.UNSETLIMIT s GROUP idle"] {
        assert!(redis.ok("HGET s semaphore").text().starts_with("2 "));
        assert_eq!(redis.call(call), 1);
    }
    assert!(redis.call("HGET s semaphore") == "1 - 9 1" && redis.call("HLEN s") == 2);
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let (_server, mut redis) = start();
    redis.call_args(&["HSET", "s", "semaphore", "4 whatever comes"]);
    assert!(
        redis
            .call("SEM.ACQUIRE s LIMIT 1")
            .error()
            .contains("format 4, which needs a newer module")
    );
}
