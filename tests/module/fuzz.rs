//! Arbitrary arguments over arbitrary keys, against the build that checks for overflow.

use std::cell::RefCell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use testbed::{Launch, paths};

use crate::support::*;

type Args = Vec<Vec<u8>>;

const NUMBERS: &[&str] = &[
    "0",
    "1",
    "2",
    "3",
    "-1",
    "63",
    "64",
    "600000",
    "281474976710655",
    "281474976710656",
    "9007199254740990",
    "9223372036854775807",
    "-9223372036854775808",
    "-",
];
const OPTIONS: &[&str] = &[
    "LIMIT",
    "OWNER",
    "ttl",
    "PERSIST",
    "BLOCK",
    "PERMITS",
    "PRIORITY",
    "NX",
    "SLOT",
    "BIND",
    "INBOX",
    "SENIORITY",
    "GROUP",
    "GROUPLIMIT",
    "GROUPWEIGHT",
    "WINDOW",
    "MAXWAITERS",
    "EXPLAIN",
    "OFF",
    "FOR",
    "s",
    "TOKEN",
    "FULL",
    "COUNT",
    "a",
    "b",
    "",
];

fn word(choices: &'static [&'static str]) -> impl Strategy<Value = Vec<u8>> {
    select(choices).prop_map(Vec::from)
}

fn words(line: &str) -> Args {
    line.split(' ').map(Vec::from).collect()
}

fn bytes() -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..40)
}

/// Looks like a stored value, which reaches further than noise does.
fn numbers(prefix: &'static str) -> impl Strategy<Value = Vec<u8>> {
    vec(word(NUMBERS), 1..7).prop_map(move |numbers| [prefix.into(), numbers.join(&b' ')].concat())
}

fn plant() -> impl Strategy<Value = Args> {
    let set = |command: &'static str| {
        move |(first, second)| [words(command), vec![first, second]].concat()
    };
    let scores = word(&["inf", "-inf", "0", "1e300", "-1.5", "99999999999999"]);
    let fields = word(&["o:a", "o:b", "o:", "s:0:0", "s:1:0", "s:7:0", "g:a", "w", "w:a", "other"]);
    prop_oneof![
        2 => (word(&["semaphore"]), prop_oneof![2 => numbers("1 "), 2 => numbers("2 - 9 3 "), 2 => numbers("3 - 9 3 - - - - - - "), 1 => bytes()]).prop_map(set("HSET s")),
        6 => (fields, prop_oneof![numbers(""), numbers("5 9 0 1|"), word(&["5 9 - 8||a"]), word(NUMBERS), bytes()]).prop_map(set("HSET s")),
        4 => (scores, prop_oneof![word(&["a", "b", ""]), bytes()]).prop_map(set("ZADD s:owners")),
        2 => (word(&["s:fencing"]), prop_oneof![word(NUMBERS), bytes()]).prop_map(set("SET")),
        1 => (word(&["SET", "SADD", "RPUSH"]), word(&KEYS), bytes()).prop_map(|(command, key, value)| vec![command, key, value]),
        2 => (word(&["w", "w:a"]), vec(select(&[0_u8, 0, 1, 2, 4, 120, 0xfe][..]), 10..20)).prop_map(set("HSET s")),
        2 => word(&KEYS).prop_map(|key| vec![b"DEL".into(), key]),
    ]
}

fn call() -> impl Strategy<Value = Args> {
    let valid = || {
        let extra = [
            "SEM.ACQUIRE s LIMIT 9 OWNER a SLOT",
            "SEM.ACQUIRE s LIMIT 9 OWNER b PERMITS 3",
            "SEM.STATUS s FULL OWNER b",
            "SEM.RELEASE s b",
            "SEM.ACQUIRE s LIMIT 1 INBOX a BLOCK 1 SENIORITY 5",
            "SEM.LISTEN a COUNT 2",
            "SEM.ACQUIRE s LIMIT 9 GROUP a GROUPLIMIT 3 SLOT PERMITS 2",
            "SEM.MACQUIRE 2 t s LIMIT 9 OWNER b GROUP a INBOX a BLOCK 1",
            "SEM.SETLIMIT s 1 GROUP a",
            "SEM.STATUS s GROUP a",
            "SEM.RESIZE s b 1",
            "SEM.QUEUES",
            "SEM.ACQUIRE s LIMIT 99 WINDOW 600000 GROUP a GROUPLIMIT 30 GROUPWEIGHT 3 EXPLAIN",
            "SEM.ACQUIRE s LIMIT 281474976710656 WINDOW 5 PERMITS 281474976710000",
            "SEM.MACQUIRE 2 s t LIMIT 9 WINDOW 50 INBOX a BLOCK 1 MAXWAITERS 2 FOR t TTL 9",
            "SEM.SETTLE s 1 281474976710656 WINDOW 315619200000 GROUP a",
            "SEM.PAUSE s off GROUP a",
        ];
        select([crate::bad_input::COMMANDS.as_slice(), &extra, &extra].concat()).prop_map(words)
    };
    let noise = vec(prop_oneof![4 => word(OPTIONS), 4 => word(NUMBERS), 1 => bytes()], 0..6);
    prop_oneof![
        valid(),
        (valid(), 1..5_usize, noise).prop_map(|(call, kept, noise)| call
            .into_iter()
            .take(kept)
            .chain(noise)
            .collect())
    ]
}

#[test]
fn the_server_stays_up_and_an_error_leaves_the_data_as_it_was() {
    let server = Launch { module: Some(paths::debug_module()), ..Launch::bare(&[]) }.start();
    let redis = RefCell::new(server.connect());
    let config = Config {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome =
        TestRunner::new(config).run(&vec(prop_oneof![1 => plant(), 3 => call()], 1..25), |steps| {
            let mut redis = redis.borrow_mut();
            redis.pipeline([
                "FLUSHALL",
                "SEM.RESET s",
                "SEM.RESET t",
                "SEM.LISTEN a",
                "SEM.ACQUIRE s LIMIT 9 OWNER a SLOT",
                "SEM.ACQUIRE s LIMIT 9 OWNER b PERMITS 3",
            ]);
            for step in steps {
                // Inside MULTI nothing blocks, and no key expires between the two digests.
                redis.pipeline(["MULTI", "DEBUG DIGEST"]);
                if redis.call_args(&step).code().is_some() {
                    redis.ok("DISCARD");
                    continue;
                }
                let replies = redis.pipeline(["DEBUG DIGEST", "EXEC"]);
                let [before, reply, after] = replies[1].list() else { panic!("{replies:?}") };
                if reply.code().is_some() {
                    prop_assert!(!reply.error().contains("failed inside"), "{}", server.log());
                    prop_assert_eq!(before, after);
                }
            }
            Ok(())
        });
    outcome.unwrap();
    assert!(
        redis.borrow_mut().info_int("semaphore_granted") > 1100,
        "the calls must get past the parser"
    );
}
