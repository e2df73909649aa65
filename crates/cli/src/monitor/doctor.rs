//! `doctor`: reports the findings.

use std::process::ExitCode;
use std::time::Duration;

use redis_semaphore_client::Client;
use serde_json::json;

use super::examination::{Examination, Examiner, find_servers};
use super::facts::{Facts, Node};
use super::findings::{Finding, Severity};
use crate::arguments::Doctor;
use crate::failure::Failure;
use crate::runtime;
use crate::show::text::harmless;
use crate::show::{json, table};
use crate::streams::print;

/// A Sentinel backs a primary only by its hellos, which it sends every 2 s, the first 2 s after its start.
const UNTIL_NEXT_HELLO: Duration = Duration::from_millis(2_500);

pub fn doctor(client: &Client, options: &Doctor) -> Result<ExitCode, Failure> {
    let examiner = Examiner { client, probe_prefix: &options.probe.prefix, doctor: Some(options) };
    let runtime = runtime::new()?;
    let examine = || -> Result<Examination, Failure> {
        let (servers, known) = runtime.block_on(find_servers(client))?;
        Ok(runtime.block_on(examiner.examine(&servers, known)))
    };
    let mut examination = examine()?;
    // A Sentinel that is new, or a moment late, is not yet missing.
    if examination.nodes.iter().any(|(_, facts)| facts.as_ref().is_ok_and(Facts::misses_sentinels))
    {
        std::thread::sleep(UNTIL_NEXT_HELLO);
        examination = examine()?;
    }
    let Examination { nodes, findings } = examination;
    print(&if options.json { as_json(&nodes, &findings) } else { as_text(&nodes, &findings) })?;
    Ok(if are_mild(&findings) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn are_mild(findings: &[Finding]) -> bool {
    findings.iter().all(|finding| finding.severity == Severity::Warning)
}

fn describe((address, facts): &Node) -> [Option<String>; 4] {
    let facts = facts.as_ref().ok();
    [
        Some(address.clone()),
        facts.map(|facts| if facts.is_primary() { "primary" } else { "replica" }.into()),
        facts.map(Facts::server_version),
        facts.and_then(|facts| facts.module.clone()),
    ]
}

fn as_text(nodes: &[Node], findings: &[Finding]) -> String {
    let cells = |node| describe(node).map(|cell| harmless(cell.as_deref().unwrap_or("-")));
    let mut text = table::table(&["NODE", "ROLE", "SERVER", "MODULE"], nodes.iter().map(cells));
    for (address, facts) in nodes {
        if let Some(lease) = facts.as_ref().ok().and_then(Facts::primary_lease) {
            text += &format!("\n{}: {lease}\n", harmless(address));
        }
    }
    for Finding { severity, nodes, problem, fix, .. } in findings {
        let place =
            if nodes.is_empty() { String::new() } else { format!(" on {}", nodes.join(", ")) };
        let [place, problem, fix] = [&place, problem, fix].map(|text| harmless(text));
        text += &format!("\n{}{place}: {problem}\n  fix: {fix}\n", severity.word());
    }
    if are_mild(findings) {
        text += "\nNothing unsafe was found.\n";
    }
    text
}

fn as_json(nodes: &[Node], findings: &[Finding]) -> String {
    let nodes = nodes.iter().map(|whole| {
        let [node, role, server, module] = describe(whole);
        let mut object = json!({ "node": node, "role": role, "server": server, "module": module });
        if let Some(lease) = whole.1.as_ref().ok().and_then(Facts::primary_lease) {
            object["primary_lease"] = json!(lease);
        }
        object
    });
    let findings = findings.iter().map(|Finding { severity, nodes, problem, fix, .. }| {
        json!({ "severity": severity.word(), "nodes": nodes, "problem": problem, "fix": fix })
    });
    json::line(&json!({ "nodes": Vec::from_iter(nodes), "findings": Vec::from_iter(findings) }))
}
