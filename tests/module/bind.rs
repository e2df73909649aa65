use testbed::wait_until;

use crate::support::*;

#[test]
fn a_bound_lease_ends_with_its_connection_whether_direct_or_handed_off() {
    let (server, mut redis) = start();
    let mut first = server.connect();
    first.take("LIMIT 2 OWNER unbound TTL 600000");
    first.take("LIMIT 2 OWNER first TTL 600000 BIND");
    first.ok("SEM.REFRESH s first");
    let mut second = wait(&server, "LIMIT 2 OWNER second TTL 600000 BIND");
    drop(first);
    assert_eq!(second.receive()["used"], 2);
    drop(second);
    redis.wait_for_status("holders", 1);
    assert_eq!(redis.holders(), ["unbound"]);
}

#[test]
fn only_that_very_grant_is_released_and_in_its_own_database() {
    let (server, mut redis) = start();
    let mut old = server.connect();
    old.take("LIMIT 1 OWNER a BIND");
    old.ok("SELECT 3");
    old.take("LIMIT 1 OWNER a TTL 600000 BIND");
    redis.take("LIMIT 1 OWNER a");
    drop(old);
    redis.ok("SELECT 3");
    redis.wait_for_status("holders", 0);
    redis.ok("SELECT 0");
    assert_eq!(redis.holders(), ["a"]);
}

#[test]
fn a_connection_with_many_bound_leases_gives_them_all_back() {
    let (server, mut redis) = start();
    server
        .connect()
        .one_by_one((0..2000).map(|_| "SEM.ACQUIRE s LIMIT 5000 TTL 600000 BIND".into()));
    redis.wait_for_status("holders", 0);
    assert_eq!(redis.info_int("semaphore_released"), 2000);

    server
        .connect()
        .one_by_one((0..3000).map(|index| format!("SEM.ACQUIRE {index} LIMIT 1 TTL 600000 BIND")));
    wait_until("each semaphore has its turn", || redis.info_int("semaphore_released") == 5000);
}

#[test]
fn an_open_connection_remembers_only_the_leases_that_it_still_has() {
    let (_server, mut redis) = start();
    redis.pipeline((0..100).map(|index| format!("SEM.ACQUIRE brief{index} LIMIT 1 TTL 5 BIND")));
    redis.take("LIMIT 2 OWNER released TTL 600000 BIND");
    redis.ok("SEM.RELEASE s released");
    let kept = redis.pipeline([
        "SEM.ACQUIRE s LIMIT 2 OWNER kept TTL 500 BIND",
        "SEM.REFRESH s kept TTL 600000",
    ]);
    redis.outlive(&kept[0]);
    assert!(redis.call("SEM.ACQUIRE s LIMIT 1 BLOCK 250").is_nil(), "time for the housekeeping");
    wait_until("lapsed leases are forgotten", || redis.info_int("semaphore_bound_leases") == 1);
}

#[test]
fn bind_in_a_script_is_refused() {
    let (_server, mut redis) = start();
    let reply = redis.call_args(&[
        "EVAL",
        "return redis.call('SEM.ACQUIRE', KEYS[1], 'LIMIT', 1, 'BIND')",
        "1",
        "s",
    ]);
    assert!(reply.error().contains("BIND can't be used in a script"));
}

#[test]
fn a_retry_that_overtakes_the_first_calls_reply_keeps_the_binding() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER holder");
    let mut first = wait(&server, "LIMIT 1 OWNER w BIND");
    let mut second = server.connect();
    second.pipeline(["SEM.RELEASE s holder", "SEM.ACQUIRE s LIMIT 1 OWNER w BLOCK 0 BIND"]);
    first.receive();
    drop((first, second));
    wait_until("both grants are released", || redis.info_int("semaphore_released") == 2);
}

#[test]
fn memory_follows_the_live_bound_leases() {
    let (_server, mut redis) = start();
    let before = redis.info_int("used_memory");
    for (name, ttl_ms, ending) in [
        ("s", 10, "PING"),
        ("s#", 10, "PING"),
        ("s", 30_000, "SEM.RESET s"),
        ("s", 30_000, "FLUSHALL"),
        ("s", 30_000, "DEL s:owners"),
    ] {
        for batch in 0..20 {
            redis.pipeline((0..1000).map(|index| {
                let name = name.replace('#', &(batch * 1000 + index).to_string());
                format!("SEM.ACQUIRE {name} LIMIT 99999 TTL {ttl_ms} BIND")
            }));
        }
        let granted_until = redis.now_ms() + 30_000;
        redis.ok(ending);
        wait_until("the bindings are gone", || redis.info_int("semaphore_bound_leases") == 0);
        assert!(redis.now_ms() < granted_until - 1000, "they only lapsed: {ending}");
        redis.ok("FLUSHALL");
    }
    wait_until("the memory is back", || redis.info_int("used_memory") < before + 1_000_000);
}
