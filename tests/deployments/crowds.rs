//! Thousands of leases at once: more than one batch of the module's background work gets through.

use std::collections::BTreeSet;
use std::fs;

use testbed::{Connection, Reply, Server, wait_until};

use crate::support::*;

/// No test outlasts it, yet it is no long lease under [`LONG_GRACE`].
const ORDINARY: i64 = LONG / 2;

/// Where the leases of a crowd are.
#[derive(Clone, Copy, Debug)]
enum Crowd {
    OnOneName,
    OnANameEach,
}

impl Crowd {
    fn name(self, owner: i64) -> String {
        match self {
            Self::OnOneName => "crowd".into(),
            Self::OnANameEach => format!("order:{owner:08}"),
        }
    }

    /// Calls for `PERSIST` leases, whose owners count from 0.
    fn calls(self, size: i64) -> impl Iterator<Item = String> {
        (0..size).map(move |owner| {
            format!("SEM.ACQUIRE {} LIMIT {size} OWNER {owner} PERSIST", self.name(owner))
        })
    }

    /// Takes those leases, and gives their grants once the journal has them.
    fn persist(self, client: &mut Connection, size: i64) -> Vec<Reply> {
        let grants = transaction(client, self.calls(size));
        wait_for_long_leases(client, size);
        grants
    }

    fn holds(self, client: &mut Connection, owner: i64) -> bool {
        let call = format!("SEM.STATUS {} OWNER {owner}", self.name(owner));
        !client.ok(call)["lease"].is_nil()
    }
}

/// `INFO` counts the long leases as a crash would find them.
#[track_caller]
fn wait_for_long_leases(client: &mut Connection, count: i64) {
    wait_until("the journal has the change", || client.info_int("semaphore_long_leases") == count);
}

#[test]
fn leases_that_lapse_together_on_thousands_of_names_all_go_to_their_waiters() {
    let server = Server::with(&[LONG_GRACE]);
    let mut client = server.connect();
    let names = || (0..2_000).map(|number| format!("order:{number}"));
    let ask = |name, owner| format!("SEM.ACQUIRE {name} LIMIT 1 OWNER {owner} TTL {ORDINARY}");
    transaction(&mut client, names().map(|name| ask(name, "holder")));
    let waits = client.pipeline(names().map(|name| ask(name, "waiter") + " BLOCK 0 INBOX box"));
    assert!(waits.iter().all(|reply| *reply == "WAITING"));
    transaction(&mut client, names().map(|name| format!("SEM.REFRESH {name} holder TTL 100")));

    let mut waiting: BTreeSet<_> = names().collect();
    while !waiting.is_empty() {
        for event in client.ok("SEM.LISTEN box BLOCK 0").list() {
            assert!(event["event"] == "granted" && event["grant"]["used"] == 1, "{event:?}");
            assert!(waiting.remove(&event["name"].text()), "{event:?}");
        }
    }
    assert_eq!(client.info_int("semaphore_handed_off"), 2_000);
}

/// Abandons leases on ever higher names, at a pace that keeps at most 2,750 of them live. The load
/// never lets up, since a clean-up that walks the names in order could catch up in a pause.
fn assert_lapsed_leases_leave_nothing(grace_ms: i64) {
    let server = Server::with(&[&format!("semaphore.failover-grace {grace_ms}")]);
    let mut client = server.connect();
    let memory_at_first = client.info_int("used_memory");
    let (mut numbers, mut next_batch_ms) = (0.., 0);
    let mut abandon_a_batch = |client: &mut Connection| {
        wait_for_clock(client, next_batch_ms);
        next_batch_ms = client.now_ms() + 50;
        let calls = numbers.by_ref().take(250).flat_map(|number| {
            let name = Crowd::OnANameEach.name(number);
            // The keys would outlast the lease by 8 s, and hide the module's own memory.
            let hasten = ["", ":owners", ":fencing"].map(|key| format!("PEXPIRE {name}{key} 600"));
            [format!("SEM.ACQUIRE {name} LIMIT 1 TTL 500")].into_iter().chain(hasten)
        });
        transaction(client, calls);
    };
    for _ in 0..80 {
        abandon_a_batch(&mut client);
    }
    // All 20,000 leases would take over 1.5 MB of the journal, and over 6 MB of memory.
    wait_until("the journal, the memory and the index follow the live leases", || {
        abandon_a_batch(&mut client);
        let files = files_ending_in("marker", server.dir());
        let bytes: u64 = files.iter().flat_map(fs::metadata).map(|file| file.len()).sum();
        bytes < 1_000_000
            && client.info_int("used_memory") < memory_at_first + 5_000_000
            && (1..4_000).contains(&client.info_int("semaphore_indexed_leases"))
    });
    wait_until("the index is empty", || client.info_int("semaphore_indexed_leases") == 0);
}

#[test]
fn long_leases_that_lapse_on_ascending_names_leave_nothing_in_memory_or_the_journal() {
    assert_lapsed_leases_leave_nothing(10);
}

#[test]
fn an_inboxs_leases_that_lapse_on_ascending_names_leave_nothing_in_memory() {
    assert_lapsed_leases_leave_nothing(LONG);
}

#[test]
fn thousands_of_lapsed_weights_or_group_members_make_room_at_the_first_call() {
    for (weight, options) in [(2, ""), (1, "GROUP a GROUPLIMIT 9300"), (2, "GROUP a")] {
        for is_in_transaction in [false, true] {
            let server = Server::with(&[LONG_GRACE]);
            let mut client = server.connect();
            let limit = 9_300 * weight;
            let ask = |permits: i64, ttl: i64| {
                format!("SEM.ACQUIRE {NAME} LIMIT {limit} PERMITS {permits} TTL {ttl} {options}")
            };
            let ttls = (0..9_300).map(|index| if index < 300 { ORDINARY } else { 300 });
            transaction(&mut client, ttls.map(|ttl| ask(weight, ttl)));

            // The leases lapse while the server sleeps, so no timer purges them before the call.
            let (sleep, rest) = ("DEBUG SLEEP 0.31".to_owned(), ask(9_000 * weight, ORDINARY));
            let replies = match is_in_transaction {
                true => transaction(&mut client, [sleep, rest]),
                false => client.pipeline([sleep, rest]),
            };
            assert!(!replies[1].is_nil(), "refused: PERMITS {weight} {options}");
            assert_eq!(replies[1]["used"], limit);
            assert_eq!(status(&mut client)["holders"], 301);
        }
    }
}

#[test]
fn long_leases_that_are_ended_in_the_grace_period_of_a_crash_stay_ended() {
    for (crowd, ending) in [
        (Crowd::OnOneName, "SEM.RESET crowd"),
        (Crowd::OnOneName, "FLUSHALL"),
        (Crowd::OnANameEach, "FLUSHALL"),
    ] {
        for stops_within_grace in [true, false] {
            let mut server = Server::with(&[LONG_GRACE]);
            crowd.persist(&mut server.connect(), 12_000);
            let mut client = crash(&mut server);
            client.ok(ending);
            if !stops_within_grace {
                client.ok("SEM.ENDGRACE");
            }
            let mut client = stop_and_start(&mut server, "SAVE");
            client.ok("SEM.ENDGRACE");
            assert_eq!(client.info_int("semaphore_long_leases"), 0, "{crowd:?}: {ending}");
            for owner in [0, 11_999] {
                let grant = client.ok(format!("SEM.ACQUIRE {} LIMIT 2", crowd.name(owner)));
                assert!(!grant.is_nil() && !crowd.holds(&mut client, owner), "{crowd:?}: {ending}");
            }
        }
    }
}

#[test]
fn a_long_lease_that_another_program_removes_from_a_crowd_does_not_come_back_after_a_crash() {
    for (crowd, removal) in [
        (Crowd::OnOneName, "ZREM crowd:owners 9999"),
        (Crowd::OnANameEach, "ZREM order:00009999:owners 9999"),
        (Crowd::OnANameEach, "DEL order:00009999:owners"),
    ] {
        let mut server = Server::with(&[LONG_GRACE]);
        let mut client = server.connect();
        crowd.persist(&mut client, 20_001);
        assert_eq!(client.ok(removal), 1);
        wait_for_long_leases(&mut client, 20_000);
        let mut client = crash(&mut server);
        let held = [9_998, 9_999, 10_000].map(|owner| crowd.holds(&mut client, owner));
        assert_eq!(held, [true, false, true], "{removal}");
    }
}

/// The module polls the keys of a few long leases, and goes by keyspace events once there are many.
#[test]
fn a_removal_is_noticed_though_it_comes_just_as_the_long_leases_become_a_crowd() {
    let server = Server::with(&[LONG_GRACE]);
    let mut client = server.connect();
    // Once this lease is confirmed, the start's own look at every key is over.
    persist(&mut client);
    let removal = "DEL order:00000007:owners".to_owned();
    transaction(&mut client, Crowd::OnANameEach.calls(2_000).chain([removal]));
    wait_for_long_leases(&mut client, 2_000);
}

#[test]
fn no_read_is_wrong_while_the_long_leases_of_a_crash_are_being_restored() {
    let (crowd, mut server) = (Crowd::OnANameEach, Server::with(&[LONG_GRACE]));
    let grants = crowd.persist(&mut server.connect(), 50_000);
    let mut client = crash(&mut server);
    // The restore goes up the names, so these reads meet it from the other end. Each name gets one
    // read, since the first restores it.
    for owner in (1..50_000).rev().step_by(50) {
        let token = grants[owner as usize]["token"].int();
        assert_eq!(client.ok(format!("SEM.CHECK {} {owner} {token}", crowd.name(owner))), 1);
        let status = client.ok(format!("SEM.STATUS {}", crowd.name(owner - 1)));
        assert!(status["holders"] == 1 && status["used"] == 1, "{status:?}");
    }
    wait_until("every name has its three keys", || client.ok("DBSIZE") == 150_000);
}

#[test]
fn a_server_that_long_leases_fill_comes_to_rest_and_forgets_none() {
    /// The module restores evicted leases once a second, so this has room for two rounds.
    const QUIET_MS: i64 = 2_500;
    let (crowd, server) = (Crowd::OnANameEach, Server::with(&[LONG_GRACE]));
    let mut client = server.connect();
    crowd.persist(&mut client, 3_000);
    // The buffers of that connection would make room as they shrink.
    drop(client);
    let mut client = server.connect();
    wait_until("it is closed", || client.info_int("connected_clients") == 1);
    let too_little = client.info_int("used_memory") - 400_000;
    client.ok(format!("CONFIG SET maxmemory-policy allkeys-lru maxmemory {too_little}"));

    // Only a restore writes. Evictions would be a poor measure, since Redis 8 takes a minute to find
    // the last keys of a table that it has nearly emptied.
    let (mut writes, mut since_ms) = (0, client.now_ms());
    wait_until("the restores stop", || {
        let now_ms = client.now_ms();
        let count = client.info_int("rdb_changes_since_last_save");
        if count != writes {
            (writes, since_ms) = (count, now_ms);
        }
        now_ms - since_ms >= QUIET_MS
    });
    assert!(client.info_int("evicted_keys") > 0);
    client.ok("CONFIG SET maxmemory 0");
    wait_until("every name is restored", || client.ok("KEYS *:owners").list().len() == 3_000);
    assert!((0..3_000).all(|owner| crowd.holds(&mut client, owner)));
}
