//! Confirmed leases on a lone server: calls that can't block, and a crash under `semaphore.confirm all`.

use std::io::ErrorKind::{PermissionDenied, StorageFull};

use redis_semaphore_core::{
    Acquire, Change, Command, Error, EventKind, Reason, Reply, Request, Tagged, Ttl, Update,
};

use crate::server::{
    GRACE_MS, Server, Shorthands, acquire, brief, lease, name, refresh, release, request, resize,
    usual_start,
};

const SHORT_MS: i64 = GRACE_MS / 2;
const LISTENER: u64 = 1;

fn confirming_all() -> Server {
    let mut start = usual_start();
    start.settings.confirms_all = true;
    Server::with(start)
}

fn grace(server: &mut Server) -> Option<Reason> {
    server.info().pause.map(|pause| pause.reason)
}

fn used(server: &mut Server, text: &str) -> i64 {
    server.query(brief(&name(text))).used
}

fn events(server: &mut Server) -> Vec<EventKind> {
    let listen = Command::Listen { inbox: [1].into(), most: 100, block_ms: None };
    let Some(Ok(Reply::Events(events))) = server.command(LISTENER, &listen) else { panic!() };
    events.into_iter().map(|event| event.kind).collect()
}

fn through_inbox(owner: &str, change: Change, tag: i64) -> Command {
    let inbox = Some(Tagged { inbox: [1][..].into(), tag });
    Command::Update(Update { lease: lease(&name("s"), owner), change, inbox })
}

#[test]
fn a_crash_at_any_moment_needs_no_grace_period_and_loses_no_lease() {
    let mut server = confirming_all();
    for (crashes, wait_ms) in [0, 0, 1, 500, 3000].into_iter().enumerate() {
        server.take(&name("s"), &crashes.to_string(), &request(9, SHORT_MS));
        server.wait(wait_ms);
        server.host.disk.power_cut();
        server.restart();
        assert_eq!((grace(&mut server), used(&mut server, "s")), (None, crashes as i64 + 1));
    }
}

#[test]
fn turning_it_on_takes_in_the_leases_that_were_answered_before() {
    let mut server = Server::new();
    server.take(&name("s"), "earlier", &request(9, SHORT_MS));
    server.set_confirms_all(true);
    assert!(!server.info().has_every_lease);
    server.wait(300);
    assert!(server.info().has_every_lease);
    server.restart();
    assert_eq!((grace(&mut server), used(&mut server, "s")), (None, 1));

    // That run had the setting from redis.conf again.
    server.take(&name("s"), "later", &request(9, SHORT_MS));
    server.restart();
    assert_eq!(grace(&mut server), Some(Reason::Restart));
}

#[test]
fn it_goes_on_confirming_until_the_disk_knows_that_it_was_turned_off() {
    let mut server = confirming_all();
    server.settle();
    server.disk_is_stalled = true;
    server.set_confirms_all(false);
    let call = Command::Acquire(acquire(&name("s"), "a", &request(9, SHORT_MS)));
    assert_eq!(server.command_as(1, false, &call), Some(Err(Error::CannotWait)));
    server.disk_is_stalled = false;
    server.wait(200);
    assert!(matches!(server.command_as(1, false, &call), Some(Ok(Reply::Granted(_)))));
    server.host.disk.power_cut();
    server.restart();
    assert_eq!(grace(&mut server), Some(Reason::Restart));
}

#[test]
fn any_doubt_about_the_journal_brings_the_grace_period_back() {
    let doubts: [fn(&mut Server); 4] = [
        |server| server.host.disk.put("/dir/semaphore-restore.marker", b""),
        |server| server.host.disk.folder().files.values_mut().for_each(|it| _ = it.bytes.pop()),
        |server| server.start.identity.port += 1,
        |server| {
            let path = server.host.disk.journals().pop().unwrap();
            let copy = server.host.disk.folder().files[&path].bytes.clone();
            server.host.disk.put(path.to_str().unwrap(), &copy);
        },
    ];
    for (number, doubt) in doubts.into_iter().enumerate() {
        let mut server = confirming_all();
        server.take(&name("s"), "holder", &request(9, SHORT_MS));
        doubt(&mut server);
        server.restart();
        assert_eq!(grace(&mut server), Some(Reason::Restart), "{number}");
        // The leases that it may have lost are still missing after another crash.
        server.wait(1000);
        server.restart();
        assert_eq!(grace(&mut server), Some(Reason::Restart), "{number}");
    }
}

#[test]
fn a_journal_that_claims_every_lease_answers_none_that_it_cannot_record() {
    for failure in [PermissionDenied, StorageFull] {
        let mut server = confirming_all();
        server.settle();
        server.host.disk.folder().refuses_writes = Some(failure);
        let call = Command::Acquire(acquire(&name("s"), "a", &request(9, SHORT_MS)));
        assert_eq!(server.call(&call), Err(Error::Unconfirmed));
        assert_eq!(server.call(&call), Err(Error::JournalFailed));
        server.host.disk.folder().refuses_writes = None;
        server.wait(2000);
        server.take(&name("s"), "b", &request(9, SHORT_MS));
        server.restart();
        assert_eq!((grace(&mut server), used(&mut server, "s")), (None, 1));
    }
}

#[test]
fn what_must_be_confirmed_and_cannot_wait_is_refused_and_changes_nothing() {
    let (mut server, s) = (Server::new(), name("s"));
    server.take(&s, "short", &request(9, SHORT_MS));
    server.take(&s, "long", &Request { permits: Some(2), ..request(9, -1) });
    server.take(&s, "grown", &request(9, SHORT_MS));
    server.call(&resize(lease(&s, "grown"), 3)).unwrap();
    server.wait(10);
    let before = server.status(&s);
    for call in [
        Command::Acquire(acquire(&s, "new", &request(9, GRACE_MS + 1))),
        refresh(lease(&s, "short"), Some(Ttl::Persist)),
        refresh(lease(&s, "long"), None),
        refresh(lease(&s, "grown"), None),
        resize(lease(&s, "short"), 2),
        resize(lease(&s, "grown"), 3),
        resize(lease(&s, "grown"), 2),
    ] {
        assert_eq!(server.command_as(1, false, &call), Some(Err(Error::CannotWait)), "{call:?}");
    }
    assert_eq!(server.status(&s), before);

    for call in [
        refresh(lease(&s, "short"), None),
        refresh(lease(&s, "nobody"), Some(Ttl::Persist)),
        resize(lease(&s, "long"), 1),
        refresh(lease(&s, "long"), Some(Ttl::Millis(SHORT_MS))),
        release(lease(&s, "grown")),
    ] {
        assert!(matches!(server.command_as(1, false, &call), Some(Ok(_))), "{call:?}");
    }
}

#[test]
fn updates_through_an_inbox_share_a_wait_and_each_gets_its_tag_back() {
    let mut server = Server::new();
    ["a", "b", "c"].iter().for_each(|owner| _ = server.take(&name("s"), owner, &request(9, -1)));
    events(&mut server);
    let calls = [("a", Change::Refresh(None)), ("b", Change::Resize(2)), ("c", Change::Release)];
    for (tag, (owner, change)) in (1..).zip(calls) {
        let call = through_inbox(owner, change, tag);
        assert_eq!(server.command_as(2, false, &call), Some(Ok(Reply::Waiting)));
    }
    assert_eq!(events(&mut server), []);
    server.settle();
    let mut confirmed = events(&mut server);
    confirmed.sort_by_key(EventKind::tag);
    let expected =
        [(1, -1), (2, 2), (3, 1)].map(|(tag, reply)| EventKind::Confirmed { tag, reply });
    assert_eq!(confirmed, expected);
}

#[test]
fn an_update_that_is_never_confirmed_says_so_in_its_inbox() {
    let mut server = Server::new();
    server.take(&name("s"), "a", &request(9, -1));
    events(&mut server);
    server.disk_is_stalled = true;
    server.command(2, &through_inbox("a", Change::Refresh(None), 7));
    server.wait(3100);
    assert_eq!(events(&mut server), [EventKind::Unconfirmed { tag: 7, error: Error::Unconfirmed }]);
}

#[test]
fn a_shrink_does_not_vouch_for_a_growth_that_was_never_confirmed() {
    let mut server = Server::new();
    server.take(&name("s"), "a", &request(10, SHORT_MS));
    events(&mut server);
    server.disk_is_stalled = true;
    server.command(2, &through_inbox("a", Change::Resize(10), 1));
    server.command(2, &through_inbox("a", Change::Resize(9), 2));
    server.wait(3100);
    let expected = [1, 2].map(|tag| EventKind::Unconfirmed { tag, error: Error::Unconfirmed });
    assert_eq!(events(&mut server), expected);
}

#[test]
fn a_grant_that_was_not_delivered_stays_once_its_owner_has_refreshed_it() {
    for (is_refreshed, left) in [(true, 1), (false, 0)] {
        let (mut server, s) = (Server::new(), name("s"));
        events(&mut server);
        let inbox = Some([1][..].into());
        let call = Acquire { inbox, ..acquire(&s, "a", &request(1, 2 * GRACE_MS)) };
        assert_eq!(server.command(2, &Command::Acquire(call)), Some(Ok(Reply::Waiting)));
        server.wait(10);
        if is_refreshed {
            assert!(matches!(server.call(&refresh(lease(&s, "a"), None)), Ok(Reply::Integer(_))));
        }
        server.disconnect(LISTENER);
        server.settle();
        assert_eq!(used(&mut server, "s"), left);
    }
}

#[test]
fn only_an_update_that_must_wait_needs_its_inbox_to_be_open() {
    let mut server = Server::new();
    server.take(&name("s"), "short", &request(9, SHORT_MS));
    server.take(&name("s"), "long", &request(9, -1));
    for change in [Change::Refresh(None), Change::Resize(1), Change::Release] {
        assert_eq!(server.call(&through_inbox("long", change, 0)), Err(Error::NoInbox));
        assert!(matches!(server.call(&through_inbox("short", change, 0)), Ok(Reply::Integer(1..))));
    }
    assert_eq!(used(&mut server, "s"), 1);
}

#[test]
fn long_leases_are_restored_at_once_though_the_server_refuses_other_writes() {
    let mut server = Server::new();
    server.take(&name("a lapsed one"), "holder", &request(1, GRACE_MS + 1));
    server.take(&name("s"), "holder", &request(1, -1));
    server.host.pass(2 * GRACE_MS * 1000);
    server.host.refuses_writes = true;
    server.restart();
    server.wait(10);
    assert!(server.host.keyspace.borrow().contains_key(&name("s")));
}
