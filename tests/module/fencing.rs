use crate::support::*;

#[test]
fn tokens_rise_even_after_the_keys_are_lost() {
    let (_server, mut redis) = start();
    let mut last = 0;
    for loss in [
        "SEM.RELEASE s a",
        "DEL s:fencing",
        "FLUSHALL",
        "SET s:fencing 5",
        "SET s:fencing -5",
        "SEM.RESET s",
    ] {
        let token = redis.take("LIMIT 1 OWNER a")["token"].int();
        assert!(last < token && token < 1 << 53, "after {loss}");
        last = token;
        redis.ok(loss);
    }
}

#[test]
fn a_stored_token_ahead_of_the_clock_is_continued_and_its_key_outlasts_it() {
    let (_server, mut redis) = start();
    let ahead = (redis.now_ms() + 3_600_000) * 1000;
    redis.ok(format!("SET s:fencing {ahead} PX 600000"));
    let grant = redis.take("LIMIT 1 OWNER a TTL 500000");
    assert_eq!(grant["token"], ahead + 1);
    assert_eq!(redis.ok("SEM.STATUS s OWNER a")["lease"]["acquired_at"], granted_at(&grant));
    redis.ok("SEM.RELEASE s a");
    assert!(redis.ok("PEXPIRETIME s:fencing").int() * 1000 > ahead + 1);
    assert!(
        redis.ok("SEM.ACQUIRE other LIMIT 1")["token"].int() < ahead,
        "other semaphores are not dragged along"
    );
}

#[test]
fn a_bad_stored_token_stops_grants_but_not_refreshes_or_releases() {
    let (server, mut redis) = start();
    for bad in ["nine", "1.5", "9007199254740991", "9007199254740992", "9223372036854775807", ""] {
        redis.ok("FLUSHALL");
        redis.take("LIMIT 1 OWNER a");
        let mut waiter = wait(&server, "LIMIT 1");
        redis.call_args(&["SET", "s:fencing", bad]);
        let before = redis.digest();
        assert_eq!(redis.call("SEM.ACQUIRE s LIMIT 5 PRIORITY 1").code(), Some("ERR"), "{bad}");
        assert_eq!(redis.digest(), before);
        assert!(redis.ok("SEM.REFRESH s a").int() > 0);
        assert_eq!(redis.call("SEM.RELEASE s a"), 1);
        assert_eq!(waiter.receive().code(), Some("ERR"));
    }
}

#[test]
fn a_fencing_key_without_a_ttl_is_left_without_one() {
    let (_server, mut redis) = start();
    redis.ok("INCR s:fencing");
    redis.take("LIMIT 1 OWNER a TTL 500000");
    redis.pipeline(["SEM.REFRESH s a", "SEM.RELEASE s a", "SEM.RESET s"]);
    assert_eq!(redis.call("PTTL s:fencing"), -1);
}
