use crate::support::*;

#[test]
fn a_callers_limit_is_its_own_condition_also_while_it_waits() {
    let (server, mut redis) = start();
    assert_eq!(redis.call("SEM.ACQUIRE s").code(), Some("SEMNOLIMIT"));
    redis.take("LIMIT 1 OWNER a");
    redis.take("LIMIT 3 OWNER b");
    let mut strict = wait(&server, "LIMIT 1 OWNER strict");
    redis.ok("SEM.RELEASE s a");
    assert_eq!(redis.queue(), ["strict"]);
    redis.ok("SEM.RELEASE s b");
    assert_eq!(strict.receive()["limit"], 1);
}

#[test]
fn the_set_limit_stays_in_force_while_callers_pass_the_old_number() {
    let (_server, mut redis) = start();
    assert_eq!(redis.call("SEM.SETLIMIT s 2 NX"), 1);
    assert_eq!(redis.call("SEM.SETLIMIT s 9 nx"), 0);
    assert_eq!(redis.take("LIMIT 5")["limit"], 2);
    assert_eq!(redis.take("LIMIT 1")["limit"], 2);
    assert!(redis.call("SEM.ACQUIRE s LIMIT 5").is_nil());
    assert_eq!(redis.call("SEM.UNSETLIMIT s"), 1);
    assert_eq!(redis.call("SEM.UNSETLIMIT s"), 0);
    assert_eq!(redis.take("LIMIT 5")["limit"], 5);
}

#[test]
fn raising_the_limit_from_five_to_ten_lets_five_in_and_lowering_it_evicts_nobody() {
    let (server, mut redis) = start();
    redis.ok("SEM.SETLIMIT s 5");
    redis.pipeline(["SEM.ACQUIRE s"; 5]);
    let mut waiters: Vec<_> = (0..10).map(|_| wait(&server, "LIMIT 5")).collect();
    assert_eq!(redis.call("SEM.INCRLIMIT s 5"), 10);
    assert_eq!((redis.status("used").int(), redis.status("waiters").int()), (10, 5));
    assert!(waiters[..5].iter_mut().map(|waiter| waiter.receive()["used"].int()).eq(6..=10));
    assert_eq!(redis.call("SEM.INCRLIMIT s -7"), 3);
    assert_eq!((redis.status("used").int(), redis.status("available").int()), (10, 0));
}

#[test]
fn a_limit_of_zero_pauses_callers_until_it_is_raised() {
    let (server, mut redis) = start();
    redis.ok("SEM.SETLIMIT s 0");
    assert!(redis.call("SEM.ACQUIRE s LIMIT 9 PERMITS 4").is_nil());
    let mut waiter = wait(&server, "PERMITS 4");
    redis.ok("SEM.SETLIMIT s 4");
    assert_eq!(waiter.receive()["used"], 4);
}

#[test]
fn a_waiter_that_can_no_longer_fit_gets_its_error_wherever_it_stands() {
    let (server, mut redis) = start();
    redis.ok("SEM.SETLIMIT s 4");
    assert_eq!(redis.call("SEM.ACQUIRE s PERMITS 5 BLOCK 0").code(), Some("SEMLIMIT"));
    redis.take("PERMITS 4");
    let _head = wait(&server, "OWNER head LIMIT 1");
    let mut large = wait(&server, "PERMITS 4");
    let mut without_limit = wait(&server, "");
    let mut over_its_own = wait(&server, "LIMIT 2 PERMITS 3");
    redis.ok("SEM.SETLIMIT s 3");
    assert_eq!(large.receive().code(), Some("SEMLIMIT"));
    redis.ok("SEM.UNSETLIMIT s");
    assert_eq!(without_limit.receive().code(), Some("SEMNOLIMIT"));
    assert_eq!(over_its_own.receive().code(), Some("SEMLIMIT"));
    assert_eq!(redis.queue(), ["head"]);
}

#[test]
fn adding_needs_a_set_limit_and_a_result_in_range() {
    let (_server, mut redis) = start();
    assert_eq!(redis.call("SEM.INCRLIMIT s 1").code(), Some("SEMNOLIMIT"));
    redis.ok("SEM.SETLIMIT s 1");
    for delta in [-2, 1_i64 << 48] {
        assert_eq!(redis.call(format!("SEM.INCRLIMIT s {delta}")).code(), Some("ERR"));
    }
    assert_eq!(redis.call(format!("SEM.INCRLIMIT s {}", (1_i64 << 48) - 1)), 1 << 48);
}
