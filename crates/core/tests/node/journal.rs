//! What a node makes of its journal: no long lease is forgotten, no ended one comes back, and a stop is
//! believed only with proof.

use std::collections::BTreeMap;
use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem, StorageFull};

use proptest::prelude::*;
use proptest::sample::select;
use redis_semaphore_core::{
    BATCH, Command, Error, Event, Key, Name, Reason, Reply, Request, Store, Ttl,
};
use redis_semaphore_memory::MemoryHost;

use crate::server::{
    GRACE_MS, Server, Shorthands, acquire, brief, lease, name, refresh, release, request, seeded,
    usual_start,
};

const CROWD: usize = 12_000;

fn persist(server: &mut Server, text: &str, owner: &str) {
    server.take(&name(text), owner, &request(1 << 40, -1));
}

fn holders(server: &mut Server, text: &str) -> i64 {
    server.query(brief(&name(text))).holders
}

fn grace(server: &mut Server) -> Option<Reason> {
    server.info().pause.map(|pause| pause.reason)
}

fn restart_cleanly(server: &mut Server) {
    server.save();
    server.shut_down();
    server.restart();
}

/// A server in the same folder, on this port.
fn neighbour(of: &Server, port: i64) -> Server {
    let (mut host, mut start) = (MemoryHost::default(), usual_start());
    (host.clock, host.disk) = (of.host.clock.clone(), of.host.disk.clone());
    start.identity.port = port;
    Server::start(host, start)
}

#[test]
fn a_clean_stop_is_believed_only_once_even_if_the_folder_takes_no_new_file() {
    let mut server = Server::new();
    server.shut_down();
    server.host.disk.folder().refuses_files = Some(PermissionDenied);
    server.restart();
    assert_eq!(grace(&mut server), None);
    server.take(&name("s"), "holder", &request(1, GRACE_MS));
    server.host.disk.folder().refuses_files = None;
    server.restart();
    assert_eq!(grace(&mut server), Some(Reason::Restart));
}

#[test]
fn a_start_that_can_leave_no_trace_believes_neither_a_clean_stop_nor_an_empty_folder() {
    for has_stop in [true, false] {
        let mut server = Server::new();
        server.shut_down();
        let mut folder = server.host.disk.folder();
        folder.files.retain(|_, _| has_stop);
        (folder.refuses_files, folder.refuses_writes) =
            (Some(ReadOnlyFilesystem), Some(ReadOnlyFilesystem));
        drop(folder);
        for _ in 0..2 {
            server.restart();
            assert_eq!(grace(&mut server), Some(Reason::UnknownStart));
            server.wait(GRACE_MS + 1);
            persist(&mut server, "s", "holder");
        }
    }
}

#[test]
fn servers_that_share_a_folder_and_crash_together_each_keep_their_own() {
    for differs_in_port in [true, false] {
        let mut first = Server::new();
        let mut second = neighbour(&first, 6380);
        if !differs_in_port {
            second.shut_down();
            second.start.identity.port = 6379;
            second.start.identity.listens_at = "127.0.0.2".into();
            second.restart();
        }
        persist(&mut first, "of-first", "holder");
        for _ in 0..2 {
            first.host.disk.process_ends();
            second.restart();
            second.wait(2 * GRACE_MS);
            assert_eq!(holders(&mut second, "of-first"), 0);
            persist(&mut second, "of-second", "holder");
            second.host.disk.process_ends();
            first.restart();
            first.wait(2 * GRACE_MS);
            assert_eq!([holders(&mut first, "of-first"), holders(&mut first, "of-second")], [1, 0]);
        }
    }
}

#[test]
fn a_server_that_changes_its_port_keeps_its_leases_and_leaves_no_pile_of_files() {
    let mut server = Server::new();
    persist(&mut server, "kept", "holder");
    persist(&mut server, "released", "holder");
    for port in 7000..7006 {
        server.start.identity.port = port;
        server.restart();
        assert_eq!((grace(&mut server), holders(&mut server, "kept")), (Some(Reason::Restart), 1));
        let ended = server.call(&release(lease(&name("released"), "holder")));
        assert_eq!(ended, Ok((port == 7000).into()));
        server.wait(GRACE_MS + 200);
        assert!(server.host.disk.journals().len() <= 2);
    }
}

#[test]
fn a_server_that_returns_to_its_old_port_believes_no_old_stop() {
    let mut server = Server::new();
    server.shut_down();
    server.start.identity.port = 7000;
    server.restart();
    assert_eq!(grace(&mut server), None);
    persist(&mut server, "s", "holder");
    server.start.identity.port = 6379;
    server.restart();
    assert_eq!((grace(&mut server), holders(&mut server, "s")), (Some(Reason::Restart), 1));
}

#[test]
fn a_newcomer_in_the_folder_leaves_a_crashed_neighbour_its_leases() {
    let mut crashed = Server::new();
    persist(&mut crashed, "s", "holder");
    crashed.host.disk.process_ends();
    let mut newcomer = neighbour(&crashed, 6380);
    newcomer.wait(2 * GRACE_MS);
    crashed.restart();
    assert_eq!((grace(&mut crashed), holders(&mut crashed, "s")), (Some(Reason::Restart), 1));
}

/// So many long leases that the journal is rewritten when they end. They are on names of their own, and
/// `s` has more than a batch.
fn with_a_crowd() -> Server {
    let mut server = Server::new();
    server.checks_invariants = false;
    (0..CROWD).for_each(|number| persist(&mut server, &number.to_string(), "holder"));
    (0..3 * BATCH).for_each(|number| persist(&mut server, "s", &number.to_string()));
    server.wait(100);
    server
}

#[test]
fn what_ends_in_the_grace_period_of_a_crash_stays_ended() {
    for ending in ["reset", "flush"] {
        for has_snapshot in [true, false] {
            let mut server = with_a_crowd();
            if has_snapshot {
                server.save();
            }
            server.restart();
            server.checks_invariants = false;
            match ending {
                "reset" => assert_eq!(
                    server.call(&Command::Reset(name("s"))),
                    Ok(Reply::Integer(3 * BATCH as i64))
                ),
                _ => server.flush(),
            }
            restart_cleanly(&mut server);
            server.checks_invariants = false;
            let others = i64::from(ending == "reset");
            assert_eq!(
                [holders(&mut server, "s"), holders(&mut server, "77")],
                [0, others],
                "{ending}"
            );
        }
    }
}

#[test]
fn what_another_program_removes_beside_a_crowd_stays_ended_even_in_an_older_snapshot() {
    let mut server = with_a_crowd();
    server.save();
    server.meddle(&name("s"), |keys| keys.remove_owner(b"500"));
    server.meddle(&name("9999"), |keys| keys.delete(Key::Owners));
    server.settle();
    for _ in 0..2 {
        server.restart();
        server.checks_invariants = false;
        assert_eq!(
            [holders(&mut server, "s"), holders(&mut server, "9999")],
            [3 * BATCH as i64 - 1, 0]
        );
        server.settle();
    }
}

#[test]
fn no_read_is_wrong_and_no_turn_is_long_while_a_crowd_is_restored() {
    let mut server = with_a_crowd();
    server.restart();
    server.checks_invariants = false;
    let check = |text, owner| Command::Check(lease(&name(text), owner));
    assert_eq!(server.command_as(1, false, &check("9999", "holder")), Some(Ok(true.into())));
    assert_eq!(server.command_as(1, false, &check("s", "99")), Some(Err(Error::CatchingUp)));
    let (outcome, work) = server.work_of(|server| server.command(1, &check("s", "99")));
    assert!(outcome.is_none() && work < 10 * BATCH, "{work}");
    assert_eq!(holders(&mut server, "s"), 3 * BATCH as i64);
    assert_eq!(server.replies, [(1, Ok(true.into()))]);
}

#[test]
fn a_restored_lease_takes_its_slot_back_from_an_older_snapshots_holder() {
    let (mut server, s) = (Server::new(), name("s"));
    let slotted = |ttl_ms| Request { slot: true, ..request(9, ttl_ms) };
    server.take(&s, "earlier", &slotted(GRACE_MS));
    server.save();
    server.call(&release(lease(&s, "earlier"))).unwrap();
    server.take(&s, "later", &slotted(-1));
    server.restart();
    server.call(&Command::EndGrace).unwrap();
    assert_eq!(server.take(&s, "next", &slotted(9)).slots, Some([1].into()));
    assert_eq!(holders(&mut server, "s"), 2);
}

#[test]
fn any_flipped_bit_costs_at_most_one_lease_and_is_reported() {
    let mut original = Server::new();
    (0..4).for_each(|number| persist(&mut original, "s", &number.to_string()));
    original.save();
    original.shut_down();
    let [path] = &original.host.disk.journals()[..] else { panic!("not one file") };
    let length = original.host.disk.folder().files[path].bytes.len();
    for bit in 0..8 * length {
        let flip = || {
            original.host.disk.folder().files.get_mut(path).unwrap().bytes[bit / 8] ^=
                1 << (bit % 8)
        };
        flip();
        let mut server = original.after_losing_everything_but_the_disk();
        flip();
        assert!(holders(&mut server, "s") >= 3, "bit {bit}");
        assert_eq!(
            (grace(&mut server), server.info().damaged_journals),
            (Some(Reason::Restart), 1)
        );
        assert!(server.log.iter().any(|line| line.contains("is damaged or in a newer format")));
        server.settle();
        assert!(server.host.disk.folder().files.contains_key(&path.with_extension("damaged")));
    }
}

#[test]
fn a_stalled_disk_holds_up_only_the_calls_on_long_leases() {
    let (mut server, s) = (Server::new(), name("s"));
    server.disk_is_stalled = true;
    assert!(
        server.command(1, &Command::Acquire(acquire(&s, "ordinary", &request(9, 9)))).is_some()
    );
    assert_eq!(
        server.call(&Command::Acquire(acquire(&s, "long", &request(9, -1)))),
        Err(Error::Unconfirmed)
    );
    server.disk_is_stalled = false;
    persist(&mut server, "s", "long");
    server.disk_is_stalled = true;
    assert_eq!(server.call(&release(lease(&s, "long"))), Ok(true.into()));
}

#[test]
fn a_full_disk_leaves_no_pile_of_files_and_a_deleted_journal_is_made_again() {
    let mut server = Server::new();
    persist(&mut server, "s", "first");
    server.host.disk.folder().refuses_writes = Some(StorageFull);
    let second = Command::Acquire(acquire(&name("s"), "second", &request(9, -1)));
    assert_eq!(server.call(&second), Err(Error::Unconfirmed));
    assert_eq!(server.call(&second), Err(Error::JournalFailed));
    server.wait(20_000);
    assert_eq!(server.host.disk.journals().len(), 1);

    server.host.disk.folder().refuses_writes = None;
    server.wait(1_200);
    server.host.disk.folder().files.clear();
    persist(&mut server, "s", "third");
    server.host.disk.power_cut();
    server.restart();
    assert_eq!(holders(&mut server, "s"), 2);
}

#[test]
fn crash_after_crash_is_followed_by_the_longest_grace_period_that_was_in_force() {
    let mut longer = usual_start();
    longer.settings.failover_grace_ms = Some(3 * GRACE_MS);
    let mut server = Server::with(longer);
    server.start = usual_start();
    for _ in 0..2 {
        server.restart();
        server.wait(2 * GRACE_MS);
        assert_eq!(grace(&mut server), Some(Reason::Restart));
    }
}

#[test]
fn the_end_of_an_owners_earlier_lease_never_ends_its_later_one() {
    let (mut server, s) = (Server::new(), name("s"));
    persist(&mut server, "s", "x");
    server.save();
    server.call(&release(lease(&s, "x"))).unwrap();
    persist(&mut server, "s", "x");
    // The first of these runs dies before it has copied any lease to its own file.
    server.host.open_us = 10_000;
    server.restart();
    server.restart();
    server.host.open_us = 0;
    server.wait(1_000);
    assert_eq!(holders(&mut server, "s"), 1);
}

#[test]
fn a_lease_whose_keys_were_away_for_a_while_lasts_through_a_clean_restart() {
    let (mut server, s) = (Server::new(), name("s"));
    server.take(&s, "x", &request(1, GRACE_MS + 1_000));
    let keys = server.host.keyspace.take();
    server.wait(2_000);
    server.host.keyspace.replace(keys);
    server.save();
    server.shut_down();
    server.restart();
    server.wait(1_000);
    assert_eq!(holders(&mut server, "s"), 1);
}

#[test]
fn after_a_crash_the_keys_decide_where_they_lack_nothing() {
    let (mut server, s) = (Server::new(), name("s"));
    persist(&mut server, "s", "x");
    server.save();
    server.restart();
    server.meddle(&s, |keys| keys.remove_owner(b"x"));
    server.wait(1_000);
    assert_eq!(holders(&mut server, "s"), 0);
}

#[test]
fn an_evicted_lease_returns_by_itself_once_there_is_memory_for_it() {
    let (mut server, s) = (Server::new(), name("s"));
    persist(&mut server, "s", "x");
    for _ in 0..2 {
        server.evict(&s, Key::Owners);
        server.wait(2_000);
    }
    assert!(server.host.keys(&s).keys.owners.is_empty());
    server.host.has_spare_memory = true;
    server.wait(200);
    assert_eq!(server.host.keys(&s).keys.owners.len(), 1);
}

#[test]
fn a_read_that_waits_for_a_restore_is_answered_though_the_server_refuses_writes() {
    let mut server = Server::new();
    server.checks_invariants = false;
    (0..600).for_each(|owner| _ = persist_among_many(&mut server, owner));
    server.host.refuses_writes = true;
    server.restart();
    assert_eq!(holders(&mut server, "s"), 600);
}

fn persist_among_many(server: &mut Server, owner: usize) -> i64 {
    server.take(&name("s"), &owner.to_string(), &request(1_000, -1)).token
}

#[test]
fn the_journal_is_compacted_however_often_its_leases_must_be_checked() {
    let mut server = Server::new();
    server.checks_invariants = false;
    (0..500).for_each(|owner| _ = persist_among_many(&mut server, owner));
    server.host.open_us = 100;
    server.restart();
    for _ in 0..500 {
        server.event(Event::DatabasesSwapped);
        server.host.pass(10_000);
        server.turn();
    }
    assert_eq!(server.host.disk.journals().len(), 1);
}

#[derive(Clone, Debug)]
enum Step {
    Acquire,
    Refresh(Ttl),
    Release,
    Reset,
    Zrem,
    Evict(Key),
    JumpClock,
    Wait(i64),
    Disk(&'static str),
    Save,
    Restart(&'static str),
}

fn step() -> impl Strategy<Value = (Step, Name, &'static str)> {
    let step = prop_oneof![
        8 => Just(Step::Acquire),
        2 => select(&[Ttl::Persist, Ttl::Millis(20)][..]).prop_map(Step::Refresh),
        3 => Just(Step::Release),
        2 => select(vec![Step::Reset, Step::Zrem, Step::JumpClock]),
        1 => select(&Key::ALL[..]).prop_map(Step::Evict),
        3 => select(&[1, 150, 1_200, 3_100][..]).prop_map(Step::Wait),
        3 => select(&["stalls", "fills", "works", "works"][..]).prop_map(Step::Disk),
        1 => Just(Step::Save),
        3 => select(&["crash", "power cut", "stop"][..]).prop_map(Step::Restart),
    ];
    (step, select(&["s", "t"][..]).prop_map(name), select(&["a", "b", "c"][..]))
}

/// What the callers have been told of each `PERSIST` lease: that it is held, or that it has ended and the
/// journal was working. They know nothing for sure of the others.
type Beliefs = BTreeMap<(Name, &'static str), bool>;

fn apply(
    server: &mut Server,
    beliefs: &mut Beliefs,
    (step, name, owner): (Step, Name, &'static str),
) {
    let is_sound = |server: &mut Server| {
        let is_full = server.host.disk.folder().refuses_writes.is_some();
        !is_full && !server.disk_is_stalled && server.info().journal_works
    };
    let id = (name.clone(), owner);
    let mut call = |server: &mut Server, command, ends: bool| {
        beliefs.remove(&id);
        let was_sound = is_sound(server);
        let outcome = server.call(&command);
        server.settle();
        match outcome {
            Ok(Reply::Granted(_) | Reply::Integer(-1)) => _ = beliefs.insert(id.clone(), true),
            Ok(Reply::Integer(1)) if ends && was_sound => _ = beliefs.insert(id.clone(), false),
            _ => {}
        }
    };
    match step {
        Step::Acquire => {
            server.call(&Command::EndGrace).unwrap();
            call(server, Command::Acquire(acquire(&name, owner, &request(9, -1))), false);
        }
        Step::Refresh(ttl) => call(server, refresh(lease(&name, owner), Some(ttl)), false),
        Step::Release => {
            let is_persistent = server
                .lease(&name, owner.as_bytes())
                .is_some_and(|it| it.details.ttl == Some(Ttl::Persist));
            call(server, release(lease(&name, owner)), is_persistent);
        }
        Step::Reset => {
            beliefs.retain(|(other, _), is_held| *other != name || !*is_held);
            server.call(&Command::Reset(name)).unwrap();
        }
        Step::Zrem => {
            beliefs.remove(&id);
            server.meddle(&name, |keys| keys.remove_owner(owner.as_bytes()));
        }
        Step::Evict(key) => server.evict(&name, key),
        Step::JumpClock => server.host.step_wall_clock(5_000_000),
        Step::Wait(ms) => server.wait(ms),
        Step::Disk(state) => {
            server.disk_is_stalled = state == "stalls";
            server.host.disk.folder().refuses_writes = (state == "fills").then_some(StorageFull);
            // A failure makes the journal begin a new file, which has the leases and not their ends.
            beliefs.retain(|_, is_held| *is_held || state != "fills");
        }
        Step::Save => {
            // A read restores what was evicted. A lease that is saved without its token is never ended.
            ["s", "t"].into_iter().for_each(|it| _ = server.status(&crate::server::name(it)));
            server.save();
        }
        Step::Restart(how) => {
            match how {
                "stop" => server.shut_down(),
                // An end is written before its reply, but synced only later.
                "power cut" => {
                    server.host.disk.power_cut();
                    beliefs.retain(|_, is_held| *is_held);
                }
                _ => {}
            }
            server.restart();
            assert!(how == "stop" || grace(server).is_some(), "a crash went unnoticed");
        }
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn through_any_faults_a_confirmed_lease_is_kept_and_a_released_one_is_not(steps in proptest::collection::vec(step(), 1..40)) {
        let (mut server, mut beliefs) = (Server::new(), Beliefs::new());
        server.turn_us = 2;
        for step in steps {
            let is_restart = matches!(step.0, Step::Restart(_));
            apply(&mut server, &mut beliefs, step);
            for ((name, owner), is_held) in beliefs.iter().filter(|_| is_restart) {
                prop_assert_eq!(server.lease(name, owner.as_bytes()).is_some(), *is_held, "{:?} {}", name, owner);
            }
        }
        for ((name, owner), is_held) in &beliefs {
            prop_assert_eq!(server.lease(name, owner.as_bytes()).is_some(), *is_held, "{:?} {}", name, owner);
        }
    }
}
