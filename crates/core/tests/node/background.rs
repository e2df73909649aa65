//! The work between commands keeps up with any load, and comes to rest when there is none. Time here is
//! simulated: opening a semaphore's keys takes 12 µs, about as in Redis.

use redis_semaphore_core::{
    Acquire, Command, Event, Key, Name, Reason, Reply, Request, Start, Store,
};

use crate::server::{
    GRACE_MS, Server, Shorthands, acquire, lease, name, request, usual_start, waiting,
};

fn numbered(number: u64) -> Name {
    name(&format!("order:{number:08}"))
}

/// The server's timers fire a millisecond after they are due, at the earliest.
fn with_real_pace() -> Server {
    let mut server = Server::new();
    server.host.open_us = 12;
    server.turn_us = 1_000;
    server.checks_invariants = false;
    server
}

/// Each semaphore has a holder, and a waiter on the connection with its number.
fn with_queues(count: u64, ttl_ms: i64) -> Server {
    let mut server = with_real_pace();
    server.host.open_us = 0;
    for number in 0..count {
        server.take(&numbered(number), "holder", &request(1, ttl_ms));
        server.command(number, &waiting(acquire(&numbered(number), "waiter", &request(1, 1000))));
    }
    server.host.open_us = 12;
    server
}

#[test]
fn leases_that_lapse_on_thousands_of_names_are_handed_on_at_tens_of_thousands_a_second() {
    let mut server = with_queues(2_000, 500);
    server.host.pass(500_000);
    let began_us = server.now_us();
    while server.info().counters.totals.handed_off < 2_000 {
        let turn_began_us = server.now_us();
        server.turn();
        assert!(server.now_us() - turn_began_us < 3_500, "a batch stalls the server");
    }
    assert!(server.now_us() - began_us < 100_000, "{} µs", server.now_us() - began_us);
    server.node.check_invariants();
}

#[test]
fn long_turns_of_the_clients_leave_the_wake_ups_their_share() {
    let mut server = with_queues(2_000, 500);
    server.turn_us = 24_000;
    server.wait(500 + 350);
    assert_eq!(server.info().counters.totals.handed_off, 2_000);
}

#[test]
fn idle_queues_are_looked_at_a_thousand_times_a_second_however_many_there_are() {
    let mut server = with_queues(10_000, GRACE_MS);
    server.wait(1_000);
    server.host.opened.take();
    server.host.written.take();
    server.wait(10_000);
    let looks = server.host.opened.take();
    assert!((5_000..=12_000).contains(&looks) && server.host.written.take().is_empty(), "{looks}");
    server.meddle(&numbered(9_999), |keys| keys.delete(Key::Owners));
    server.wait(10);
    assert!(matches!(server.replies[..], [(9_999, Ok(Reply::Granted(_)))]));
}

#[test]
fn leases_that_lapse_on_ascending_names_leave_nothing_even_with_no_time_between_commands() {
    let listen = Command::Listen { inbox: [1].into(), most: 1, block_ms: None };
    for kind in ["long", "bound", "inbox"] {
        let mut server = Server::new();
        server.checks_invariants = false;
        let ttl_ms = if kind == "long" { GRACE_MS + 1 } else { GRACE_MS };
        let request = Request { binds: kind == "bound", ..request(1, ttl_ms) };
        for number in 0..10_000 {
            server.command(1, &listen);
            let inbox = (kind == "inbox").then(|| [1][..].into());
            let call = Acquire { inbox, ..acquire(&numbered(number), "owner", &request) };
            assert!(!matches!(server.command(1, &Command::Acquire(call)), Some(Err(_))));
            server.host.pass(100_000);
            assert!(server.info().indexed_leases <= 302, "{kind}");
        }
        server.wait(GRACE_MS + 200);
        assert_eq!(server.info().indexed_leases, 0, "{kind}");
    }
}

#[test]
fn a_program_that_keeps_writing_beside_a_crowd_of_long_leases_takes_a_small_share_of_the_time() {
    let (mut server, s) = (with_real_pace(), name("s"));
    server.host.open_us = 2;
    for owner in 0..1_000 {
        server.take(&s, &owner.to_string(), &request(9_999, -1));
    }
    server.host.opened.take();
    let began_us = server.now_us();
    for _ in 0..500 {
        server.event(Event::KeyChanged(&s));
        server.turn();
    }
    let busy_us = server.host.opened.take() as i64 * server.host.open_us;
    assert!(busy_us * 8 < server.now_us() - began_us, "{busy_us} µs");
}

#[test]
fn queues_are_listed_over_many_turns_longest_wait_first() {
    let mut server = with_queues(5_000, GRACE_MS);
    server.host.pass(1_000);
    let senior =
        Acquire { seniority_ms: 5_000, ..acquire(&numbered(4_321), "senior", &request(1, 1)) };
    server.command(9_998, &waiting(senior));
    assert_eq!(server.command(9_999, &Command::Queues { most: 3_000, held_ms: None }), None);
    while server.replies.is_empty() {
        let began_us = server.now_us();
        server.turn();
        assert!(server.now_us() - began_us < 3_000);
    }
    let [(_, Ok(Reply::Queues(queues)))] = &server.replies[..] else { panic!("no list") };
    assert_eq!((queues.len(), &queues[0].name, queues[0].waiters), (3_000, &numbered(4_321), 2));
    assert!(queues.is_sorted_by_key(|queue| -queue.waited_ms));
}

/// The memory has room for half of the semaphores, and any write beyond that evicts another.
fn evict_the_excess(server: &mut Server) -> usize {
    let excess: Vec<_> = server.host.keyspace.borrow().keys().skip(50).cloned().collect();
    for name in &excess {
        Key::ALL.into_iter().for_each(|key| server.evict(name, key));
    }
    excess.len()
}

#[test]
fn a_server_whose_long_leases_overflow_its_memory_comes_to_rest_and_forgets_none() {
    let mut server = Server::new();
    for number in 0..100 {
        server.take(&numbered(number), "owner", &request(1, -1));
    }
    let mut evicted = Vec::new();
    for _ in 0..5 {
        evicted.push(evict_the_excess(&mut server));
        server.wait(1_200);
    }
    assert_eq!(evicted, [50, 50, 0, 0, 0]);
    assert_eq!(server.info().pause.unwrap().reason, Reason::Eviction);

    // The server evicts other data again, which makes room.
    server.event(Event::KeyEvicted(&[(name("cached"), Key::Hash)]));
    server.wait(200);
    assert_eq!(evict_the_excess(&mut server), 50);
    server.call(&Command::EndGrace).unwrap();
    for number in 0..100 {
        assert_eq!(
            server.call(&Command::Check(lease(&numbered(number), "owner"))),
            Ok(true.into())
        );
    }
}

#[test]
fn long_leases_that_came_by_replication_reach_the_journal_though_the_cluster_was_down_at_the_promotion()
 {
    let mut primary = Server::new();
    primary.take(&name("{s}"), "a", &request(1, -1));
    let mut server = Server::with(Start { is_cluster: true, ..usual_start() });
    server.wait(200);
    server.host.keyspace = primary.host.keyspace.clone();
    server.host.cluster_is_down = true;
    server.event(Event::Promoted { in_transaction: false });
    server.wait(500);
    assert_eq!(server.info().long_leases, 0);
    server.host.cluster_is_down = false;
    server.wait(500);
    assert_eq!(server.info().long_leases, 1);
}
