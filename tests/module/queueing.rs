use std::time::Instant;

use testbed::{Server, wait_until};

use crate::support::*;

#[test]
fn waiters_are_served_by_priority_then_by_arrival() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER holder");
    let arrivals = [
        ("low", -1),
        ("first", 0),
        ("high", 7),
        ("second", 0),
        ("highest", i32::MAX),
        ("high2", 7),
    ];
    let mut waiters = arrivals.map(|(owner, priority)| {
        wait(&server, &format!("LIMIT 1 OWNER {owner} PRIORITY {priority}"))
    });
    let mut holder = "holder";
    for index in [4, 2, 5, 1, 3, 0] {
        assert_eq!(redis.call(format!("SEM.RELEASE s {holder}")), 1);
        holder = arrivals[index].0;
        assert_eq!(redis.holders(), [holder], "the hand-off is part of the release");
        assert_eq!(waiters[index].receive()["owner"], holder);
    }
}

#[test]
fn only_a_higher_priority_passes_a_waiter_that_does_not_fit() {
    let (server, mut redis) = start();
    redis.take("LIMIT 3 OWNER holder");
    let _large = wait(&server, "LIMIT 3 OWNER large PERMITS 3");
    let _small = wait(&server, "LIMIT 3 OWNER small");
    assert!(redis.call("SEM.ACQUIRE s LIMIT 9").is_nil());
    redis.take("LIMIT 3 OWNER urgent PRIORITY 1");
    assert_eq!(redis.queue(), ["large", "small"]);
}

#[test]
fn a_lapsed_lease_wakes_the_waiter_with_no_other_traffic() {
    // With housekeeping once a second, only a timer of the module's own can be this prompt.
    let server = Server::with(&["hz 1", "dynamic-hz no"]);
    let mut redis = server.connect();
    wait_until("a hand-off within a few ms of the expiry", || {
        redis.ok("SEM.RESET s");
        let killed = server.connect().take("LIMIT 1 TTL 50");
        let grant = redis.take("LIMIT 1 BLOCK 0");
        let late_ms = granted_at(&grant) - killed["expires_at"].int();
        assert!(late_ms >= 0, "granted before the lease was over");
        late_ms <= 3 && grant["waited"].int() > 0
    });
}

#[test]
fn one_release_lets_in_all_who_fit() {
    let (server, mut redis) = start();
    redis.take("LIMIT 2 OWNER a PERMITS 2");
    let waiters = ["b", "c"].map(|owner| wait(&server, &format!("LIMIT 2 OWNER {owner}")));
    redis.ok("SEM.RELEASE s a");
    assert_eq!(redis.holders(), ["b", "c"]);
    assert_eq!(waiters.map(|mut waiter| waiter.receive()["used"].int()), [1, 2]);
}

#[test]
fn a_wait_far_longer_than_any_ttl_keeps_its_place_and_gets_a_whole_lease() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER holder");
    let sent = Instant::now();
    let mut first = wait(&server, "LIMIT 1 OWNER first TTL 40");
    let mut second = wait(&server, "LIMIT 1 OWNER second TTL 40");
    wait_until("many TTLs pass", || redis.status("queue").list()[0]["waited"].int() > 600);
    let released_at = redis.now_ms();
    redis.ok("SEM.RELEASE s holder");
    let (first, second) = (first.receive(), second.receive());
    assert!(first["expires_at"].int() >= released_at + 40);
    assert!((600..=sent.elapsed().as_millis() as i64).contains(&first["waited"].int()));
    assert!(granted_at(&second) >= first["expires_at"].int());
}

#[test]
fn a_refresh_puts_off_the_hand_off_and_a_shorter_one_brings_it_forward() {
    let (server, mut redis) = start();
    let queued = redis.pipeline(["MULTI", "SEM.ACQUIRE s LIMIT 1 OWNER a TTL 1000", "EXEC"]);
    let mut waiter = wait(&server, "LIMIT 1 OWNER b");
    assert!(redis.ok("SEM.REFRESH s a TTL 600000").int() > 0);
    redis.outlive(&queued[2].list()[0]);
    assert_eq!(redis.queue(), ["b"]);
    let shortened = redis.ok("SEM.REFRESH s a TTL 10").int();
    assert!(granted_at(&waiter.receive()) >= shortened);
}

#[test]
fn however_the_head_leaves_it_holds_nothing_and_the_next_gets_in() {
    let (server, mut redis) = start();
    redis.take("LIMIT 2 OWNER holder");
    for way in [
        "close",
        "CLIENT KILL ID {}",
        "CLIENT UNBLOCK {}",
        "CLIENT UNBLOCK {} ERROR",
        "SEM.RELEASE s head",
    ] {
        let mut head = wait(&server, "LIMIT 2 OWNER head PERMITS 2");
        let mut next = wait(&server, "LIMIT 2 OWNER next");
        let id = redis.status("queue").list()[0]["client_id"].int();
        if way == "close" {
            drop(head);
        } else {
            redis.ok(way.replace("{}", &id.to_string()));
            match head.try_receive() {
                Err(_) => assert!(way.contains("KILL")),
                Ok(reply) if way.contains("ERROR") => assert_eq!(reply.code(), Some("UNBLOCKED")),
                Ok(reply) => assert!(reply.is_nil() && head.call("PING") == "PONG"),
            }
        }
        assert_eq!(next.receive()["used"], 2, "{way}");
        assert_eq!(redis.holders(), ["holder", "next"]);
        redis.ok("SEM.RELEASE s next");
    }
    assert_eq!(redis.info_int("semaphore_waiters"), 0);
}

#[test]
fn a_head_that_times_out_gets_nil_and_the_next_gets_in() {
    let (server, mut redis) = start();
    redis.take("LIMIT 2 OWNER holder");
    let sent = Instant::now();
    let mut head = server.park("SEM.ACQUIRE s LIMIT 2 OWNER head PERMITS 2 BLOCK 300");
    assert_eq!(redis.take("LIMIT 2 OWNER next BLOCK 0")["used"], 2);
    assert!(sent.elapsed().as_millis() >= 299);
    assert!(head.receive().is_nil());
    assert_eq!(redis.holders(), ["holder", "next"]);
}

#[test]
fn dead_waiters_cost_the_living_no_time() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER holder");
    drop((0..20).map(|_| wait(&server, "LIMIT 1")).collect::<Vec<_>>());
    redis.wait_for_status("waiters", 0);
    let _living = wait(&server, "LIMIT 1 OWNER living");
    redis.ok("SEM.RELEASE s holder");
    assert_eq!(redis.holders(), ["living"]);
}

#[test]
fn block_does_not_wait_inside_multi_or_a_script() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 1");
    assert!(
        redis.pipeline(["MULTI", "SEM.ACQUIRE s LIMIT 1 BLOCK 0", "EXEC"])[2].list()[0].is_nil()
    );
    let script = "return redis.call('SEM.ACQUIRE', KEYS[1], 'LIMIT', 1, 'BLOCK', 0)";
    assert!(redis.call_args(&["EVAL", script, "1", "s"]).is_nil());
    wait_until("no leaked handle refuses the unload", || {
        redis.call("MODULE UNLOAD semaphore") == "OK"
    });
}

#[test]
fn commands_sent_behind_a_parked_call_run_after_it() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER holder");
    let mut first = wait(&server, "LIMIT 1 OWNER first");
    first.send("SEM.RELEASE s first");
    let mut second = wait(&server, "LIMIT 1 OWNER second");
    redis.ok("SEM.RELEASE s holder");
    assert_eq!(second.receive()["owner"], "second");
    assert_eq!(first.receive()["owner"], "first");
    assert_eq!(first.receive(), 1);
}

#[test]
fn waiting_runs_no_commands_and_the_last_waiter_leaves_no_timer() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER holder");
    let mut waiter = wait(&server, "LIMIT 1");
    assert!(redis.call("MODULE UNLOAD semaphore").code().is_some());
    let mut sleeper = server.connect();
    let before = redis.info_int("total_commands_processed");
    assert!(sleeper.call("SEM.ACQUIRE s LIMIT 1 BLOCK 600").is_nil());
    assert_eq!(redis.info_int("total_commands_processed") - before, 2, "the INFO and the wait");
    redis.ok("SEM.RELEASE s holder");
    assert_eq!(waiter.receive()["used"], 1);
    waiter.ok("PING");
    assert_eq!(redis.call("MODULE UNLOAD semaphore"), "OK");
}

#[test]
fn many_semaphores_that_come_due_together_all_hand_off() {
    let (server, mut redis) = start();
    redis.one_by_one((0..400).map(|index| format!("SEM.ACQUIRE s{index} LIMIT 1 PERSIST OWNER a")));
    let mut waiters: Vec<_> = (0..400).map(|_| server.connect()).collect();
    for (index, waiter) in waiters.iter_mut().enumerate() {
        waiter.send(format!("SEM.ACQUIRE s{index} LIMIT 1 BLOCK 0"));
    }
    wait_until("all are parked", || redis.info_int("semaphore_waiters") == 400);
    assert!(
        redis.call("SEM.ACQUIRE s0 LIMIT 1 BLOCK 500").is_nil(),
        "time for the patrol to go quiet"
    );
    redis.ok("ZREM s399:owners a");
    assert_eq!(waiters.pop().unwrap().receive()["used"], 1);
    redis.ok("FLUSHALL");
    assert!(waiters.iter_mut().all(|waiter| waiter.receive()["used"] == 1));
}
