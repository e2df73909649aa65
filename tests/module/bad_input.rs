use testbed::{Launch, paths};

use crate::support::*;

const TEN_YEARS_MS: i64 = 3653 * 86_400_000;

pub const COMMANDS: [&str; 15] = [
    "SEM.ACQUIRE s LIMIT 9",
    "SEM.MACQUIRE 1 s LIMIT 9",
    "SEM.RESIZE s a 2",
    "SEM.REFRESH s a",
    "SEM.RELEASE s a",
    "SEM.REVOKE s a",
    "SEM.STATUS s",
    "SEM.CHECK s a 1",
    "SEM.SETLIMIT s 1",
    "SEM.INCRLIMIT s 1",
    "SEM.UNSETLIMIT s",
    "SEM.SETTLE s 1 1",
    "SEM.PAUSE s 1",
    "SEM.CLEANUP s",
    "SEM.RESET s",
];

#[test]
fn each_mistake_gets_an_err_that_names_it_and_changes_nothing() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 9 OWNER a");
    redis.ok("ZADD s:owners 1 lapsed");
    let before = redis.digest();
    let mistakes = [
        ("ACQUIRE s LIMIT 1 WAIT 5", "unknown option 'WAIT': this command takes LIMIT, OWNER"),
        ("ACQUIRE s 5", "unknown option '5'"),
        ("ACQUIRE s LIMIT 1 limit 1", "LIMIT is given more than once"),
        ("ACQUIRE s LIMIT 1 NX NX", "NX is given more than once"),
        ("ACQUIRE s LIMIT", "LIMIT takes an integer from 1"),
        ("ACQUIRE s LIMIT 1 OWNER", "OWNER takes 1 to 512 bytes"),
        ("ACQUIRE s LIMIT 1.5", "LIMIT takes an integer"),
        ("ACQUIRE s LIMIT 1 TTL 30s", "TTL takes an integer of milliseconds"),
        ("ACQUIRE s LIMIT 1 TTL 5 PERSIST OWNER b", "TTL and PERSIST"),
        ("ACQUIRE s LIMIT 1 TTL 5 WINDOW 5", "WINDOW can't be used with TTL"),
        ("ACQUIRE s LIMIT 1 WINDOW 1m", "WINDOW takes an integer of milliseconds"),
        ("ACQUIRE s LIMIT 1 WINDOW 5 SLOT", "SLOT needs a lease"),
        ("ACQUIRE s LIMIT 1 WINDOW 5 NX", "concern a lease"),
        ("ACQUIRE s LIMIT 1 GROUPWEIGHT 2", "GROUPWEIGHT needs GROUP"),
        (
            "ACQUIRE s LIMIT 1 GROUP g GROUPWEIGHT 1001",
            "GROUPWEIGHT takes an integer from 1 to 1000",
        ),
        ("ACQUIRE s LIMIT 1 MAXWAITERS -1", "MAXWAITERS takes an integer"),
        ("PAUSE s 30s", "milliseconds, or OFF"),
        ("SETTLE s 1 0.5", "delta takes an integer"),
        ("ACQUIRE s LIMIT 1 PERSIST", "PERSIST needs OWNER"),
        ("ACQUIRE s LIMIT 1 PERSIST OWNER b BIND", "BIND"),
        ("ACQUIRE s LIMIT 99 SLOT PERMITS 65", "SLOT can't be used with PERMITS above 64"),
        ("ACQUIRE s LIMIT 1 GROUPLIMIT 1", "GROUPLIMIT needs GROUP"),
        ("ACQUIRE s LIMIT 1 GROUP", "GROUP takes 1 to 512 bytes"),
        ("ACQUIRE s LIMIT 1 FOR s", "unknown option 'FOR'"),
        ("MACQUIRE s t LIMIT 1", "numkeys takes an integer from 1 to 16"),
        ("MACQUIRE 17 s t", "numkeys takes"),
        ("MACQUIRE 3 s t", "the name takes"),
        ("MACQUIRE 2 s s LIMIT 1", "'s' is listed twice"),
        ("MACQUIRE 2 t t:owners LIMIT 1", "'t:owners' is listed twice, or is a key of another"),
        ("MACQUIRE 2 s t LIMIT 1 FOR u", "FOR takes each of the listed names at most once"),
        ("MACQUIRE 2 s t FOR s LIMIT 1 FOR s", "FOR takes"),
        ("MACQUIRE 2 s t FOR s LIMIT 1 LIMIT 2", "LIMIT is given more than once"),
        ("MACQUIRE 2 s t NX FOR s NX", "NX is given more than once"),
        ("MACQUIRE 2 s t LIMIT 1 FOR t PERSIST", "PERSIST needs OWNER"),
        ("RESIZE s a 0", "PERMITS takes"),
        ("UNSETLIMIT s GROUP", "GROUP takes"),
        ("QUEUES COUNT 0", "COUNT takes"),
        ("REFRESH s a TTL 5 PERSIST", "TTL and PERSIST"),
        ("REFRESH s a 5000", "unknown option '5000'"),
        ("REFRESH s a TOKEN x", "TOKEN takes"),
        ("REFRESH s", "wrong number of arguments"),
        ("RELEASE s a TOKEN", "TOKEN takes"),
        ("RELEASE s a TOKEN 1 TOKEN 1", "TOKEN is given more than once"),
        ("STATUS s COUNT 5", "COUNT needs FULL"),
        ("CHECK s a", "wrong number of arguments"),
        ("CHECK s a token", "TOKEN takes"),
        ("SETLIMIT s 1 XX", "unknown option 'XX'"),
        ("INCRLIMIT s 1e3", "delta takes"),
        ("RESET s now", "wrong number of arguments"),
        ("ENDGRACE s", "wrong number of arguments"),
    ];
    for (call, expected) in mistakes {
        let reply = redis.call(format!("SEM.{call}"));
        assert!(
            reply.error().starts_with("ERR ") && reply.error().contains(expected),
            "{call}: {reply:?}"
        );
    }
    assert_eq!(redis.digest(), before);
}

#[test]
fn each_range_takes_its_ends_and_refuses_what_lies_beyond() {
    let (_server, mut redis) = start();
    let ranges = [
        ("ACQUIRE s LIMIT", 1, 1 << 48),
        ("ACQUIRE s LIMIT 281474976710656 PERMITS", 1, 1 << 48),
        ("ACQUIRE s LIMIT 1 TTL", 1, TEN_YEARS_MS),
        ("ACQUIRE s LIMIT 1 BLOCK", 0, TEN_YEARS_MS),
        ("ACQUIRE s LIMIT 1 PRIORITY", i32::MIN.into(), i32::MAX.into()),
        ("REFRESH s a TTL", 1, TEN_YEARS_MS),
        ("STATUS s FULL COUNT", 1, 10_000),
        ("SETLIMIT s", 0, 1 << 48),
    ];
    for (call, min, max) in ranges {
        for beyond in [(min - 1).to_string(), (max + 1).to_string(), "9".repeat(30)] {
            let reply = redis.call(format!("SEM.{call} {beyond}"));
            assert!(reply.error().ends_with(&format!("from {min} to {max}")), "{call}: {reply:?}");
            assert_eq!(redis.call("DBSIZE"), 0);
        }
        for end in [min, max] {
            redis.ok(format!("SEM.{call} {end}"));
            redis.ok("FLUSHALL");
        }
    }
}

#[test]
fn names_and_owners_have_a_least_and_a_greatest_length() {
    let (_server, mut redis) = start();
    for (name, owner, is_valid) in
        [(1024, 512, true), (1025, 1, false), (1, 513, false), (0, 1, false), (1, 0, false)]
    {
        let (name, owner) = ("n".repeat(name), "o".repeat(owner));
        let calls = [
            vec!["SEM.ACQUIRE", &name, "LIMIT", "1", "OWNER", &owner],
            vec!["SEM.STATUS", &name, "OWNER", &owner],
            vec!["SEM.REFRESH", &name, &owner],
            vec!["SEM.RELEASE", &name, &owner],
        ];
        for call in calls {
            assert_eq!(redis.call_args(&call).code(), (!is_valid).then_some("ERR"));
        }
    }
}

#[test]
fn a_callers_bytes_are_escaped_and_cut_short_in_errors() {
    let (_server, mut redis) = start();
    let option = [b"\r\n+OK\r\n\0\x1b[2J%s\xff".as_slice(), &[b'x'; 100_000]].concat();
    let reply = redis.call_args(&[b"SEM.ACQUIRE".as_slice(), b"s", &option]);
    assert!(
        reply.error().contains(r"'\r\n+OK\r\n\x00\x1b[2J%s\xffxxx") && reply.error().len() < 400,
        "{reply:?}"
    );
    assert_eq!(redis.call("PING"), "PONG");
}

#[test]
fn a_key_that_is_not_a_semaphores_gives_wrongtype_and_is_left_alone() {
    let (_server, mut redis) = start();
    let plants = [
        "SET s x",
        "HSET s name alice",
        "HSET s semaphore yes",
        "ZADD s 1 a",
        "SADD s:owners a",
        "SET s:owners 1",
        "RPUSH s:fencing 1",
    ];
    for plant in plants {
        redis.pipeline(["FLUSHALL", plant]);
        let before = redis.digest();
        for call in COMMANDS {
            assert_eq!(redis.call(call).code(), Some("WRONGTYPE"), "{call} after {plant}");
        }
        assert_eq!(redis.digest(), before);
    }
}

#[test]
fn a_panic_becomes_an_error_reply_and_a_log_line() {
    let server = Launch { module: Some(paths::debug_module()), ..Launch::bare(&[]) }.start();
    let mut redis = server.connect();
    redis.take("LIMIT 1 OWNER a");
    let mut waiter = wait(&server, "LIMIT 1 OWNER b");
    assert_eq!(redis.call("SEM.PANIC").code(), Some("ERR"));
    assert!(server.log().contains("semaphore panicked at src/commands/"));
    assert_eq!(redis.call("SEM.RELEASE s a"), 1);
    assert_eq!(waiter.receive()["owner"], "b");
    assert!(
        start().1.call("SEM.PANIC").error().contains("unknown command"),
        "only debug builds have it"
    );
}
