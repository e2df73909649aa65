use std::time::Duration;

use redis_semaphore_client::Error;
use testbed::{Cluster, Proxy, Server, wait_until};

use crate::support::*;

#[test]
fn status_is_typed_in_both_protocols() {
    for protocol in [2, 3] {
        let server = Server::start();
        let semaphore = semaphore(&format!("{}?protocol={protocol}", server.url()));
        let idle = ok(semaphore.status());
        assert_eq!((idle.limit, idle.available, idle.token, idle.used), (None, None, None, 0));

        let permit = ok(semaphore.request().owner(b"\xff\0").slot().acquire());
        let _waiter = start(semaphore.request().owner("next").priority(-7).acquire());
        wait_for_count(&server, "waiters", 1);
        let details = ok(semaphore.details(10));
        let (status, lease, waiter) = (&details.status, &details.leases[0], &details.queue[0]);
        assert_eq!((status.limit, status.limit_is_set, status.used), (Some(1), false, 1));
        assert_eq!((status.holders, status.waiters, status.available), (1, Some(1), Some(0)));
        assert_eq!((status.token, lease.token), (Some(permit.token()), Some(permit.token())));
        assert_eq!((&lease.owner[..], lease.slot, lease.permits), (&b"\xff\0"[..], Some(0), 1));
        assert!(lease.acquired_at.unwrap() <= details.server_time);
        assert!(lease.expires_at.unwrap() > details.server_time + LONG_TTL / 2);
        assert_eq!((&waiter.owner[..], waiter.priority), (&b"next"[..], -7));

        assert_eq!(ok(semaphore.standing(permit.owner())).lease.as_ref(), Some(lease));
        let next = ok(semaphore.standing("next"));
        assert_eq!((next.position, next.lease), (Some(1), None));
        assert!(!ok(semaphore.check(permit.owner(), permit.token() + 1)));
    }
}

#[test]
fn the_limit_can_be_set_changed_and_unset() {
    let server = Server::start();
    let semaphore = semaphore(&server.url());
    assert_eq!(finish(semaphore.add_to_limit(1)).unwrap_err().code(), Some("SEMNOLIMIT"));
    assert!(ok(semaphore.set_limit_if_unset(3)));
    assert!(!ok(semaphore.set_limit_if_unset(9)));
    assert_eq!(ok(semaphore.add_to_limit(-1)), 2);
    ok(semaphore.set_limit(5));
    let status = ok(semaphore.status());
    assert_eq!((status.limit, status.limit_is_set, status.grace), (Some(5), true, Duration::ZERO));
    assert!(ok(semaphore.unset_limit()));
    assert!(!ok(semaphore.unset_limit()));
}

#[test]
fn adding_to_the_limit_is_never_repeated() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let (semaphore, mut admin) = (semaphore(&proxy.url()), server.connect());
    ok(semaphore.set_limit(1));
    proxy.sever();
    assert_eq!(ok(semaphore.add_to_limit(1)), 2, "a stale connection is no failure");

    admin.ok("CLIENT PAUSE 60000 WRITE");
    let mut add = start(semaphore.add_to_limit(1));
    wait_until("the call is held up", || !add.is_done() && admin.info_int("blocked_clients") == 1);
    proxy.hold_replies();
    admin.ok("CLIENT UNPAUSE");
    wait_for_count(&server, "limit", 3);
    proxy.sever();
    proxy.resume();
    assert!(matches!(add.finish(), Err(Error::Unreachable { .. })));
    assert_eq!(status(&server)["limit"], 3);
}

#[test]
fn list_finds_every_kind_of_semaphore_and_nothing_else() {
    let server = Server::start();
    let mut admin = server.connect();
    let far_off = admin.now_ms() + 600_000;
    admin.pipeline((0..1200).map(|index| format!("HSET cache:{index} field value")));
    for line in [
        "SEM.ACQUIRE a:held LIMIT 1 TTL 600000",
        "SEM.SETLIMIT a:limited 3",
        &format!("ZADD b:lua:owners {far_off} someone"),
        "SEM.SETLIMIT secret 3",
        "HSET railway semaphore up",
        "ZADD pets:owners 1 ann",
        "ZADD :owners 1 bob",
        "ACL SETUSER reader on >pw +@all ~a:* ~b:*",
    ] {
        admin.ok(line);
    }
    let names = |url: &str, pattern| {
        Vec::from_iter(ok(client(url).list(pattern)).into_iter().map(|(name, _)| name))
    };
    assert_eq!(names(&server.url(), "*"), ["a:held", "a:limited", "b:lua", "secret"]);
    assert!(admin.ok("INFO commandstats").text().contains("cmdstat_sem.status:calls=7,"));
    assert_eq!(names(&server.url(), "a:l*"), ["a:limited"]);
    assert_eq!(names(&server.url(), "b:lua"), ["b:lua"]);
    let reader = server.url().replace("//", "//reader:pw@");
    assert_eq!(names(&reader, "*"), ["a:held", "a:limited", "b:lua"]);
}

#[test]
fn cleanup_counts_what_had_lapsed_and_details_need_no_clock() {
    let server = Server::start();
    let mut operator = server.connect();
    let _holder = ok(semaphore(&server.url()).acquire());
    operator.ok(format!("ZADD {NAME}:owners 1 long-gone"));
    operator.ok("ACL SETUSER default -time");
    let semaphore = semaphore(&server.url());
    assert_eq!(ok(semaphore.cleanup()), 1);
    let details = ok(semaphore.details(10));
    assert!(details.leases[0].expires_at > Some(details.server_time));
}

#[test]
fn list_skips_a_partly_permitted_semaphore_whatever_its_name() {
    let server = Server::start();
    let mut admin = server.connect();
    for name in ["command", "a has no permissions to run the command", "open"] {
        admin.call_args(&["SEM.SETLIMIT", name, "1"]);
    }
    admin.ok("ACL SETUSER reader on >pw +@all ~*command ~open*");
    let reader = client(&server.url().replace("//", "//reader:pw@"));
    assert_eq!(Vec::from_iter(ok(reader.list("*")).into_iter().map(|(name, _)| name)), ["open"]);
    admin.ok("ACL SETUSER reader -sem.status");
    assert_eq!(reader.list("*").blocking().unwrap_err().code(), Some("NOPERM"));
}

#[test]
fn a_cluster_is_reached_however_it_names_its_nodes() {
    let cluster = Cluster::start(&[]);
    // No node has a host name, so the first gives `?` for each. The second gives nil.
    for kind in ["hostname", "unknown-endpoint"] {
        for node in &cluster.nodes {
            node.connect().ok(format!("CONFIG SET cluster-preferred-endpoint-type {kind}"));
        }
        let client = client(&cluster.nodes[0].url());
        for name in ["{a}", "{b}", "{c}"] {
            ok(client.semaphore(name).set_limit(1));
        }
        let servers = ok(client.servers());
        assert_eq!(servers.len(), 6);
        assert!(servers.iter().all(|server| ok(server.module_version()).is_some()));
    }
}
