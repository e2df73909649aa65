use testbed::{Connection, Launch, Server, wait_until};

use crate::support::*;

/// Every kind of write: direct, handed off, from a timer, wholesale, and in a script.
fn exercise(server: &Server) {
    let mut redis = server.connect();
    redis.take("LIMIT 3 OWNER a PERMITS 2 TTL 600000");
    redis.take("LIMIT 3 OWNER b SLOT PERSIST");
    let mut waiters = ["c", "d", "e"]
        .map(|owner| wait(server, &format!("LIMIT 3 OWNER {owner} SLOT TTL 600000")));
    redis.pipeline(["SEM.RELEASE s a", "SEM.REFRESH s c TTL 10"]);
    assert!(waiters.iter_mut().all(|waiter| !waiter.receive().is_nil()));
    redis.pipeline([
        "ZREM s:owners d",
        "SEM.REFRESH s b TTL 700000",
        "SEM.SETLIMIT s 5",
        "SEM.INCRLIMIT s 1",
    ]);
    server.connect().take("OWNER bound BIND");
    redis.wait_for_status("holders", 2);

    redis.ok("SELECT 2");
    redis.one_by_one(
        (0..600).map(|index| format!("SEM.ACQUIRE s LIMIT 999 OWNER {index} SLOT TTL 600000")),
    );
    redis.pipeline((1..600).map(|index| format!("ZADD s:owners 1 {index}")));
    redis.call_args(&[
        "EVAL",
        "return redis.call('SEM.ACQUIRE', KEYS[1], 'LIMIT', 2, 'TTL', 35000)",
        "1",
        "s",
    ]);
    redis.pipeline([
        "SEM.SETLIMIT gone 1",
        "SEM.ACQUIRE gone",
        "SEM.RESET gone",
        "SEM.UNSETLIMIT gone",
        "DEL gone:fencing",
    ]);
    assert_eq!(redis.status("used"), 2);
}

fn contents(redis: &mut Connection) -> impl PartialEq + std::fmt::Debug + use<> {
    (redis.digest(), KEYS.map(|key| redis.ok(format!("PEXPIRETIME {key}"))))
}

#[test]
fn a_replica_without_the_module_ends_with_the_same_data() {
    let (primary, mut redis) = start();
    let replica = Launch::bare(&[]).start();
    replica.follow(&primary);
    exercise(&primary);
    replica.catch_up(&primary);
    assert_eq!(contents(&mut replica.connect()), contents(&mut redis));
    assert_eq!(redis.info_int("sync_full"), 1);
}

#[test]
fn the_aof_and_the_rdb_reload_the_same_data_without_the_module() {
    for config in ["appendonly yes", "save 3600 1"] {
        let mut server = Launch::bare(&[config]).start();
        server.connect().call_args(&["MODULE", "LOAD", testbed::paths::module().to_str().unwrap()]);
        exercise(&server);
        let before = contents(&mut server.connect());
        assert!(server.shut_down("").success());
        server.restart();
        assert_eq!(contents(&mut server.connect()), before, "{config}");
    }
}

#[test]
fn calls_that_change_nothing_replicate_nothing_and_trip_no_watch() {
    let (server, mut redis) = start();
    redis.take("LIMIT 2 OWNER a PERMITS 2");
    redis.ok("SEM.SETLIMIT s 2");
    let mut watcher = server.connect();
    watcher.ok("WATCH s s:owners s:fencing");
    let changes = redis.info_int("rdb_changes_since_last_save");
    let calls = [
        "ACQUIRE s",
        "ACQUIRE s BLOCK 1",
        "ACQUIRE s OWNER a NX",
        "RELEASE s b",
        "REFRESH s b",
        "STATUS s FULL",
        "CHECK s a 1",
        "CLEANUP s",
        "SETLIMIT s 2",
        "SETLIMIT s 3 NX",
        "INCRLIMIT s 0",
    ];
    redis.pipeline(calls.map(|call| format!("SEM.{call}")));
    assert_eq!(redis.info_int("rdb_changes_since_last_save"), changes);
    assert!(!watcher.pipeline(["MULTI", "EXEC"])[1].is_nil());

    for key in KEYS {
        watcher.ok(format!("WATCH {key}"));
        redis.take("OWNER a");
        assert!(watcher.pipeline(["MULTI", "EXEC"])[1].is_nil(), "a grant changes {key}");
    }
}

#[test]
fn a_replica_shows_status_and_refuses_the_rest_even_if_it_is_writable() {
    let (primary, mut redis) = start();
    let replica = Server::with(&["replica-read-only no"]);
    replica.follow(&primary);
    let token = redis.take("LIMIT 1 OWNER a")["token"].int();
    let _waiter = wait(&primary, "LIMIT 1 OWNER b");
    replica.catch_up(&primary);

    let mut reader = replica.connect();
    let status = reader.ok("SEM.STATUS s OWNER a");
    assert_eq!(status["lease"]["token"], token);
    assert!(status["waiters"].is_nil());
    for call in [
        &format!("SEM.CHECK s a {token}"),
        "SEM.ACQUIRE s LIMIT 5",
        "SEM.REFRESH s a",
        "SEM.RELEASE s a",
        "SEM.RESET s",
    ] {
        assert_eq!(reader.call(call).code(), Some("READONLY"), "{call}");
    }
}

#[test]
fn timers_write_nothing_while_writes_are_paused() {
    let (primary, mut redis) = start();
    let replica = Server::start();
    replica.follow(&primary);
    redis.take("LIMIT 1 OWNER a");
    let mut waiter = wait(&primary, "LIMIT 1 OWNER b");
    redis.pipeline(["MULTI", "SEM.REFRESH s a TTL 20", "CLIENT PAUSE 600000 WRITE", "EXEC"]);
    let (before, paused_at) = (redis.digest(), redis.now_ms());
    wait_until("the timer has had its chances", || redis.now_ms() > paused_at + 400);
    assert_eq!((redis.digest(), redis.queue()), (before, vec!["b".into()]));
    redis.ok("CLIENT UNPAUSE");
    assert_eq!(waiter.receive()["owner"], "b");
}

#[test]
fn timers_write_nothing_once_the_server_is_a_replica() {
    let (server, mut redis) = start();
    let unreachable = testbed::Port::reserve();
    redis.take("LIMIT 1 OWNER a");
    let mut bound = server.connect();
    bound.ok("SEM.ACQUIRE other LIMIT 1 BIND");
    let mut waiter = wait(&server, "LIMIT 1 OWNER b");
    redis.pipeline([
        "SEM.REFRESH s a TTL 300",
        &format!("REPLICAOF 127.0.0.1 {}", unreachable.number()),
    ]);
    let (before, demoted_at) = (redis.digest(), redis.now_ms());
    drop(bound);
    assert_eq!(waiter.receive().code(), Some("UNBLOCKED"));
    wait_until("the timer has had its chances", || redis.now_ms() > demoted_at + 600);
    assert_eq!(redis.digest(), before);
}
