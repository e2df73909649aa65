//! The subcommands that show or change one semaphore, and those that describe the program.

use std::process::Command;
use std::{fs, io};

use serde_json::{Value, json};
use tempfile::TempDir;
use testbed::{Server, wait_until};

use crate::support::*;

#[test]
fn status_shows_holders_and_then_the_queue() {
    let server = Server::start();
    let acquire = |options| format!("SEM.ACQUIRE {NAME} LIMIT 3 {options}");
    let grant = server.connect().ok(acquire("OWNER ann TTL 3660000 SLOT"));
    let token = grant["token"].int();
    server.connect().ok(acquire("OWNER bob PERSIST PERMITS 2"));
    let _waiter = server.park(acquire("OWNER cy PRIORITY 5 BLOCK 0"));

    let table = output(&server.url(), &format!("status {NAME}"));
    let rows = rows(&table);
    assert_eq!(rows[0], ["{jobs}: 3 of 3 in use, 1 waiting"]);
    assert_eq!(rows[2], ["HOLDER", "PERMITS", "SLOT", "TOKEN", "AGE", "LEFT"]);
    assert_eq!(rows[3][..4], ["ann", "1", "0", &token.to_string()]);
    let [age, left] =
        [4, 5].map(|cell| humantime::parse_duration(rows[3][cell]).unwrap().as_secs());
    assert!(age < 60 && (age + left).abs_diff(3660) <= 1, "{table}");
    assert_eq!([rows[4][0], rows[4][5]], ["bob", "forever"]);
    assert_eq!(rows[7][..4], ["cy", "1", "1", "5"]);
    assert_eq!([&rows[6][5..], &rows[7][5..]], [["LIMIT", "WHY"], ["3", "limit"]]);
    assert!(output(&server.url(), &format!("status {NAME} --count 1")).contains("and 1 more"));

    let object = json_of(&server, &format!("status {NAME}"));
    let ann = &object["leases"][0];
    assert_eq!((&object["used"], &ann["token"]), (&json!(3), &json!(token)));
    assert_eq!(ann["expires_at"], grant["expires_at"].int());
    assert!(
        (ann["age"].as_u64().unwrap() + ann["left"].as_u64().unwrap()).abs_diff(3_660_000) <= 1
    );
    assert_eq!(object["leases"][1]["left"], Value::Null);
    assert_eq!(object["queue"][0]["owner"], "cy");
}

#[test]
fn watch_goes_on_through_an_outage() {
    let mut server = Server::start();
    let watch = Process::start(&mut sem(&server.url(), &format!("status {NAME} --watch --json")));
    watch.wait_for_output("\"holders\":0");
    server.kill();
    wait_until("it tells of the outage", || watch.stderr().contains("cannot reach"));
    server.restart();
    server.connect().ok("SEM.ENDGRACE");
    occupy(&server);
    watch.wait_for_output("\"holders\":1");
}

#[test]
fn list_prints_a_table_json_or_metrics() {
    let server = Server::start();
    occupy(&server);
    server.connect().ok("SEM.SETLIMIT api 5");
    let table = output(&server.url(), "list");
    assert_eq!(rows(&table)[1..], [["api", "5 (set)", "0", "0", "0"], [NAME, "1", "1", "1", "0"]]);
    let expected = json!([{
        "name": "api", "limit": 5, "limit_set": true, "used": 0, "available": 5, "holders": 0,
        "waiters": 0, "token": null, "grace": 0, "reserved": 0, "paused": 0,
    }]);
    assert_eq!(json_of(&server, "list a*"), expected);
    assert_eq!(json_of(&server, "list nothing*"), json!([]));
    let metrics = output(&server.url(), "list --prometheus");
    let used = "# TYPE redis_semaphore_used gauge\nredis_semaphore_used{name=\"api\"} 0\n\
        redis_semaphore_used{name=\"{jobs}\"} 1\n";
    assert!(metrics.contains(used), "{metrics}");
}

#[test]
fn limit_sets_changes_and_unsets() {
    let server = Server::start();
    for (change, limit) in [("5", 5), ("+2", 7), ("-7", 0)] {
        assert_eq!(json_of(&server, &format!("limit {NAME} {change}")), json!({ "limit": limit }));
        assert_eq!(status(&server)["limit"], limit);
    }
    assert_eq!(output(&server.url(), &format!("limit {NAME} none")), "{jobs}: no set limit\n");
    assert!(status(&server)["limit"].is_nil());
    Process::start(&mut sem(&server.url(), "limit a 1.5")).fails(64, "whole number");
}

#[test]
fn release_and_reset_say_what_they_ended() {
    let server = Server::start();
    let url = server.url();
    occupy(&server);
    let mut waiter = server.park(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER next BLOCK 0"));
    assert!(output(&url, &format!("release {NAME} next")).contains("cancelled the wait of next"));
    assert!(waiter.receive().is_nil());
    let released = json_of(&server, &format!("release {NAME} other"));
    assert_eq!(released, json!({ "released": true, "cancelled": false }));
    Process::start(&mut sem(&url, &format!("release {NAME} other"))).fails(1, "neither holds");
    occupy(&server);
    assert_eq!(output(&url, &format!("reset {NAME}")), "{jobs}: ended 1 lease\n");
    assert_eq!(json_of(&server, &format!("reset {NAME}")), json!({ "ended": 0 }));
}

#[test]
fn control_characters_stay_text() {
    let server = Server::start();
    let nasty = "é\x1b[2J\n\t\"\\\u{9b}\u{202e}\x7f";
    let escaped = r#"é\x1b[2J\n\t"\\\xc2\x9b\xe2\x80\xae\x7f"#;
    let mut admin = server.connect();
    admin.call_args(&["SEM.ACQUIRE", nasty, "LIMIT", "1", "OWNER", nasty, "TTL", "600000"]);
    for name in [b"\xfe", b"\xff"] {
        admin.call_args(&[&b"SEM.SETLIMIT"[..], name, b"1"]);
    }
    let printed = |line: &str, args: &[&str]| {
        let mut process = Process::start(sem(&server.url(), line).args(args));
        process.wait();
        let text = process.stdout() + &process.stderr();
        let steers = |letter: char| letter != '\n' && letter.is_control() || letter == '\u{202e}';
        assert!(!text.contains(steers), "{line}: {text:?}");
        text
    };
    assert_eq!(printed("status", &[nasty]).matches(escaped).count(), 2);
    assert_eq!(printed("list", &[]).lines().count(), 4);
    assert!(printed("run --no-wait", &[nasty, "--", "true"]).contains(escaped));
    assert!(printed("run free --", &[nasty]).contains(escaped));
    let object: Value = serde_json::from_str(&printed("status --json", &[nasty])).unwrap();
    assert_eq!(object["leases"][0]["owner"], nasty);
    let metrics = printed("list --prometheus", &[]);
    for label in [r#"é\\x1b[2J\\n\\t\"\\\\\\xc2\\x9b\\xe2\\x80\\xae\\x7f"#, r"\\xfe", r"\\xff"] {
        assert!(metrics.contains(&format!("_limit{{name=\"{label}\"}} 1\n")), "{metrics}");
    }
    assert_eq!(printed("release", &[nasty, nasty]), format!("{escaped}: released {escaped}\n"));
}

#[test]
fn a_closed_pipe_is_no_error() {
    let server = Server::start();
    for line in ["list", "status a --watch", "completions bash"] {
        let (_, writer) = io::pipe().unwrap();
        let output = sem(&server.url(), line).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[test]
fn completions_work_in_a_shell() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(redis-sem run --hold) COMP_CWORD=2
        $(complete -p redis-sem | sed 's/.*-F //') --hold run; echo "${COMPREPLY[@]}""#;
    let completed = Process::start(Command::new("bash").args(["-c", script, BINARY])).succeeds();
    assert_eq!(completed, "--hold-at-least\n");
    for shell in ["zsh", "fish"] {
        assert!(output("", &format!("completions {shell}")).contains("hold-at-least"));
    }
}

#[test]
fn man_writes_a_page_for_each_subcommand() {
    let folder = TempDir::new().unwrap();
    let mut command = sem("redis://:hunter2@127.0.0.1:1", "man");
    Process::start(command.arg(folder.path().join("man1"))).succeeds();
    let page = |name| fs::read_to_string(folder.path().join(format!("man1/{name}.1"))).unwrap();
    assert!(page("redis-sem").contains(r"redis\-sem\-doctor(1)"));
    let run = page("redis-sem-run");
    assert!(run.contains(r"\-\-kill\-after") && run.contains("lease lost"), "{run}");
    assert!(!run.contains("hunter2") && !page("redis-sem").contains("hunter2"));
}
