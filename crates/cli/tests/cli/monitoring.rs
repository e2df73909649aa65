//! `top`, the exporter, and the alert rules.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::Value;
use tempfile::NamedTempFile;
use testbed::{Cluster, Connection, Launch, Port, Server, paths, wait_until};

use crate::support::*;

/// Names on the three primaries of a cluster.
const SPREAD: [&str; 3] = ["{a}", "{b}", "{c}"];

struct Exporter {
    process: Process,
    port: Port,
}

impl Exporter {
    fn start(url: &str, options: &str) -> Self {
        let port = Port::reserve();
        let line = format!("exporter --listen 127.0.0.1:{} {options}", port.number());
        let process = Process::start(&mut sem(url, &line));
        wait_until("it listens", || process.stderr().contains("serving"));
        Self { process, port }
    }

    fn ask(&self, request: &str) -> String {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port.number())).unwrap();
        write!(stream, "{request} HTTP/1.0\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    fn scrape(&self) -> String {
        self.ask("GET /metrics").split_once("\r\n\r\n").unwrap().1.into()
    }
}

fn value(metrics: &str, series: &str) -> Option<f64> {
    let start = format!("redis_semaphore_{series} ");
    metrics.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok())
}

fn of_node(metrics: &str, metric: &str, node: &Server) -> Option<f64> {
    value(metrics, &format!("node_{metric}{{node=\"{}\"}}", address(node)))
}

fn of_name(metrics: &str, metric: &str, name: &str) -> Option<f64> {
    value(metrics, &format!("{metric}{{name=\"{name}\"}}"))
}

fn queue_up(server: &Server, name: &str) -> Connection {
    server.connect().ok(format!("SEM.ACQUIRE {name} LIMIT 1 TTL 600000"));
    server.park(format!("SEM.ACQUIRE {name} LIMIT 1 BLOCK 0"))
}

#[track_caller]
fn promtool(arguments: &[&str], input: &str) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let outcome = Command::new(paths::root().join(".tools/promtool/promtool"))
        .args(arguments)
        .current_dir(paths::root().join("monitoring"))
        .stdin(File::open(&file).unwrap())
        .output()
        .expect("`scripts/setup promtool` installs it");
    let said = [outcome.stdout, outcome.stderr].concat();
    assert!(outcome.status.success(), "{}", String::from_utf8_lossy(&said));
}

#[test]
fn top_and_the_exporter_see_a_whole_cluster_even_with_a_primary_down() {
    let mut cluster = Cluster::start(&["cluster-require-full-coverage no"]);
    let homes = SPREAD.map(|name| cluster.primary_of(name));
    let url = cluster.nodes[homes[0]].url();
    let _waiters = [0, 1, 2].map(|index| {
        let home = &cluster.nodes[homes[index]];
        let waiter = queue_up(home, SPREAD[index]);
        wait_until("it is clearly the older", || {
            home.connect().ok("SEM.QUEUES").list()[0]["waited"].int() > 1000 * i64::from(index < 2)
        });
        waiter
    });
    let table = output(&url, "top --once");
    let rows = rows(&table);
    assert_eq!(Vec::from_iter(rows[1..].iter().map(|row| row[0])), SPREAD);
    assert_eq!(rows[1][3..], ["1", "1", &address(&cluster.nodes[homes[0]])]);
    assert_eq!(output(&url, "top --once --count 2").lines().count(), 3);
    let exporter = Exporter::start(&url, "");
    let metrics = exporter.scrape();
    assert!(cluster.nodes.iter().all(|node| of_node(&metrics, "up", node) == Some(1.0)));
    assert_eq!(SPREAD.map(|name| of_name(&metrics, "waiters", name)), [Some(1.0); 3]);

    cluster.nodes[homes[1] + 3].kill();
    cluster.nodes[homes[1]].kill();
    let dead = &cluster.nodes[homes[1]];
    let view: Value = serde_json::from_str(&output(&url, "top --once --json")).unwrap();
    assert_eq!([&view["queues"][0]["name"], &view["queues"][1]["name"]], ["{a}", "{c}"]);
    assert_eq!(view["missing"][0]["node"], address(dead));
    let metrics = exporter.scrape();
    assert_eq!(of_node(&metrics, "up", dead), Some(0.0));
    assert_eq!(of_name(&metrics, "waiters", "{c}"), Some(1.0));
}

#[test]
fn top_is_live_and_keeps_names_as_text() {
    let server = Server::start();
    let top = Process::start(&mut sem(&server.url(), "top"));
    top.wait_for_output("LONGEST WAIT");
    server.connect().call_args(&["SEM.SETLIMIT", "a\x1b[2J", "0"]);
    let _waiter = server.park("SEM.ACQUIRE a\x1b[2J BLOCK 0");
    top.wait_for_output(r"a\x1b[2J  1");
    let bare = Launch::bare(&[]).start();
    Process::start(&mut sem(&bare.url(), "top")).fails(70, "loadmodule");
}

#[test]
fn a_scrape_has_nodes_queues_and_named_semaphores_and_scans_nothing() {
    let server = Server::start();
    let mut admin = server.connect();
    admin.ok("ACL SETUSER watcher on >pw %R~* +info +sem.queues +sem.status +time");
    // The oldest holder is not the first to expire.
    admin.ok("SEM.ACQUIRE calm LIMIT 5 OWNER old PERSIST PERMITS 2");
    let _waiter = queue_up(&server, "busy\"");
    let then = admin.now_ms();
    wait_until("they have some age", || admin.now_ms() > then + 300);
    admin.ok("SEM.ACQUIRE calm LIMIT 5 TTL 600000");
    admin.ok("SEM.SETLIMIT unnamed 1");
    admin.ok("SET text value");

    let exporter = Exporter::start(&server.url().replace("//", "//watcher:pw@"), "calm idle text");
    let metrics = exporter.scrape();
    promtool(&["check", "metrics"], &metrics);
    assert_eq!(of_node(&metrics, "granted_total", &server), Some(3.0));
    assert_eq!(of_node(&metrics, "waiters", &server), Some(1.0));
    assert_eq!(of_name(&metrics, "used", "calm"), Some(3.0));
    assert_eq!(of_name(&metrics, "used", "idle"), Some(0.0));
    assert_eq!(of_name(&metrics, "limit", "unnamed"), None);
    let longest = (admin.now_ms() - then) as f64 / 1e3 + 60.0;
    for (metric, name) in [("oldest_holder_seconds", "calm"), ("oldest_wait_seconds", "busy\\\"")] {
        assert!((0.3..longest).contains(&of_name(&metrics, metric, name).unwrap()), "{metrics}");
    }
    assert_eq!(value(&metrics, "scrape_errors"), Some(1.0));
    assert!(exporter.process.stderr().contains("text: WRONGTYPE"));
    assert!(admin.ok("ACL LOG").list().is_empty());

    let info = admin.ok("INFO semaphore").text();
    for (field, _) in
        info.lines().filter_map(|line| line.strip_prefix("semaphore_")?.split_once(':'))
    {
        let stem = field.trim_end_matches("_ms");
        assert!(metrics.contains(&format!("# TYPE redis_semaphore_node_{stem}")), "{field}");
    }
    assert!(
        exporter.ask("GET /").contains(" 404 ") && exporter.ask("PUT /metrics").contains(" 405 ")
    );
}

#[test]
fn the_exporter_reports_an_outage_and_then_the_grace_period() {
    let mut server = Server::with(&["semaphore.failover-grace 600000"]);
    occupy(&server);
    let exporter = Exporter::start(&server.url(), "");
    assert_eq!(of_node(&exporter.scrape(), "up", &server), Some(1.0));
    server.kill();
    let metrics = exporter.scrape();
    assert_eq!([of_node(&metrics, "up", &server), value(&metrics, "discovery_up")], [Some(0.0); 2]);
    server.restart();
    let metrics = exporter.scrape();
    assert!(of_node(&metrics, "grace_seconds", &server) > Some(500.0));
    let reason = format!("node_grace_reason{{node=\"{}\",reason=\"restart\"}}", address(&server));
    assert_eq!(value(&metrics, &reason), Some(1.0));
    assert_eq!(value(&metrics, "scrape_errors"), Some(0.0));

    let taken = format!("exporter --listen {}", address(&server));
    Process::start(&mut sem(&server.url(), &taken)).fails(70, "cannot listen");
    Process::start(&mut sem(&server.url(), "exporter --listen 9736")).fails(64, "takes HOST:PORT");
    assert!(output("", "exporter --help").contains("[default: 127.0.0.1:"));
}

#[test]
fn the_alert_rules_pass_their_tests_and_use_only_metrics_that_exist() {
    promtool(&["check", "rules", "alerts.yml"], "");
    promtool(&["test", "rules", "alerts.test.yml"], "");
    let server = Server::start();
    let metrics = Exporter::start(&server.url(), "").scrape();
    let [rules, tests] = ["alerts.yml", "alerts.test.yml"]
        .map(|file| fs::read_to_string(paths::root().join("monitoring").join(file)).unwrap());
    let words = rules.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    for word in words {
        let is_metric = word.starts_with("redis_semaphore_");
        assert!(!is_metric || metrics.contains(&format!("# TYPE {word} ")), "{word}");
    }
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("alertname=\"{alert}\"")), "{alert} has no test");
    }
}
