//! The real py-redis-semaphore and the module, on one semaphore.

use std::process::Command;

use testbed::{Server, paths};

#[test]
fn its_workers_and_ours_share_the_limit_and_no_token_repeats() {
    for first in ["lua", "module"] {
        let server = Server::start();
        let output = Command::new(paths::root().join(".tools/venv/bin/python"))
            .arg(paths::root().join("tests/module/mixed_workers.py"))
            .args([&server.port().to_string(), first])
            .output()
            .expect("`make test` makes the Python environment");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

        let mut redis = server.connect();
        let tokens = redis.ok("LRANGE tokens 0 -1");
        let mut tokens: Vec<_> = tokens.list().iter().map(|token| token.int()).collect();
        tokens.sort();
        tokens.dedup();
        assert_eq!(tokens.len(), 8 * 15);
        assert_eq!(redis.info_int("semaphore_granted"), 4 * 15 + i64::from(first == "module"));
        let seen_inside = redis.ok("LRANGE seen-inside 0 -1");
        assert_eq!(seen_inside.list().iter().map(|count| count.int()).max(), Some(3));
        assert_eq!(redis.call("PTTL semaphore:shared:fencing"), -1);
        assert_eq!(redis.ok("SEM.STATUS semaphore:shared")["used"], 0);
    }
}
