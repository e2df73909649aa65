//! Short runs against real deployments.

use std::fs;

use chaos::{Evidence, Fault, Report, Settings, Topology, Violation};
use clap::Parser;
use tempfile::TempDir;

fn settings(options: &str) -> Settings {
    Settings::parse_from(format!("chaos --calm 200ms {options}").split(' '))
}

fn survives_each_fault(topology: Topology, kinds: usize) {
    let report = chaos::run(topology, &settings("--lease 3s"));
    println!("{report}");
    assert_eq!(report.violations.first(), None);
    let evidence = report.evidence;
    assert_eq!(evidence.faults.len(), kinds);
    assert!(evidence.lost_grants >= 2, "each cut loses the witness's grant at least");
    assert!(!evidence.answers_on_waking.is_empty());
    assert_eq!(evidence.answers_on_waking.get(Evidence::SERVED), None);
}

#[test]
fn the_limit_holds_under_sentinel() {
    survives_each_fault(Topology::Sentinel, 7);
}

#[test]
fn the_limit_holds_in_a_cluster() {
    survives_each_fault(Topology::Cluster, 9);
}

/// The witness's lease outlasts any failover, however slow the machine.
fn run_without_grace(topology: Topology, options: &str) -> (Report, TempDir) {
    let folder = TempDir::new().unwrap();
    let options = format!("--grace 0s --lease 1h {options}");
    let report =
        chaos::run(topology, &Settings { keep_in: folder.path().into(), ..settings(&options) });
    println!("{report}");
    (report, folder)
}

fn finds_the_excess(topology: Topology) {
    let (report, _folder) = run_without_grace(topology, "--only cut-and-crash");
    assert_eq!(report.evidence.faults, [(Fault::CutAndCrash, 1)].into());
    let witnessed = report.violations.iter().find_map(|violation| match violation {
        Violation::Excess { name, limit: 1, held: 2, .. } if name.contains("witness") => Some(name),
        _ => None,
    });
    let history = fs::read_to_string(report.kept.as_ref().unwrap().join("history.json")).unwrap();
    assert!(history.contains(witnessed.expect("the rival got in beside the witness")));
    assert!(report.to_string().contains(&format!("seed {}", report.seed)));
}

#[test]
fn without_grace_the_checker_finds_the_excess_under_sentinel() {
    finds_the_excess(Topology::Sentinel);
}

#[test]
fn without_grace_the_checker_finds_the_excess_in_a_cluster() {
    finds_the_excess(Topology::Cluster);
}

#[test]
fn without_grace_a_woken_primary_serves_its_buffers() {
    let options = "--only freeze --min-replicas-to-write 0";
    let (report, _folder) = run_without_grace(Topology::Sentinel, options);
    assert_eq!(report.evidence.answers_on_waking, [(Evidence::SERVED.into(), 2)].into());
}
