//! Short runs against real deployments. They mostly wait, so each test runs several at once.

use std::fs;
use std::thread;

use chaos::{Evidence, Fault, Report, Settings, Topology, Violation};
use clap::Parser;
use tempfile::TempDir;

fn settings(options: &str) -> Settings {
    Settings::parse_from(format!("chaos --calm 200ms {options}").split(' '))
}

fn side_by_side<T: Sync, const N: usize>(cases: [T; N], test: impl Fn(&T) + Sync) {
    thread::scope(|scope| cases.iter().for_each(|case| drop(scope.spawn(|| test(case)))));
}

#[test]
fn the_limit_holds_through_each_fault() {
    side_by_side([Topology::Sentinel, Topology::Cluster], |&topology| {
        let report = chaos::run(topology, &settings("--at-once 5 --shards 3"));
        println!("{report}");
        assert_eq!(report.violations.first(), None);
        let evidence = report.evidence;
        assert!(evidence.faults.keys().eq(&Fault::all_for(topology)));
        assert_eq!(evidence.faults[&Fault::Partition].promotions, 1);
        let Evidence { long_grants, group_grants, multi_acquire_grants, resizes, .. } = evidence;
        let inbox_grants = evidence.tallies["granted events"];
        assert!(
            ![long_grants, group_grants, multi_acquire_grants, resizes, inbox_grants].contains(&0)
        );
        assert!(evidence.tallies.contains_key("grants through the Rust client"));
        assert!(evidence.tallies.contains_key("calls that a window counted"));
    });
}

#[test]
fn without_any_one_guard_the_checker_finds_the_excess() {
    let cases = [
        ("primary-lease", Topology::Sentinel, "partition"),
        ("confirmation", Topology::Cluster, "partition"),
        ("journal", Topology::Sentinel, "restart"),
        ("first-start", Topology::Sentinel, "lost-folder"),
        ("saved-data", Topology::Sentinel, "unloaded-restart"),
        ("slot-grace", Topology::Cluster, "move-slot-in-grace"),
        ("clock", Topology::Sentinel, "clock-step"),
        ("handover", Topology::Sentinel, "handover-in-grace"),
    ];
    side_by_side(cases, |&(guard, topology, fault)| {
        let folder = TempDir::new().unwrap();
        // With this seed the clock steps by seconds, which the contender can't miss.
        let seed = if guard == "clock" { 4 } else { 1 };
        // The canaries' leases must outlast the fault, on a slow machine too.
        let options = format!("--unguarded {guard} --only {fault} --default-ttl 10s --seed {seed}");
        let deployment = match topology {
            Topology::Sentinel => "--replicas 2 --sentinels 3 --quorum 2 --hello 500ms",
            Topology::Cluster => "--shards 3 --replicas 1",
        };
        // On a starved machine a failover may come by itself, and its grace period hides the excess.
        let needs_failover = matches!(fault, "partition" | "handover-in-grace");
        let down_after = if needs_failover { "1s" } else { "30s" };
        let options = format!("{options} {deployment} --down-after {down_after}");
        let settings = Settings { keep_in: folder.path().into(), ..settings(&options) };
        let report = chaos::run(topology, &settings);
        println!("without {guard}: {report}");
        let name = shared_canary(&report).unwrap_or_else(|| panic!("no excess without {guard}"));
        let history = fs::read_to_string(report.kept[0].join("history.json")).unwrap();
        assert!(history.contains(name));
    });
}

fn shared_canary(report: &Report) -> Option<&String> {
    report.violations.iter().find_map(|violation| match violation {
        Violation::Excess { name, .. } if name.contains("canary") => Some(name),
        _ => None,
    })
}
