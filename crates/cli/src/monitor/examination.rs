//! Asks every node and Sentinel what the findings need.

use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use futures_util::future::{join_all, join4, try_join};
use redis_semaphore_client::{Client, Error, Permission, Server};

use super::cluster::ClusterView;
use super::facts::{Denials, Facts, Node};
use super::findings::{self, Finding};
use super::with_timeout;
use crate::arguments::Doctor;

/// What every client of ours sends.
const CLIENTS_COMMANDS: [&str; 5] =
    ["SEM.ACQUIRE", "SEM.LISTEN", "SEM.REFRESH", "SEM.RELEASE", "SEM.STATUS"];
const KEY_SUFFIXES: [&str; 3] = ["", ":owners", ":fencing"];

const SECTIONS: [&str; 6] =
    ["server", "memory", "replication", "cluster", "commandstats", "semaphore"];
/// A trial lease that nobody releases is gone after this long.
const PROBE_TTL: Duration = Duration::from_secs(5);

pub struct Examiner<'a> {
    /// The probe goes through it. If that is a new client, a server that takes no more connections is found out.
    pub client: &'a Client,
    pub probe_prefix: &'a str,
    /// With these, it also checks the settings and the permissions.
    pub doctor: Option<&'a Doctor>,
}

pub struct Examination {
    pub nodes: Vec<Node>,
    /// The worst come first.
    pub findings: Vec<Finding>,
}

/// Every server that can be found, and a finding if the replicas can't.
pub async fn find_servers(client: &Client) -> Result<(Vec<Server>, Option<Finding>), Error> {
    let find = async {
        match client.servers().await {
            Err(error) if error.code() == Some("NOPERM") => {
                Ok((client.primaries().await?, Some(findings::replicas_unknown(&error))))
            }
            servers => Ok((servers?, None)),
        }
    };
    with_timeout("the URL's server", find).await
}

impl Examiner<'_> {
    /// `known` is what the search for the servers has found.
    pub async fn examine(&self, servers: &[Server], known: Option<Finding>) -> Examination {
        let nodes =
            servers.iter().map(async |server| (server.address(), self.facts_of(server).await));
        let sentinels = self.client.sentinels().into_iter().map(async |(address, report)| {
            let report = with_timeout(&address, report).await;
            (address, report)
        });
        let names = self.doctor.iter().flat_map(|options| &options.names).map(async |name| {
            let status =
                with_timeout("its primary", self.client.semaphore(name.as_bytes()).status());
            findings::of_semaphore(name.as_bytes(), status.await)
        });
        let (nodes, sentinels, names, way_in) = join4(
            join_all(nodes),
            join_all(sentinels),
            join_all(names),
            with_timeout("the URL's server", self.try_the_url()),
        )
        .await;
        let mut findings = Vec::from_iter(known.into_iter().chain(names.into_iter().flatten()));
        if way_in.is_err_and(|error| error.code() == Some("READONLY")) {
            findings.push(findings::url_leads_to_replica());
        }
        findings.extend(findings::of(
            &nodes,
            &sentinels,
            self.doctor.and_then(|it| it.user.as_deref()),
        ));
        findings.sort_by_key(|finding| finding.severity);
        Examination { nodes, findings }
    }

    /// The nodes are found from any of them, but a client needs its URL to lead to the primary. An address
    /// that reaches a replica now may reach the primary next time, which only a real client can tell.
    async fn try_the_url(&self) -> Result<(), Error> {
        if let [server] = &self.client.primaries().await?[..]
            && server.info(&["replication"]).await?.get("role").is_some_and(|role| role != "master")
        {
            self.client.mutex(format!("{}{{url}}", self.probe_prefix)).try_lock().await?;
        }
        Ok(())
    }

    async fn facts_of(&self, server: &Server) -> Result<Facts, Error> {
        let address = server.address();
        let mut facts = with_timeout(&address, description(server)).await?;
        if self.doctor.is_some() {
            let settings = ["semaphore.*", "min-replicas-to-write", "cluster-node-timeout"];
            facts.settings = Some(with_timeout(&address, server.settings(&settings)).await);
        }
        let name = match &facts.cluster {
            None => Some(format!("{}{{0}}", self.probe_prefix)),
            Some(view) => view.as_ref().ok().and_then(|view| view.own_name(self.probe_prefix)),
        };
        if let Some(name) = name.filter(|_| facts.is_primary() && facts.module.is_some()) {
            // Where long leases are in use, the probe takes their way, through the disk and the replicas.
            let grace_ms = facts.count("semaphore_failover_grace_ms")
                * facts.count("semaphore_long_leases").min(1);
            let ttl = PROBE_TTL + Duration::from_millis(grace_ms.unsigned_abs());
            facts.probe =
                Some(with_timeout(&address, self.client.server(server).probe(&name, ttl)).await);
        }
        // A server that holds the probe's write up would hold these up too.
        let is_silent = matches!(facts.probe, Some(Err(Error::Unreachable { .. })));
        if let Some(options) = self.doctor.filter(|_| facts.module.is_some() && !is_silent) {
            facts.denials = Some(denials(server, options).await);
        }
        Ok(facts)
    }
}

async fn description(server: &Server) -> Result<Facts, Error> {
    let (module, info) = try_join(server.module_version(), server.info(&SECTIONS)).await?;
    let mut facts = Facts { module, info, ..Facts::default() };
    if facts.count("cluster_enabled") == 1 {
        facts.cluster = Some(server.cluster_nodes().await.map(|text| ClusterView::read(&text)));
    }
    Ok(facts)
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
