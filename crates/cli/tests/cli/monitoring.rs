//! `top`, the exporter, and the alert rules.

use std::process::Command;
use std::{fs, thread};

use serde_json::Value;
use tempfile::TempDir;
use testbed::{Cluster, Connection, Launch, Port, Sentinels, Server, paths, wait_until};

use crate::exporter::{Exporter, promtool, value};
use crate::support::*;

/// Names on the three primaries of a cluster.
const SPREAD: [&str; 3] = ["{a}", "{b}", "{c}"];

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
    assert_eq!(rows[1][3..6], ["1", "1", &address(&cluster.nodes[homes[0]])]);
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
    admin.ok("ACL SETUSER watcher on >pw %R~* +info +sem.queues +sem.status +time (~sem:probe:* +sem.acquire +sem.refresh +sem.release)");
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

#[test]
fn a_holder_that_hangs_shows_though_nobody_waits_and_its_series_outlast_it() {
    let server = Server::start();
    let mut job = running(&server.url(), "--group cron", UNTIL_TOLD);
    assert!(!output(&server.url(), "top --once").contains(NAME));
    assert_eq!(rows(&output(&server.url(), "top --once --held 0s"))[1][..2], [NAME, "0"]);
    let exporter = Exporter::start(&server.url(), "--held 0s");
    let group = format!("group_used{{name=\"{NAME}\",group=\"cron\"}}");
    wait_until("it has an age", || {
        of_name(&exporter.scrape(), "oldest_holder_seconds", NAME) > Some(0.0)
    });
    assert_eq!(value(&exporter.scrape(), &group), Some(1.0));
    output(&server.url(), &format!("reset {NAME}"));
    job.wait();
    let metrics = exporter.scrape();
    assert_eq!([of_name(&metrics, "waiters", NAME), value(&metrics, &group)], [Some(0.0); 2]);
    assert_eq!(of_name(&metrics, "limit", NAME), Some(1.0));
}

#[test]
fn scrapes_that_come_during_a_slow_one_share_its_result() {
    let server = Server::start();
    let (exporter, mut admin) = (Exporter::start(&server.url(), ""), server.connect());
    admin.ok("CLIENT PAUSE 60000 WRITE");
    thread::scope(|scope| {
        let first = scope.spawn(|| exporter.scrape());
        wait_until("its probe is held up", || admin.info_int("blocked_clients") > 0);
        let later = [(); 2].map(|()| scope.spawn(|| exporter.scrape()));
        let metrics = first.join().unwrap();
        assert!(metrics.contains("a trial lease failed"), "{metrics}");
        later.into_iter().for_each(|scrape| assert_eq!(scrape.join().unwrap(), metrics));
    });
    let asked = admin.ok("INFO commandstats").text();
    assert!(asked.contains("cmdstat_sem.queues:calls=2,"), "{asked}");
}

#[test]
fn every_query_of_the_dashboard_finds_data_in_a_real_prometheus_and_an_alert_follows_a_fault() {
    let group = Sentinels::start(&[]);
    let mut admin = group.nodes[0].connect();
    admin.ok("SEM.ACQUIRE rate LIMIT 1 WINDOW 600000 GROUP acme BLOCK 0");
    let _waiter = group.nodes[0].park("SEM.ACQUIRE rate LIMIT 1 WINDOW 600000 GROUP acme BLOCK 0");
    admin.ok("CONFIG SET maxmemory 1");
    let exporter = Exporter::start(&group.nodes[0].url(), "");

    let (folder, port, ours) =
        (TempDir::new().unwrap(), Port::reserve(), paths::root().join("monitoring"));
    let manual = fs::read_to_string(paths::root().join("docs/operating/monitoring.md")).unwrap();
    let config = manual.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    let config = config.replace("9736", &exporter.port.number().to_string());
    let pace = "global: {scrape_interval: 1s, evaluation_interval: 1s}\n";
    fs::write(folder.path().join("prometheus.yml"), config + pace).unwrap();
    fs::copy(ours.join("alerts.yml"), folder.path().join("alerts.yml")).unwrap();
    let mut command = Command::new(paths::root().join(".tools/prometheus/bin/prometheus"));
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]).current_dir(&folder);
    let prometheus =
        Process::start(command.arg(format!("--web.listen-address=127.0.0.1:{}", port.number())));
    wait_until("it is ready", || prometheus.stderr().contains("Server is ready"));

    let dashboard: Value =
        serde_json::from_slice(&fs::read(ours.join("dashboard.json")).unwrap()).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = Vec::from_iter(targets.map(|target| target["expr"].as_str().unwrap()));
    assert!(!queries.is_empty());
    let address = format!("http://127.0.0.1:{}", port.number());
    for query in queries.into_iter().chain([r#"ALERTS{alertname="SemaphoreBroken"}"#]) {
        let query = query
            .replace("$job", "redis-semaphore")
            .replace("$name", ".*")
            .replace("$__rate_interval", "1m");
        wait_until(&query, || promtool(&["query", "instant", &address, &query], "").contains("=>"));
    }
}
