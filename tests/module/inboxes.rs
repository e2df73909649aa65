//! `SEM.LISTEN`, `INBOX` and `SENIORITY`. The core's transcripts cover their rules in more detail.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use testbed::{Connection, Reply, Server, wait_until};

use crate::support::*;

fn open(server: &Server) -> Connection {
    let mut listener = server.connect();
    assert!(listener.ok("SEM.LISTEN box").list().is_empty());
    listener
}

#[track_caller]
fn enqueue(redis: &mut Connection, options: &str) {
    assert_eq!(redis.call(format!("SEM.ACQUIRE s LIMIT 1 INBOX box {options}")), "WAITING");
}

#[track_caller]
fn next_event(listener: &mut Connection) -> Reply {
    listener.ok("SEM.LISTEN box count 1 block 0").list()[0].clone()
}

#[test]
fn each_kind_of_event_has_its_fields_in_resp2_and_resp3() {
    for protocol in [2, 3] {
        let (server, mut redis) = start();
        let mut listener = open(&server);
        listener.ok(format!("HELLO {protocol}"));
        let first = redis.take("LIMIT 1 OWNER a INBOX box BLOCK 0");
        enqueue(&mut redis, "OWNER late BLOCK 1");
        let refused = next_event(&mut listener);
        enqueue(&mut redis, "OWNER b BLOCK 0");
        enqueue(&mut redis, "OWNER b BLOCK 0 SLOT");
        redis.pipeline(["SEM.REVOKE s a", "SEM.RELEASE s a"]);
        let [failed, revoked, ended, granted] = [(); 4].map(|()| next_event(&mut listener));

        for (event, kind, owner, detail) in [
            (&refused, "refused", "late", None),
            (&failed, "failed", "b", Some("error")),
            (&revoked, "revoked", "a", Some("token")),
            (&ended, "ended", "a", Some("token")),
            (&granted, "granted", "b", Some("grant")),
        ] {
            assert!(
                event["event"] == kind && event["name"] == "s" && event["owner"] == owner,
                "{event:?}"
            );
            assert_eq!(field_names(event)[3..], *detail.as_slice());
            assert_eq!(matches!(event, Reply::Map(_)), protocol == 3);
        }
        assert!(failed["error"].text().starts_with("UNBLOCKED "));
        assert!(revoked["token"] == first["token"] && ended["token"] == first["token"]);
        assert_eq!(field_names(&granted["grant"])[..7], field_names(&first));
        assert_eq!(granted["grant"]["slot"], 0);

        // A holder's own release names its token, and it needs no telling.
        redis.ok(format!("SEM.RELEASE s b TOKEN {}", granted["grant"]["token"].int()));
        assert!(listener.ok("SEM.LISTEN box BLOCK 20").list().is_empty());
    }
}

#[test]
fn thousands_of_waits_on_one_connection_are_served_in_order_among_parked_calls() {
    let (server, mut redis) = start();
    let mut listener = open(&server);
    redis.ok("SEM.SETLIMIT s 0");
    let ask = |index| format!("SEM.ACQUIRE s OWNER {index} BLOCK 0 INBOX box");
    redis.pipeline((0..1500).map(ask));
    let mut parked = wait(&server, "OWNER parked");
    redis.pipeline((1500..3000).map(ask));
    assert_eq!(redis.status("queue").list()[0]["client_id"], listener.ok("CLIENT ID"));
    assert_eq!(redis.info_int("semaphore_waiters"), 3001);

    redis.ok("SEM.SETLIMIT s 9999");
    assert_eq!(parked.receive()["used"], 1501);
    wait_until("all are granted", || redis.info_int("semaphore_inbox_events") == 3000);
    let batches = [(); 3].map(|()| listener.ok("SEM.LISTEN box"));
    let owners = batches.iter().flat_map(owners_in).map(|owner| owner.parse::<i32>().unwrap());
    assert!(owners.eq(0..3000) && batches.iter().all(|batch| batch.list().len() == 1000));
}

#[test]
fn an_inbox_belongs_to_its_connection_user_and_database() {
    let (server, mut redis) = start();
    let mut listener = open(&server);
    let ask = "SEM.ACQUIRE s LIMIT 1 INBOX box";
    assert_eq!(redis.call("SEM.LISTEN box").code(), Some("SEMHELD"));
    assert_eq!(listener.call("SEM.LISTEN another").code(), Some("SEMHELD"));
    assert_eq!(redis.call("SEM.ACQUIRE s LIMIT 1 INBOX another").code(), Some("SEMNOINBOX"));
    redis.ok("ACL SETUSER other on nopass ~* +@all");
    for (change, back) in [("SELECT 1", "SELECT 0"), ("AUTH other any", "AUTH default any")] {
        for client in [&mut redis, &mut listener] {
            client.ok(change);
        }
        assert_eq!(redis.call(ask).code(), Some("SEMNOINBOX"));
        assert_eq!(listener.call("SEM.LISTEN box").code(), Some("SEMHELD"));
        for client in [&mut redis, &mut listener] {
            client.ok(back);
        }
    }
    assert_eq!(redis.call("DBSIZE"), 0);
    assert_eq!(redis.ok(ask)["used"], 1);
    assert!(redis.call(ask).is_nil(), "without BLOCK it doesn't wait");
    drop(listener);
    wait_until("the name is free", || redis.call("SEM.LISTEN box").code().is_none());
}

#[test]
fn bad_arguments_are_named() {
    let (_server, mut redis) = start();
    let too_long = "x".repeat(513);
    for (call, cause) in [
        (format!("SEM.LISTEN {too_long}"), "the inbox takes 1 to 512 bytes"),
        ("SEM.LISTEN box COUNT 0".into(), "COUNT takes an integer from 1"),
        ("SEM.LISTEN box BLOCK -1".into(), "BLOCK takes an integer"),
        ("SEM.LISTEN box BLOCK 1 block 1".into(), "BLOCK is given more than once"),
        ("SEM.ACQUIRE s LIMIT 1 INBOX".into(), "the inbox takes"),
        (
            "SEM.ACQUIRE s LIMIT 1 SENIORITY -1".into(),
            "SENIORITY takes an integer of milliseconds from 0",
        ),
    ] {
        assert!(redis.call(&call).error().contains(cause), "{call}");
    }
    assert_eq!(redis.info_int("semaphore_inboxes"), 0);
}

#[test]
fn a_listener_that_is_killed_leaves_only_what_it_was_given_and_did_not_bind() {
    for is_parked in [true, false] {
        let (server, mut redis) = start();
        let mut listener = open(&server);
        let id = listener.ok("CLIENT ID").int();
        redis.take("LIMIT 3 OWNER kept INBOX box");
        redis.take("LIMIT 3 OWNER bound INBOX box BIND");
        enqueue(&mut redis, "OWNER unread BLOCK 0");
        enqueue(&mut redis, "OWNER waiting BLOCK 0");
        let _listener =
            if is_parked { server.park_on(listener, "SEM.LISTEN box BLOCK 0") } else { listener };
        redis.pipeline(["MULTI", "SEM.SETLIMIT s 3", &format!("CLIENT KILL ID {id}"), "EXEC"]);
        wait_until("it is cleared up", || redis.holders() == ["kept"] && redis.queue().is_empty());
        for gauge in ["waiters", "inboxes", "inbox_events", "bound_leases"] {
            assert_eq!(redis.info_int(&format!("semaphore_{gauge}")), 0, "{gauge}");
        }
    }
}

#[test]
fn client_unblock_ends_a_listen_and_loses_no_event() {
    let (server, mut redis) = start();
    let mut listener = open(&server);
    let id = listener.ok("CLIENT ID").int();
    redis.ok("SEM.SETLIMIT s 0");
    for how in ["", "ERROR"] {
        enqueue(&mut redis, "OWNER a BLOCK 0");
        listener.ok("PING");
        listener = server.park_on(listener, "SEM.LISTEN box BLOCK 0");
        redis.pipeline(["MULTI", "SEM.RELEASE s a", &format!("CLIENT UNBLOCK {id} {how}"), "EXEC"]);
        let reply = listener.receive();
        let event =
            if how.is_empty() { reply.list()[0].clone() } else { next_event(&mut listener) };
        assert_eq!(event["event"], "refused");
        assert_eq!(listener.call("PING"), "PONG");
    }
}

#[test]
fn an_inbox_that_nobody_reads_closes_and_its_grant_passes_on() {
    let (server, mut redis) = start();
    let _listener = open(&server);
    redis.ok("SEM.SETLIMIT s 0");
    enqueue(&mut redis, "OWNER unread BLOCK 0");
    let mut next = wait(&server, "OWNER next");
    redis.ok("SEM.SETLIMIT s 1");
    assert!(next.receive()["waited"].int() < 29_000, "the unread lease only lapsed");
    assert_eq!(redis.call("SEM.ACQUIRE s INBOX box").code(), Some("SEMNOINBOX"));
}

#[test]
fn a_transaction_or_a_script_can_wait_in_an_inbox() {
    let (server, mut redis) = start();
    let mut listener = open(&server);
    redis.ok("SEM.SETLIMIT s 0");
    let replies = redis.pipeline(["MULTI", "SEM.ACQUIRE s BLOCK 0 INBOX box", "EXEC"]);
    assert_eq!(replies[2].list()[0], "WAITING");
    let script = "return redis.call('SEM.ACQUIRE', KEYS[1], 'BLOCK', 0, 'INBOX', 'box', 'BIND')";
    assert_eq!(redis.call_args(&["EVAL", script, "1", "s"]), "WAITING");
    assert!(
        listener.pipeline(["MULTI", "SEM.LISTEN box BLOCK 0", "EXEC"])[2].list()[0]
            .list()
            .is_empty()
    );
    redis.ok("SEM.SETLIMIT s 2");
    assert_eq!(listener.ok("SEM.LISTEN box").list().len(), 2);
}

#[test]
fn seniority_orders_within_a_priority_and_does_not_count_as_waited() {
    let (server, mut redis) = start();
    redis.take("LIMIT 1 OWNER holder");
    let _first = wait(&server, "LIMIT 1 OWNER first");
    let _urgent = wait(&server, "LIMIT 1 OWNER urgent PRIORITY 1");
    let mut senior = wait(&server, "LIMIT 1 OWNER senior SENIORITY 3600000");
    assert_eq!(redis.queue(), ["urgent", "senior", "first"]);
    redis.pipeline(["SEM.RELEASE s urgent", "SEM.RELEASE s holder"]);
    assert!(senior.receive()["waited"].int() < 3_600_000);
}

/// The recipe of docs/guides/recipes.md, against callers that never leave the queue.
#[test]
fn a_job_that_requeues_itself_between_short_waits_gets_its_turn() {
    let (server, mut redis) = start();
    let is_done = AtomicBool::new(false);
    let still_at_it = || !is_done.load(SeqCst);
    thread::scope(|scope| {
        for owner in 0..3 {
            let mut rival = server.connect();
            scope.spawn(move || {
                while still_at_it() {
                    rival.take(&format!("LIMIT 1 OWNER {owner} BLOCK 0"));
                    rival.ok("BLPOP work 0.1");
                    rival.ok(format!("SEM.RELEASE s {owner}"));
                }
            });
        }
        redis.wait_for_status("waiters", 2);
        let first_try = Instant::now();
        let got_in = (0..300).any(|_| {
            let seniority = first_try.elapsed().as_millis();
            !redis
                .ok(format!("SEM.ACQUIRE s LIMIT 1 OWNER job BLOCK 50 SENIORITY {seniority}"))
                .is_nil()
        });
        is_done.store(true, SeqCst);
        redis.ok("SEM.RELEASE s job");
        assert!(got_in);
    });
}
