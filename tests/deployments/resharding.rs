//! Slots that move between a cluster's primaries, key by key or atomically.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::thread;

use testbed::{Cluster, Connection, Reply, wait_for, wait_until};

use crate::support::*;

/// A hash tag of slot 0, which is the first that `redis-cli --cluster reshard` takes from node 0.
const FIRST: &str = "{06S}";
const LIMIT: i64 = 2;

fn slot_of(cluster: &Cluster, name: &str) -> i64 {
    cluster.nodes[0].connect().ok(format!("CLUSTER KEYSLOT {name}")).int()
}

/// A slot that is being moved key by key, one step at a time.
pub struct Move<'a> {
    cluster: &'a Cluster,
    slot: i64,
    to: usize,
    source: Connection,
    target: Connection,
}

impl<'a> Move<'a> {
    pub fn begin(cluster: &'a Cluster, from: usize, to: usize) -> Self {
        let slot = slot_of(cluster, NAME);
        let [mut source, mut target] = [from, to].map(|node| cluster.nodes[node].connect());
        target.ok(format!("CLUSTER SETSLOT {slot} IMPORTING {}", cluster.id(from)));
        source.ok(format!("CLUSTER SETSLOT {slot} MIGRATING {}", cluster.id(to)));
        Self { cluster, slot, to, source, target }
    }

    pub fn carry(&mut self, suffix: &str) {
        let port = self.cluster.nodes[self.to].port();
        assert_eq!(
            self.source.ok(format!("MIGRATE 127.0.0.1 {port} {NAME}{suffix} 0 60000")),
            "OK"
        );
    }

    /// Follows `ASK`, as a cluster client does.
    fn call(&mut self, line: &str) -> Reply {
        match self.source.call(line) {
            reply if reply.code() != Some("ASK") => reply,
            _ => self.target.pipeline(["ASKING", line]).remove(1),
        }
    }

    pub fn finish(&mut self) {
        let settle = format!("CLUSTER SETSLOT {} NODE {}", self.slot, self.cluster.id(self.to));
        self.target.ok(&settle);
        self.source.ok(&settle);
    }
}

#[test]
fn a_slot_on_the_move_answers_tryagain_and_its_waiters_get_moved() {
    let cluster = Cluster::start(&[LONG_NODE_TIMEOUT]);
    let mut from = cluster.primary_of(NAME);
    let token = hold(&mut cluster.nodes[from].connect(), "holder")["token"].int();
    for order in [[":owners", ":fencing", ""], ["", ":fencing", ":owners"]] {
        let to = (from + 1) % 3;
        let mut waiter = cluster.nodes[from].park(wait_as("waiter"));
        let mut moving = Move::begin(&cluster, from, to);
        for suffix in order {
            moving.carry(suffix);
            // With the owners gone the permit looks free, and the patrol comes by in this time.
            let later = moving.source.now_ms() + 300;
            wait_for_clock(&mut moving.source, later);
            for call in ["ACQUIRE $ LIMIT 9", "REFRESH $ holder", "RELEASE $ holder", "STATUS $"] {
                let reply = moving.call(&format!("SEM.{}", call.replace('$', NAME)));
                assert_eq!(reply.code(), Some("TRYAGAIN"), "{call} after {suffix:?}: {reply:?}");
            }
        }
        moving.finish();
        assert_eq!(waiter.receive().code(), Some("MOVED"));
        assert_eq!(moving.source.ok("DBSIZE"), 0);
        let status = status(&mut moving.target);
        assert_eq!((status["holders"].int(), status["token"].int()), (1, token));
        from = to;
    }
}

#[test]
fn a_crash_is_noticed_on_a_node_that_only_imported_its_leases() {
    let mut cluster = Cluster::start(&[LONG_GRACE, LONG_NODE_TIMEOUT]);
    let from = cluster.primary_of(NAME);
    let to = (from + 1) % 3;
    hold(&mut cluster.nodes[from].connect(), "holder");
    let mut moving = Move::begin(&cluster, from, to);
    ["", ":owners", ":fencing"].into_iter().for_each(|suffix| moving.carry(suffix));
    moving.finish();
    cluster.nodes[to].kill();
    cluster.nodes[to].restart();
    assert_eq!(cluster.primary_of(NAME), to);
    assert_in_grace(&mut cluster.nodes[to].connect(), "restart");
}

#[test]
fn redis_cli_reshards_under_load() {
    under_load(|cluster, from, to| {
        let (entry, from, to) = (&cluster.nodes[0], cluster.id(from), cluster.id(to));
        // It refuses to begin until the news of the last move has reached every node.
        let address = format!("127.0.0.1:{}", entry.port());
        wait_until("the nodes agree", || {
            entry.cli().args(["--cluster", "check", &address]).output().unwrap().status.success()
        });
        let printed = run(entry
            .cli()
            .args(["--cluster", "reshard", &address, "--cluster-from", &from, "--cluster-to", &to])
            .args(["--cluster-slots", "1", "--cluster-pipeline", "1", "--cluster-yes"]));
        assert!(!printed.contains("BUSYKEY"), "{printed}");
    });
}

#[needs::server("Redis 8.4")]
#[test]
fn redis_moves_a_slot_atomically_under_load() {
    under_load(|cluster, _, to| {
        cluster.nodes[to].connect().ok("CLUSTER MIGRATION IMPORT 0 0");
    });
}

#[needs::server("Valkey 9")]
#[test]
fn valkey_moves_a_slot_atomically_under_load() {
    under_load(|cluster, from, to| {
        let command = format!("CLUSTER MIGRATESLOTS SLOTSRANGE 0 0 NODE {}", cluster.id(to));
        cluster.nodes[from].connect().ok(command);
    });
}

#[derive(Default)]
struct Load {
    inside: AtomicI64,
    most_inside: AtomicI64,
    grants: AtomicI64,
    is_over: AtomicBool,
}

/// Has `move_slot` take slot 0 from node to node while clients contend for a semaphore in it.
fn under_load(move_slot: impl Fn(&Cluster, usize, usize)) {
    let (cluster, load) = (Cluster::start(&[LONG_NODE_TIMEOUT]), Load::default());
    assert_eq!(slot_of(&cluster, FIRST), 0);
    // One permit is held throughout, so a node that forgot it would let one more in.
    let keeper = format!("SEM.ACQUIRE {FIRST} LIMIT 1 OWNER keeper TTL {LONG} BLOCK 0");
    let token = cluster.nodes[0].connect().ok(keeper)["token"].int();
    let make_progress = || {
        let goal = load.grants.load(SeqCst) + 200;
        wait_until("the clients get in", || load.grants.load(SeqCst) >= goal);
    };
    let mut tokens: Vec<_> = thread::scope(|scope| {
        let (load, port) = (&load, cluster.nodes[0].port());
        let clients: Vec<_> =
            (0..6).map(|id| scope.spawn(move || contend(load, port, id))).collect();
        let mover = || {
            for (from, to) in [(0, 1), (1, 2), (2, 0)] {
                make_progress();
                move_slot(&cluster, from, to);
                wait_until("the slot arrives", || cluster.primary_of(FIRST) == to);
                wait_until("every node knows", || all_route_to(&cluster, to));
            }
            make_progress();
        };
        let outcome = catch_unwind(AssertUnwindSafe(mover));
        load.is_over.store(true, SeqCst);
        let tokens = clients.into_iter().flat_map(|client| client.join().unwrap()).collect();
        outcome.map(|()| tokens).unwrap()
    });

    assert_eq!(load.most_inside.load(SeqCst), LIMIT);
    tokens.sort_unstable();
    assert!(tokens.is_sorted_by(|a, b| a < b), "a token was issued twice");
    let mut home = cluster.nodes[0].connect();
    let status = home.ok(format!("SEM.STATUS {FIRST} OWNER keeper"));
    assert!(status["used"] == 1 && status["lease"]["token"] == token, "{status:?}");
    for node in &cluster.nodes {
        assert_eq!(node.connect().info_int("semaphore_waiters"), 0);
    }
}

fn all_route_to(cluster: &Cluster, home: usize) -> bool {
    let moved = Reply::Error(format!("MOVED 0 127.0.0.1:{}", cluster.nodes[home].port()));
    let mut others = cluster.nodes.iter().enumerate().filter(|&(index, _)| index != home);
    others.all(|(_, node)| node.connect().call(format!("EXISTS {FIRST}")) == moved)
}

/// Takes turns with the other clients, and gives the tokens that it got. Its waits have no timeout
/// and its leases don't lapse, so a waiter left hanging or a lost release fails the test.
fn contend(load: &Load, port: u16, id: usize) -> Vec<i64> {
    let (mut client, mut tokens) = (Connection::open(port).unwrap(), Vec::new());
    let limit = LIMIT + 1;
    let acquire = format!("SEM.ACQUIRE {FIRST} LIMIT {limit} OWNER {id} TTL {LONG} BLOCK 0");
    while !load.is_over.load(SeqCst) {
        let token = follow(&mut client, &acquire)["token"].int();
        load.most_inside.fetch_max(load.inside.fetch_add(1, SeqCst) + 1, SeqCst);
        assert!(tokens.last() < Some(&token));
        tokens.push(token);
        assert_eq!(follow(&mut client, &format!("SEM.CHECK {FIRST} {id} {token}")), 1);
        load.inside.fetch_sub(1, SeqCst);
        // A release that is redirected while it waits for the replica has had its effect, and its retry gives 0.
        follow(&mut client, &format!("SEM.RELEASE {FIRST} {id} TOKEN {token}")).int();
        assert_eq!(follow(&mut client, &format!("SEM.CHECK {FIRST} {id} {token}")), 0);
        load.grants.fetch_add(1, SeqCst);
    }
    tokens
}

/// Follows redirections and retries, as a cluster client does.
fn follow(client: &mut Connection, line: &str) -> Reply {
    let named_in = |redirection: &Reply| {
        Connection::open(redirection.error().rsplit(':').next().unwrap().parse().unwrap()).unwrap()
    };
    wait_for("the call gets through", || {
        let mut reply = client.call(line);
        if reply.code() == Some("ASK") {
            reply = named_in(&reply).pipeline(["ASKING", line]).remove(1);
        }
        match reply.code() {
            None => return Some(reply),
            Some("MOVED") => *client = named_in(&reply),
            Some(code) => assert_eq!(code, "TRYAGAIN", "{line}: {reply:?}"),
        }
        None
    })
}
