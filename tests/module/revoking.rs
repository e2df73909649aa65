use testbed::{Launch, Server};

use crate::support::*;

#[test]
fn a_revoked_lease_counts_until_it_is_released_and_is_never_extended() {
    let (server, mut redis) = start();
    let token = redis.take("LIMIT 3 OWNER a PERMITS 3")["token"].int();
    let mut waiter = wait(&server, "LIMIT 3");
    assert_eq!(redis.call("SEM.REVOKE s a TOKEN 1"), 0);
    assert_eq!(redis.call("SEM.REVOKE s nobody"), 0);
    assert_eq!(redis.status("leases").list()[0]["revoked"], 0);
    for call in [format!("SEM.REVOKE s a token {token}"), "SEM.REVOKE s a".into()] {
        assert_eq!(redis.call(call), 1);
    }
    assert_eq!(redis.status("leases").list()[0]["revoked"], 1);
    assert!(redis.call("SEM.REFRESH s a").is_nil());
    assert_eq!(redis.call("SEM.ACQUIRE s LIMIT 9 OWNER a").code(), Some("SEMHELD"));
    assert_eq!((redis.status("used").int(), redis.status("waiters").int()), (3, 1));
    assert_eq!(redis.call(format!("SEM.RELEASE s a TOKEN {token}")), 1);
    assert_eq!(waiter.receive()["used"], 1);
    assert_eq!(redis.take("LIMIT 3 OWNER a")["used"], 2);
}

#[test]
fn a_persistent_lease_gets_the_default_ttl_whoever_made_it() {
    let server = Server::with(&["semaphore.default-ttl 200"]);
    let mut redis = server.connect();
    for make in ["SEM.ACQUIRE s LIMIT 1 OWNER a PERSIST", "ZADD s:owners inf a"] {
        redis.pipeline(["FLUSHALL", make]);
        let before = redis.now_ms();
        let replies = redis.pipeline(["SEM.REVOKE s a", "SEM.REFRESH s a PERSIST", "PTTL s"]);
        assert!(replies[0] == 1 && replies[1].is_nil() && replies[2].int() > 0, "{replies:?}");
        assert!(granted_at(&redis.take("LIMIT 1 BLOCK 0")) >= before + 200);
    }
}

#[test]
fn a_revocation_survives_a_failover_in_stored_format_1() {
    let (primary, mut redis) = start();
    let replica = Launch::with_module(&["semaphore.failover-grace 0"]).start();
    replica.follow(&primary);
    let token = redis.take("LIMIT 3 OWNER a PERMITS 3")["token"].int();
    redis.ok("SEM.REVOKE s a");
    replica.catch_up(&primary);
    let mut promoted = replica.connect();
    promoted.ok("REPLICAOF NO ONE");
    assert!(promoted.call("SEM.REFRESH s a").is_nil());
    assert_eq!(promoted.status("used"), 3);
    assert!(promoted.ok("HGET s semaphore").text().starts_with("1 "));
    assert!(promoted.ok("HGET s o:a").text().starts_with(&format!("{token} - - 2")));
}
