//! The harness for other languages; `python/testbed.py` is its client.
//!
//! It reads one request a line, as words separated by tabs, and answers each with `failed`, or `ok`
//! and more words. A server goes by its port, and a deployment by its first port. Everything stops
//! when standard input closes, so a killed test leaves nothing behind.

use std::collections::HashMap;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::time::Duration;

use testbed::{Cluster, Disk, Launch, Proxy, Sentinels, Server, paths};

enum Deployment {
    Single(Box<Server>),
    Sentinels(Sentinels),
    Cluster(Cluster),
    Proxy(Proxy),
}

impl Deployment {
    fn servers(&mut self) -> Vec<&mut Server> {
        match self {
            Self::Single(server) => vec![server],
            Self::Sentinels(group) => group.nodes.iter_mut().chain(&mut group.sentinels).collect(),
            Self::Cluster(cluster) => cluster.nodes.iter_mut().collect(),
            Self::Proxy(_) => Vec::new(),
        }
    }
}

#[derive(Default)]
struct Testbed {
    /// By the first port of each, which is unique while it runs.
    deployments: HashMap<u16, Deployment>,
}

impl Testbed {
    fn answer(&mut self, request: &[&str]) -> Vec<String> {
        match *request {
            ["path", "cli"] => vec![paths::cli().display().to_string()],
            ["path", "module"] => vec![paths::module().display().to_string()],
            ["start", kind, ref settings @ ..] => self.start(kind, settings),
            ["pid", port] => vec![self.server(port).pid().to_string()],
            ["dir", port] => vec![self.server(port).dir().display().to_string()],
            ["primary", id, ref key @ ..] => match (&self.deployments[&number(id)], key) {
                (Deployment::Sentinels(group), []) => vec![group.primary().to_string()],
                (Deployment::Cluster(cluster), [key]) => vec![cluster.primary_of(key).to_string()],
                _ => panic!("{id} has no such primary"),
            },
            _ => {
                self.act(request);
                Vec::new()
            }
        }
    }

    /// Answers with the deployment's ports.
    fn start(&mut self, kind: &str, settings: &[&str]) -> Vec<String> {
        let values = |name| settings.iter().filter_map(move |word| word.strip_prefix(name));
        let config: Vec<_> = values("config=").collect();
        let single = |launch| {
            let wrapper = values("wrapper=").map(Into::into).collect();
            Deployment::Single(Box::new(Launch { wrapper, ..launch }.start()))
        };
        let mut deployment = match kind {
            "server" => single(Launch::with_module(&config)),
            "shimmed" => single(Launch::shimmed(&config)),
            "bare" => single(Launch::bare(&config)),
            "sentinels" => Deployment::Sentinels(Sentinels::start(&config)),
            "cluster" => Deployment::Cluster(Cluster::start(&config)),
            "proxy" => Deployment::Proxy(Proxy::to(number(settings[0]))),
            _ => panic!("unknown kind of deployment: {kind}"),
        };
        let ports = match &mut deployment {
            Deployment::Proxy(proxy) => vec![proxy.port()],
            other => other.servers().iter().map(|server| server.port()).collect(),
        };
        self.deployments.insert(ports[0], deployment);
        ports.iter().map(u16::to_string).collect()
    }

    fn act(&mut self, request: &[&str]) {
        match *request {
            ["stop", id] => drop(self.deployments.remove(&number(id))),
            ["kill", port] => self.server(port).kill(),
            ["restart", port] => self.server(port).restart(),
            ["freeze", port] => self.server(port).freeze(),
            ["thaw", port] => self.server(port).thaw(),
            ["slow-disk", port] => self.server(port).set_disk(Disk::Slow),
            ["delay", id, ms] => self.proxy(id).delay(Duration::from_millis(number(ms).into())),
            ["follow", replica, primary] => self.pair(replica, primary, Server::follow),
            ["catch-up", replica, primary] => self.pair(replica, primary, Server::catch_up),
            ["hang", id] => self.proxy(id).hang(),
            ["hold-replies", id] => self.proxy(id).hold_replies(),
            ["resume", id] => self.proxy(id).resume(),
            ["sever", id] => self.proxy(id).sever(),
            _ => panic!("unknown request: {request:?}"),
        }
    }

    fn servers(&mut self) -> impl Iterator<Item = &mut Server> {
        self.deployments.values_mut().flat_map(Deployment::servers)
    }

    fn server(&mut self, port: &str) -> &mut Server {
        self.servers().find(|server| server.port() == number(port)).expect("no such server")
    }

    fn pair(&mut self, replica: &str, primary: &str, action: fn(&Server, &Server)) {
        let by_port: HashMap<_, _> = self.servers().map(|server| (server.port(), server)).collect();
        action(by_port[&number(replica)], by_port[&number(primary)]);
    }

    fn proxy(&self, id: &str) -> &Proxy {
        let Deployment::Proxy(proxy) = &self.deployments[&number(id)] else {
            panic!("{id} is no proxy")
        };
        proxy
    }
}

fn number(word: &str) -> u16 {
    word.parse().unwrap()
}

fn main() {
    let mut testbed = Testbed::default();
    for line in io::stdin().lines().map_while(Result::ok) {
        let request: Vec<_> = line.split('\t').collect();
        // The harness fails by panicking, which prints the details to standard error.
        match panic::catch_unwind(AssertUnwindSafe(|| testbed.answer(&request))) {
            Ok(words) => println!("ok\t{}", words.join("\t")),
            Err(_) => println!("failed"),
        }
    }
}
