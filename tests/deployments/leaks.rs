//! Waiters that come and go leave no memory behind, and touch none that isn't theirs.

use std::fs;
use std::io::Write;
use std::net::TcpStream;

use tempfile::TempDir;
use testbed::{Connection, Launch, Server, paths, wait_until};

use crate::support::*;
use crate::upgrade::unload;

#[test]
fn valgrind_finds_no_invalid_access_and_no_leak_in_the_waiter_races() {
    let folder = TempDir::new().unwrap();
    let report = folder.path().join("report");
    let options = format!(
        "valgrind --leak-check=full --show-leak-kinds=all --num-callers=40 \
         --keep-debuginfo=yes --read-inline-info=no \
         --child-silent-after-fork=yes --log-file={}",
        report.display()
    );
    let mut server = Launch {
        module: Some(compile_shim("visible_heap.c", folder.path())),
        wrapper: options.split_whitespace().map(Into::into).collect(),
        env: vec![("REAL_MODULE".into(), paths::module().into())],
        ..Launch::bare(&[])
    }
    .start();
    let mut client = server.connect();
    for _ in 0..3 {
        race_waiters(&server, &mut client);
        race_listeners(&server, &mut client);
    }
    demote_under_waiters(&server, &mut client);
    client.ok("FLUSHALL SYNC");
    client.ok("SEM.ENDGRACE");
    unload(&mut client);
    assert!(server.shut_down("").success());

    let report = fs::read_to_string(report).unwrap();
    let lines = report.lines().map(|line| line.splitn(3, "==").last().unwrap().trim());
    let text = lines.collect::<Vec<_>>().join("\n");
    let records: Vec<_> = text.split("\n\n").filter(|record| record.contains("\nat 0x")).collect();
    let is_fault = |record: &&str| match record.contains("in loss record") {
        // The server's own blocks count if the module had them made, and they are lost.
        true => {
            record.contains("module_alloc")
                || record.contains("definitely lost") && record.contains("redis_semaphore")
        }
        false => !is_optimisers_doing(record),
    };
    let faults: Vec<_> = records.into_iter().filter(is_fault).collect();
    let only_the_decoy = matches!(faults[..], [fault] if fault.contains("leak_on_purpose"));
    assert!(only_the_decoy, "{} found:\n{}", faults.len(), faults.join("\n\n"));
}

/// Optimised code may test an enum's unused bytes together with its tag. The core has no `unsafe`, so there
/// that is all it can be.
fn is_optimisers_doing(record: &str) -> bool {
    let mut lines = record.lines();
    lines.next().is_some_and(|line| line.starts_with("Conditional jump"))
        && lines.next().is_some_and(|frame| frame.contains(": redis_semaphore_core::"))
}

/// Ends waits in every way, each alone and in one event-loop turn with a grant, before and after it.
fn race_waiters(server: &Server, client: &mut Connection) {
    let release = format!("SEM.RELEASE {NAME} holder");
    let ends = [
        "CLIENT KILL ID #",
        "CLIENT UNBLOCK #",
        "CLIENT UNBLOCK # ERROR",
        "SEM.RELEASE $ waiter",
        "SEM.RESET $",
        "SEM.ACQUIRE $ LIMIT 2 OWNER waiter PRIORITY 1",
        "SEM.REFRESH $ holder TTL 1",
        "DEL $:owners",
        "SET $:fencing broken",
        "FLUSHALL",
        "SWAPDB 0 1",
    ];
    for (end, order) in ends.into_iter().flat_map(|end| [0, 1, 2].map(|order| (end, order))) {
        hold(client, "holder");
        let mut waiter = server.connect();
        let id = waiter.ok("CLIENT ID").int().to_string();
        let waiter = server.park_on(waiter, wait_as("waiter") + " BIND SLOT");
        let behind = server.park(format!("SEM.ACQUIRE {NAME} LIMIT 1 BLOCK 5"));
        let end = end.replace('#', &id).replace('$', NAME);
        let steps = [vec![&end], vec![&end, &release], vec![&release, &end]];
        client.pipeline(&steps[order]);
        drop((waiter, behind));
        wait_until("the waiters are gone", || client.info_int("semaphore_waiters") == 0);
        client.ok("FLUSHALL");
    }
    // A connection that closes with its call still unread.
    hold(client, "holder");
    server.connect().send(wait_as("waiter"));
    client.ok(&release);
    client.ok(format!("SEM.SETLIMIT {NAME} 9"));
    wait_until("the waiter is gone", || client.info_int("connected_clients") == 1);
    client.ok("FLUSHALL");
}

/// Ends a parked listen in every way, alone and in one turn with an event.
fn race_listeners(server: &Server, client: &mut Connection) {
    for end in ["CLIENT KILL ID #", "CLIENT UNBLOCK #", "CLIENT UNBLOCK # ERROR", "PING"] {
        for event in ["PING", "SEM.RELEASE $ holder"] {
            hold(client, "holder");
            let mut listener = server.connect();
            let id = listener.ok("CLIENT ID").int().to_string();
            listener.pipeline(["SEM.LISTEN box".into(), wait_as("waiter") + " INBOX box BIND"]);
            let listener = server.park_on(listener, "SEM.LISTEN box BLOCK 0");
            client.pipeline([event.replace('$', NAME), end.replace('#', &id)]);
            drop(listener);
            wait_until("the inbox is closed", || client.info_int("semaphore_inboxes") == 0);
            client.ok(format!("SEM.RESET {NAME}"));
        }
    }
}

fn demote_under_waiters(server: &Server, client: &mut Connection) {
    hold(client, "holder");
    let mut waiters = ["granted", "waiting"].map(|owner| server.park(wait_as(owner)));
    let nobody = testbed::Port::reserve();
    let demote = format!("REPLICAOF 127.0.0.1 {}", nobody.number());
    client.pipeline([&format!("SEM.RELEASE {NAME} holder"), &demote, "REPLICAOF NO ONE"]);
    assert_eq!(waiters[1].receive().code(), Some("UNBLOCKED"));
}

const CLIENTS: usize = 250;
/// Calls that a client sends at once. Each parks in turn.
const RUN: usize = 250;

/// How the waits of a round end.
#[derive(Clone, Copy)]
enum Leave {
    Timeout,
    /// By this Lua, for the semaphore `name`.
    Script(&'static str),
}

const WAYS_TO_LEAVE: [Leave; 4] = [
    Leave::Timeout,
    Leave::Script("redis.call('SEM.RESET', name)"),
    Leave::Script("release_all()"),
    Leave::Script(
        "redis.call('SEM.SETLIMIT', name, 999) redis.call('SEM.SETLIMIT', name, 0) release_all()",
    ),
];

#[test]
fn memory_is_back_where_it_began_after_a_million_waits() {
    // The server's own statistics would grow.
    let server = Server::with(&["latency-tracking no", "slowlog-max-len 0"]);
    let mut client = server.connect();
    let mut memory_after = |rounds: usize, run: usize| {
        for (round, &leave) in WAYS_TO_LEAVE.iter().cycle().take(rounds).enumerate() {
            park_and_leave(&server, &format!("round:{round}"), leave, run);
        }
        wait_until("all have left", || client.info_int("connected_clients") == 1);
        client.ok("FLUSHALL SYNC");
        client.ok("SCRIPT FLUSH SYNC");
        client.info_int("used_memory")
    };
    let before = memory_after(4, 10);
    let after = memory_after(1_000_000 / (CLIENTS * RUN), RUN);
    println!("used_memory: {before} before, {after} after");
    // The smallest allocation, leaked by one of the four ways, would add 2 MB. Without a leak, the figure
    // varies by over 100 KB from run to run.
    assert!(after - before < 600_000, "{before} bytes before, {after} after");
    assert!(client.info_int("semaphore_handed_off") >= 250_000);
}

/// Parks `CLIENTS * run` calls and has them leave, then one more a client, which disconnects.
fn park_and_leave(server: &Server, name: &str, leave: Leave, run: usize) {
    let mut operator = server.connect();
    operator.ok(format!("SEM.SETLIMIT {name} 0"));
    let timed_out = operator.info_int("semaphore_timed_out");
    // Plain sockets, since parsing a million replies would take longer than all the rest.
    let mut clients: Vec<_> =
        (0..CLIENTS).map(|_| TcpStream::connect(("127.0.0.1", server.port())).unwrap()).collect();
    let mut send = |timeout_ms: i64, times| {
        for (owner, client) in clients.iter_mut().enumerate() {
            let call = format!("SEM.ACQUIRE {name} OWNER {owner} BLOCK {timeout_ms} BIND\r\n");
            client.write_all(call.repeat(times).as_bytes()).unwrap();
        }
    };
    let total = (CLIENTS * run) as i64;
    match leave {
        Leave::Timeout => {
            send(1, run);
            wait_until("all time out", || {
                operator.info_int("semaphore_timed_out") == timed_out + total
            });
        }
        Leave::Script(ending) => {
            send(LONG, run);
            let script = format!(
                "local name = KEYS[1]
                 local function release_all()
                     for owner = 0, {CLIENTS} do redis.call('SEM.RELEASE', name, owner) end
                 end
                 redis.setresp(3)
                 if redis.call('SEM.STATUS', name).map.waiters < {CLIENTS} then return 0 end
                 {ending}
                 return 1"
            );
            for _ in 0..run {
                wait_until("all are parked", || {
                    operator.call_args(&["EVAL", &script, "1", name]) == 1
                });
            }
        }
    }
    send(0, 1);
    wait_until("all are parked", || {
        operator.ok(format!("SEM.STATUS {name}"))["waiters"] == CLIENTS as i64
    });
}
