use testbed::{Connection, Server};

use crate::bad_input::COMMANDS;
use crate::support::*;

pub fn log_in(server: &Server, rules: &str) -> Connection {
    let mut connection = server.connect();
    connection.ok(format!("ACL SETUSER worker reset on >secret {rules}"));
    connection.ok("AUTH worker secret");
    connection
}

#[test]
fn every_command_needs_all_three_keys() {
    let (server, mut redis) = start();
    redis.take("LIMIT 9 OWNER a");
    let before = redis.digest();
    for missing in KEYS {
        let patterns: Vec<_> =
            KEYS.iter().filter(|&&key| key != missing).map(|key| format!("~{key}")).collect();
        let mut worker = log_in(&server, &format!("+@all {}", patterns.join(" ")));
        for call in COMMANDS {
            assert_eq!(worker.call(call).code(), Some("NOPERM"), "{call} without {missing}");
        }
        assert_eq!(redis.ok("ACL LOG 1").list()[0]["object"], missing);
        let in_script =
            worker.call_args(&["EVAL", "return redis.call('SEM.RELEASE', 's', 'a')", "0"]);
        assert!(in_script.code().is_some(), "{in_script:?}");
        assert_eq!(redis.digest(), before);
    }
}

#[test]
fn reading_needs_only_read_permission() {
    let (server, _redis) = start();
    let mut reader = log_in(&server, "+@all ~s %R~s:*");
    for call in COMMANDS {
        let only_reads = call.starts_with("SEM.STATUS") || call.starts_with("SEM.CHECK");
        assert_eq!(reader.call(call).code(), (!only_reads).then_some("NOPERM"), "{call}");
    }
}

#[test]
fn a_user_needs_no_command_but_the_modules_own() {
    let (server, mut redis) = start();
    let mut worker = log_in(&server, "~s ~s:owners ~s:fencing +sem.acquire +sem.release +eval");
    worker.take("LIMIT 1 OWNER a TTL 20");
    worker.take("LIMIT 1 OWNER b BLOCK 0");
    assert_eq!(worker.call_args(&["EVAL", "return redis.call('SEM.RELEASE', 's', 'b')", "0"]), 1);
    assert!(redis.ok("ACL LOG").list().is_empty());
}

#[test]
fn commands_join_the_acl_categories_where_the_server_allows_it() {
    let (server, mut redis) = start();
    let has_categories = !redis.info("redis_version").starts_with("7.0.");
    let mut worker = log_in(&server, "~* +@read +@write -@dangerous");
    for call in ["SEM.ACQUIRE s LIMIT 1", "SEM.STATUS s"] {
        assert_eq!(worker.call(call).code().is_none(), has_categories, "{call}");
    }
    for call in ["SEM.ENDGRACE", "SEM.RESET s"] {
        assert_eq!(worker.call(call).code(), Some("NOPERM"), "{call}");
    }
}
