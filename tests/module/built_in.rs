//! What the server knows and tells about the module.

use testbed::{Launch, Reply, Server, paths};

use crate::support::*;

fn texts(list: &Reply) -> Vec<String> {
    list.list().iter().map(Reply::text).collect()
}

#[test]
fn each_command_has_its_arity_flags_keys_and_docs() {
    let (_server, mut redis) = start();
    let commands = [
        ("acquire", -2, "denyoom"),
        ("macquire", -3, "movablekeys"),
        ("resize", -4, "write"),
        ("queues", -1, "readonly"),
        ("refresh", -3, "write"),
        ("release", -3, "write"),
        ("revoke", -3, "write"),
        ("listen", -2, "noscript"),
        ("status", -2, "readonly"),
        ("check", 4, "readonly"),
        ("setlimit", -3, "write"),
        ("incrlimit", 3, "write"),
        ("unsetlimit", -2, "write"),
        ("settle", -4, "write"),
        ("pause", -3, "write"),
        ("cleanup", 2, "write"),
        ("reset", 2, "write"),
        ("endgrace", 1, "admin"),
    ];
    assert_eq!(redis.ok("COMMAND LIST FILTERBY MODULE semaphore").list().len(), commands.len());
    for (name, arity, flag) in commands {
        let info = redis.ok(format!("COMMAND INFO sem.{name}")).list()[0].list().to_vec();
        assert_eq!(info[1], arity, "{name}");
        assert!(texts(&info[2]).contains(&flag.into()), "{name}");
        let key = i64::from(!["endgrace", "listen", "queues"].contains(&name));
        let fixed_key = key * i64::from(name != "macquire");
        assert_eq!([&info[3], &info[4], &info[5]].map(Reply::int), [fixed_key; 3]);
        assert_eq!(info[8].list().len() as i64, key);
        let reads_the_clock = !name.ends_with("limit");
        assert_eq!(
            texts(&info[7]).contains(&"nondeterministic_output".into()),
            reads_the_clock,
            "{name}"
        );
        let docs = redis.ok(format!("COMMAND DOCS sem.{name}")).list()[1].clone();
        assert!(
            docs["summary"].text().ends_with('.') && docs["complexity"].text().starts_with("O(")
        );
    }
    assert_eq!(texts(&redis.ok("COMMAND GETKEYS SEM.ACQUIRE {s} OWNER a")), ["{s}"]);
    assert_eq!(texts(&redis.ok("COMMAND GETKEYS SEM.MACQUIRE 2 s t OWNER a FOR t")), ["s", "t"]);
}

#[test]
fn redis_cli_shows_the_syntax() {
    let server = Server::start();
    let help = |command| {
        String::from_utf8(server.cli().args(["HELP", command]).output().unwrap().stdout).unwrap()
    };
    let acquire = "name [LIMIT limit] [OWNER owner] [TTL milliseconds|PERSIST|WINDOW milliseconds] [BLOCK milliseconds] [PERMITS permits] [PRIORITY priority] [NX] [SLOT] [BIND] [INBOX inbox] [SENIORITY milliseconds]";
    assert!(help("SEM.ACQUIRE").contains(acquire), "{}", help("SEM.ACQUIRE"));
    assert!(
        help("SEM.STATUS").contains("name [OWNER owner] [FULL [COUNT count]]"),
        "{}",
        help("SEM.STATUS")
    );
}

#[test]
fn module_list_shows_the_version() {
    let modules = start().1.ok("MODULE LIST");
    let module = modules.list().iter().find(|module| module["name"] == "semaphore").unwrap();
    let version = module["ver"].int();
    assert_eq!(
        format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100),
        env!("CARGO_PKG_VERSION")
    );
}

#[test]
fn info_counts_what_happened() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER a");
    redis.pipeline(["SEM.ACQUIRE s LIMIT 1"; 2]);
    let mut waiter = wait(&server, "LIMIT 1 OWNER b");
    redis.pipeline(["SEM.ACQUIRE s LIMIT 1 BLOCK 10"; 3]);
    assert_eq!(redis.info_int("semaphore_waiters"), 1);
    redis.ok("SEM.REFRESH s a TTL 1");
    let waited = waiter.receive()["waited"].int();
    redis.pipeline(["SEM.REFRESH s a"; 4]);
    redis.ok("SEM.RELEASE s b");

    let counts = [
        ("waiters", 0),
        ("grace_ms", 0),
        ("granted", 2),
        ("handed_off", 1),
        ("refused", 2),
        ("timed_out", 3),
        ("released", 1),
        ("expired", 1),
        ("refresh_lost", 4),
    ];
    let section = redis.ok("INFO semaphore").text();
    for (field, count) in counts {
        assert!(
            section.contains(&format!("semaphore_{field}:{count}\r\n")),
            "{field} in {section}"
        );
    }
    for field in ["p50", "p90", "p99", "max"] {
        assert!(
            (waited..=waited + waited / 50)
                .contains(&redis.info_int(&format!("semaphore_wait_{field}_ms")))
        );
    }
}

#[test]
fn keyspace_events_of_class_d_follow_the_semaphore() {
    let server = Server::with(&["notify-keyspace-events Kd"]);
    let (mut redis, mut listener) = (server.connect(), server.connect());
    listener.ok("SUBSCRIBE __keyspace@0__:s");
    redis.pipeline([
        "SEM.SETLIMIT s 1",
        "SEM.ACQUIRE s OWNER a",
        "SEM.ACQUIRE s",
        "SEM.RELEASE s nobody",
    ]);
    let mut waiters = [wait(&server, "OWNER b TTL 5"), wait(&server, "OWNER c")];
    redis.ok("SEM.RELEASE s a");
    waiters[1].receive();
    redis.ok("SEM.UNSETLIMIT s");
    for event in ["limit", "acquire", "release", "acquire", "expire", "acquire", "limit"] {
        assert_eq!(listener.receive().list()[2].text(), format!("sem.{event}"));
    }
}

#[test]
fn a_server_that_could_not_replicate_our_writes_refuses_the_module() {
    let server = Launch::bare(&["rename-command ZREM \"\""]).start();
    assert!(
        server
            .connect()
            .call_args(&["MODULE", "LOAD", paths::module().to_str().unwrap()])
            .code()
            .is_some()
    );
    assert!(server.log().contains("it needs the command \"ZREM\""));
}

#[needs::server("Redis 8")]
#[test]
fn the_servers_own_key_statistics_stay_right() {
    let (_server, mut redis) = start();
    redis.take("LIMIT 1 OWNER a");
    redis.pipeline([
        "SEM.REFRESH s a TTL 70000",
        "SEM.REFRESH s a PERSIST",
        "SEM.ACQUIRE s LIMIT 1 OWNER a",
    ]);
    let before = redis.ok("INFO keysizes");
    assert!(before.text().contains("db0_distrib_zsets_items:1=1"), "{before:?}");
    redis.ok("DEBUG RELOAD");
    assert_eq!(redis.ok("INFO keysizes"), before, "Redis 8 counts them afresh when it loads");
}
