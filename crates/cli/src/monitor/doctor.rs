//! `doctor`: asks every node what the findings need, and reports them.

use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use futures_util::future::join_all;
use redis_semaphore_client::{Client, Error, Permission, Server};
use serde_json::json;

use super::findings::{self, Denials, Facts, Finding, Severity};
use crate::arguments::Doctor;
use crate::failure::Failure;
use crate::runtime;
use crate::show::text::harmless;
use crate::show::{json, table};
use crate::streams::print;

/// What every client of ours sends.
const CLIENTS_COMMANDS: [&str; 5] =
    ["SEM.ACQUIRE", "SEM.LISTEN", "SEM.REFRESH", "SEM.RELEASE", "SEM.STATUS"];
const KEY_SUFFIXES: [&str; 3] = ["", ":owners", ":fencing"];

type Node = (String, Result<Facts, Error>);

pub fn doctor(client: &Client, options: &Doctor) -> Result<ExitCode, Failure> {
    let (servers, mut findings) = match client.servers().blocking() {
        Ok(servers) => (servers, Vec::new()),
        Err(error) if error.code() == Some("NOPERM") => {
            (client.primaries().blocking()?, vec![findings::replicas_unknown(&error)])
        }
        Err(error) => return Err(error.into()),
    };
    let examine_node = async |server: &Server| (server.address(), examine(server, options).await);
    let nodes = runtime::new()?.block_on(join_all(servers.iter().map(examine_node)));
    findings.extend(findings::of(&nodes, options.user.as_deref()));
    findings.sort_by_key(|finding| finding.severity);
    print(&if options.json { as_json(&nodes, &findings) } else { as_text(&nodes, &findings) })?;
    let is_unsafe = findings.iter().any(|finding| finding.severity == Severity::Unsafe);
    Ok(if is_unsafe { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

async fn examine(server: &Server, options: &Doctor) -> Result<Facts, Error> {
    let module = server.module_version().await?;
    Ok(Facts {
        info: server.info(&["server", "memory", "replication", "semaphore"]).await?,
        settings: server.settings(&["semaphore.*", "min-replicas-to-write"]).await,
        denials: match module {
            Some(_) => denials(server, options).await,
            None => Ok(Denials::default()),
        },
        module,
    })
}

async fn denials(server: &Server, options: &Doctor) -> Result<Denials, Error> {
    let (user, mut denials) = (options.user.as_deref(), Denials::default());
    for command in CLIENTS_COMMANDS {
        if server.permission(user, command, "{doctor}").await? == Permission::NotThisCommand {
            denials.commands.push(command);
        }
    }
    for name in &options.names {
        for key in KEY_SUFFIXES.map(|suffix| [name.as_bytes(), suffix.as_bytes()].concat()) {
            if server.permission(user, "SEM.ACQUIRE", &key).await? == Permission::NotThisKey {
                denials.keys.push(key);
            }
        }
    }
    Ok(denials)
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
    for Finding { severity, nodes, problem, fix } in findings {
        let place =
            if nodes.is_empty() { String::new() } else { format!(" on {}", nodes.join(", ")) };
        let [place, problem, fix] = [&place, problem, fix].map(|text| harmless(text));
        text += &format!("\n{}{place}: {problem}\n  fix: {fix}\n", severity.word());
    }
    if findings.iter().all(|finding| finding.severity != Severity::Unsafe) {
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
    let findings = findings.iter().map(|Finding { severity, nodes, problem, fix }| {
        json!({ "severity": severity.word(), "nodes": nodes, "problem": problem, "fix": fix })
    });
    json::line(&json!({ "nodes": Vec::from_iter(nodes), "findings": Vec::from_iter(findings) }))
}
