use testbed::{Launch, Server, paths};

use crate::support::*;

fn in_force(server: &Server) -> (i64, i64) {
    let mut redis = server.connect();
    (redis.take("LIMIT 99")["ttl"].int(), redis.info_int("semaphore_failover_grace_ms"))
}

#[test]
fn settings_come_from_load_arguments_or_redis_conf() {
    let with_args = |args: &str, config| {
        Launch { module_args: args.into(), ..Launch::with_module(config) }.start()
    };
    assert_eq!(in_force(&Server::start()), (30_000, 35_000));
    assert_eq!(in_force(&with_args("default-ttl 10000", &[])), (10_000, 15_000));
    assert_eq!(in_force(&with_args("FAILOVER-GRACE 0 semaphore.Default-TTL 7000", &[])), (7000, 0));
    assert_eq!(
        in_force(&with_args("default-ttl 10000", &["semaphore.default-ttl 20000"])),
        (20_000, 25_000)
    );
}

#[test]
fn config_set_applies_at_once_and_survives_a_rewrite_without_pinning_the_grace() {
    let (mut server, mut redis) = start();
    redis.ok("CONFIG SET semaphore.default-ttl 45000");
    assert_eq!(redis.ok("CONFIG GET semaphore.*")["semaphore.default-ttl"], "45000");
    assert_eq!(in_force(&server), (45_000, 50_000));
    for bad in ["0", "30s", "999999999999999"] {
        assert_eq!(
            redis.call(format!("CONFIG SET semaphore.default-ttl {bad}")).code(),
            Some("ERR")
        );
    }
    redis.ok("CONFIG REWRITE");
    server.shut_down("SAVE");
    server.restart();
    assert_eq!(in_force(&server), (45_000, 50_000));
    server.connect().ok("CONFIG SET semaphore.default-ttl 50000");
    assert_eq!(in_force(&server), (50_000, 55_000));
    server.connect().ok("CONFIG SET semaphore.failover-grace 5 semaphore.default-ttl 60000");
    assert_eq!(in_force(&server), (60_000, 5));
}

#[test]
fn a_bad_load_argument_is_named_in_the_log_and_a_later_load_works() {
    let server = Launch::bare(&[]).start();
    let mut redis = server.connect();
    let mut load = |args: &[&str]| {
        redis.call_args(&[&["MODULE", "LOAD", paths::module().to_str().unwrap()], args].concat())
    };
    let mistakes: [(&[&str], _); 3] = [
        (&["ttl\n", "5"], r"unknown argument 'ttl\n'"),
        (&["default-ttl", "30s"], "default-ttl takes an integer of milliseconds from 1"),
        (&["failover-grace"], "failover-grace takes an integer"),
    ];
    for (args, expected) in mistakes {
        assert!(load(args).code().is_some());
        assert!(server.log().contains(expected), "{}", server.log());
    }
    assert_eq!(load(&["default-ttl", "9000"]), "OK");
    assert_eq!(in_force(&server), (9000, 14_000));
}
