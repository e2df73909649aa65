//! More leases and waiters in one semaphore than one operation may work through.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use proptest::prelude::*;
use redis_semaphore_core::{
    Acquire, BATCH, Command, Key, Membership, Name, Reply, Request, StatusQuery, Store,
};

use crate::server::{
    Server, Shorthands, acquire, brief, lease, name, release, request, resize, seeded, set_limit,
    waiting,
};

const CROWD: i64 = 6 * BATCH as i64;
const ROOMY: i64 = 1 << 40;
static S: LazyLock<Name> = LazyLock::new(|| name("s"));

fn kinds(ttl_ms: i64) -> [Request; 4] {
    let plain = request(ROOMY, ttl_ms);
    let member = Some(Membership { id: [1].into(), limit: None, weight: 1, is_first: true }.into());
    [
        plain.clone(),
        Request { permits: Some(3), ..plain.clone() },
        Request { slot: true, ..plain.clone() },
        Request { group: member, ..plain },
    ]
}

fn fill(server: &mut Server, prefix: &str, count: i64, request: &Request) {
    for index in 0..count {
        server.take(&S, &format!("{prefix}{index}"), request);
    }
}

fn used(server: &mut Server) -> i64 {
    server.query(brief(&S)).used
}

/// A crowd of waiters behind a limit of 0, each on the connection with its number.
fn queue_up(request: &Request) -> Server {
    let mut server = Server::new();
    server.call(&set_limit(&S, 0)).unwrap();
    for index in 0..CROWD as u64 {
        assert_eq!(
            server.command(index, &waiting(acquire(&S, index.to_be_bytes(), request))),
            None
        );
    }
    server
}

#[test]
fn a_crowd_that_lapses_beside_one_live_lease_costs_one_batch() {
    for (brief, lasting) in kinds(10).into_iter().zip(kinds(1000)) {
        let mut server = Server::new();
        fill(&mut server, "brief", CROWD, &brief);
        let survivor = server.take(&S, "survivor", &lasting);
        server.wait(10);

        let (used, work) = server.work_of(used);
        assert!(used == lasting.permits() && work < 10, "{used}, {work}");
        let (grant, work) = server.work_of(|server| server.take(&S, "next", &lasting));
        assert_eq!(
            (grant.used, grant.slots),
            (2 * lasting.permits(), lasting.slot.then(|| [0].into()))
        );
        assert!(work < 2 * BATCH, "{work}");
        let kept = server.lease(&S, b"survivor").unwrap().details;
        assert_eq!((kept.token, kept.slots), (Some(survivor.token), survivor.slots));
        let keys = server.host.keys(&S);
        assert_eq!(keys.owner_count(), 2);
        assert!(Key::ALL.iter().all(|&key| keys.deadline(key) >= Some(grant.expires_at)));
    }
}

fn half_lapsed(brief: &Request, lasting: &Request) -> Server {
    let mut server = Server::new();
    fill(&mut server, "brief", CROWD, brief);
    fill(&mut server, "lasting", CROWD + 1, lasting);
    server.wait(10);
    server
}

#[test]
fn a_crowd_that_lapses_beside_a_live_crowd_is_purged_in_batches() {
    for (brief, lasting) in kinds(10).into_iter().zip(kinds(1000)) {
        let mut server = half_lapsed(&brief, &lasting);
        // This owner's lapsed lease is the last that a batch would reach.
        let full = Request { limit: Some((2 * CROWD + 1) * lasting.permits()), ..lasting.clone() };
        let (grant, work) = server.work_of(|server| server.take(&S, "brief999", &full));
        assert!(!grant.renewed && work < 10 * BATCH, "{work}");
        if lasting.permits() == 1 {
            assert_eq!(grant.used, CROWD + 2);
        }
        let purged = server.call(&Command::Cleanup(S.clone()));
        assert_eq!(purged, Ok(Reply::Integer(CROWD - BATCH as i64 - 1)));
        assert_eq!(server.take(&S, "next", &lasting).used, (CROWD + 3) * lasting.permits());
    }
}

#[test]
fn a_cleanup_beside_a_live_crowd_takes_turns_unless_it_cannot_block() {
    for (brief, lasting) in kinds(10).into_iter().zip(kinds(1000)) {
        for can_block in [true, false] {
            let mut server = half_lapsed(&brief, &lasting);
            let mut outcome = server.command_as(1, can_block, &Command::Cleanup(S.clone()));
            if can_block {
                let left = server.host.keys(&S).owner_count() - (CROWD + 1);
                assert!(outcome.is_none() && left >= CROWD - 2 * BATCH as i64, "{left}");
            }
            while outcome.is_none() {
                server.turn();
                outcome = server.replies.pop().map(|(_, outcome)| outcome);
            }
            assert_eq!(outcome, Some(Ok(Reply::Integer(CROWD))));
            assert_eq!(server.host.keys(&S).owner_count(), CROWD + 1);
        }
    }
}

#[test]
fn whatever_has_lapsed_a_call_that_fits_is_granted_and_no_step_is_long() {
    let weighted = |ttl_ms| kinds(ttl_ms)[1].clone();
    let grouped = |ttl_ms| kinds(ttl_ms)[3].clone();
    let exact = Request { limit: Some(3 * (CROWD + 2)), ..weighted(1000) };
    let member = Membership { id: [1].into(), limit: Some(CROWD + 2), weight: 1, is_first: true };
    let exact_in_group = Request { group: Some(member.into()), ..grouped(1000) };
    let cases: [(&dyn Fn(i64) -> Request, _); 2] = [(&weighted, exact), (&grouped, exact_in_group)];
    for (kind, exact) in cases {
        for can_block in [true, false] {
            let mut server = half_lapsed(&kind(10), &kind(1000));
            let last = Command::Acquire(acquire(&S, "last", &exact));
            let (mut outcome, work) =
                server.work_of(|server| server.command_as(1, can_block, &last));
            assert!(!can_block || work < 10 * BATCH, "{work}");
            while outcome.is_none() {
                assert!(server.work_of(Server::turn).1 < 20 * BATCH);
                outcome = server.replies.pop().map(|(_, outcome)| outcome);
            }
            assert!(matches!(outcome, Some(Ok(Reply::Granted(_)))), "{outcome:?}");
            assert_eq!(server.call(&Command::Acquire(acquire(&S, "over", &exact))), Ok(Reply::Nil));
        }
    }
}

#[test]
fn a_status_or_a_growth_beside_two_crowds_is_exact_and_waits_for_the_purge() {
    let mut server = half_lapsed(&kinds(10)[1], &kinds(1000)[1]);
    let (outcome, work) = server.work_of(|server| server.command(1, &Command::Status(brief(&S))));
    assert!(outcome.is_none() && work < 10, "{work}");
    server.settle();
    assert!(
        matches!(&server.replies[..], [(1, Ok(Reply::Status(it)))] if it.used == 3 * (CROWD + 1))
    );

    let mut server = half_lapsed(&kinds(10)[1], &kinds(1000)[1]);
    server.call(&set_limit(&S, 3 * (CROWD + 1) + 1)).unwrap();
    let growth = resize(lease(&S, "lasting0"), 4);
    assert_eq!(server.call(&growth), Ok(Reply::Integer(4)));
}

#[test]
fn a_raised_limit_lets_a_crowd_in_by_batches_and_in_order() {
    let mut server = queue_up(&request(1, 99));
    server.call(&set_limit(&S, ROOMY)).unwrap();
    assert_eq!(used(&mut server), BATCH as i64);
    let newcomer = Command::Acquire(acquire(&S, "newcomer", &request(1, 99)));
    assert_eq!(server.call(&newcomer), Ok(Reply::Nil));
    server.settle();
    assert!(server.replies.iter().map(|&(connection, _)| connection).eq(0..CROWD as u64));
}

#[test]
fn a_lowered_limit_turns_a_crowd_away_by_batches() {
    let mut server = queue_up(&kinds(1000)[1]);
    server.call(&set_limit(&S, 2)).unwrap();
    assert_eq!(server.info().waiters, CROWD as usize - BATCH);
    server.settle();
    assert_eq!((server.replies.len() as i64, server.info().waiters), (CROWD, 0));
}

#[test]
fn a_grant_among_a_crowd_does_no_more_work_than_among_a_few() {
    for request in kinds(1000) {
        let mut server = Server::new();
        fill(&mut server, "holder", CROWD, &request);
        let (_, work) = server.work_of(|server| server.take(&S, "next", &request));
        assert!(work < 15, "{work}");
    }
}

#[test]
fn a_lua_client_that_takes_a_removed_owners_place_frees_its_weight() {
    let mut server = Server::new();
    fill(&mut server, "holder", 40, &kinds(1000)[1]);
    let expiry = server.host.clock.get().unix_ms() + 1000;
    server.meddle(&S, |keys| {
        keys.remove_owner(b"holder7");
        keys.put_owner(b"lua", expiry);
        keys.put_token(keys.keys.token.unwrap() + 1);
    });
    assert_eq!(used(&mut server), 39 * 3 + 1);
    assert_eq!(server.take(&S, "next", &kinds(1000)[0]).used, 39 * 3 + 2);
}

#[test]
fn details_of_a_removed_crowd_do_not_pile_up() {
    for kept in [0, 3, BATCH as i64 + 50] {
        let mut server = Server::new();
        fill(&mut server, "holder", CROWD, &kinds(1000)[0]);
        server.meddle(&S, |keys| {
            (kept..CROWD).for_each(|index| keys.remove_owner(format!("holder{index}").as_bytes()));
        });
        server.call(&release(lease(&S, "nobody"))).unwrap();
        server.settle();
        assert_eq!(server.host.keys(&S).keys.details.len() as i64, kept);
    }
}

proptest! {
    #![proptest_config(seeded(2))]

    /// Enough slots for three levels of the tree.
    #[test]
    fn the_lowest_free_slot_is_found_among_thousands(releases in proptest::collection::vec(0..4200_i64, 200)) {
        let (mut server, slotted) = (Server::new(), kinds(1000)[2].clone());
        for slot in 0..4200 {
            prop_assert_eq!(server.take(&S, &slot.to_string(), &slotted).slots, Some([slot].into()));
        }
        for round in releases.chunks(10) {
            let freed: BTreeSet<_> = round.iter().copied().collect();
            for slot in &freed {
                prop_assert_eq!(server.call(&release(lease(&S, slot.to_string()))), Ok(true.into()));
            }
            for slot in freed {
                prop_assert_eq!(server.take(&S, &slot.to_string(), &slotted).slots, Some([slot].into()));
            }
        }
        prop_assert_eq!(server.take(&S, "last", &slotted).slots, Some([4200].into()));
    }
}

#[test]
fn a_removal_among_a_weighted_crowd_is_found_a_batch_at_a_time() {
    let (mut server, weighted) = (Server::new(), kinds(1000)[1].clone());
    fill(&mut server, "holder", CROWD, &weighted);
    for owner in ["holder7", "holder900", "holder1200"] {
        server.meddle(&S, |keys| keys.remove_owner(owner.as_bytes()));
    }
    let (used_at_first, work) = server.work_of(used);
    assert!(used_at_first >= 3 * (CROWD - 3) && work < 10, "{work}");
    // This owner comes back before the search need have reached its old details.
    let (_, work) = server.work_of(|server| server.take(&S, "holder1200", &weighted));
    assert!(work < 3 * BATCH, "{work}");
    server.meddle(&S, |keys| keys.remove_owner(b"holder8"));
    server.settle();
    assert_eq!(used(&mut server), 3 * (CROWD - 3));
    assert_eq!(server.host.keys(&S).keys.details.len() as i64, CROWD - 3);
}

#[test]
fn a_position_is_counted_among_the_first_ten_thousand_and_estimated_beyond() {
    let mut server = Server::new();
    server.checks_invariants = false;
    server.call(&set_limit(&S, 0)).unwrap();
    for index in 1..=30_000_u64 {
        let member =
            Membership { id: index.to_be_bytes().into(), limit: None, weight: 1, is_first: true };
        let request = Request { group: Some(member.into()), ..request(1, 99) };
        server.command(index, &waiting(acquire(&S, index.to_string(), &request)));
    }
    for position in [1, 10_000, 10_001, 20_000, 30_000] {
        let owner = Some(position.to_string().as_bytes().into());
        assert_eq!(
            server.query(StatusQuery { owner, ..brief(&S) }).owner.unwrap().position,
            Some(position)
        );
    }
}

#[test]
fn a_listen_gives_at_most_two_thousand_grants_however_many_names_each_has() {
    let mut server = Server::new();
    server.checks_invariants = false;
    let listen = Command::Listen { inbox: [1].into(), most: 10_000, block_ms: None };
    server.command(1, &listen);
    server.call(&set_limit(&name("0"), 0)).unwrap();
    for owner in 0..300 {
        let part = |index: i32| {
            acquire(&name(&index.to_string()), "", &request(ROOMY, 99)).parts.remove(0)
        };
        let parts = (0..16).map(part).collect();
        let wait = Acquire {
            parts,
            inbox: Some([1][..].into()),
            ..acquire(&S, owner.to_string(), &request(1, 1))
        };
        assert_eq!(server.call(&waiting(wait)), Ok(Reply::Waiting));
    }
    server.call(&set_limit(&name("0"), ROOMY)).unwrap();
    server.settle();
    for count in [125, 125, 50] {
        assert!(
            matches!(server.command(1, &listen), Some(Ok(Reply::Events(it))) if it.len() == count)
        );
    }
}

#[test]
fn a_release_cancels_its_owners_acquire_that_waits_for_a_purge() {
    let mut server = Server::new();
    server.checks_invariants = false;
    let limit = 2 * CROWD + 300;
    for owner in 0..300 {
        server.take(&S, &format!("live{owner}"), &request(limit, 20_000));
    }
    for owner in 0..CROWD {
        server.take(&S, &owner.to_string(), &Request { permits: Some(2), ..request(limit, 10) });
    }
    server.host.pass(20_000);
    let all_the_rest = Request { permits: Some(2 * CROWD), ..request(limit, 1_000) };
    assert_eq!(server.command(1, &Command::Acquire(acquire(&S, "me", &all_the_rest))), None);
    assert_eq!(server.call(&release(lease(&S, "me"))), Ok(false.into()));
    server.wait(100);
    assert_eq!(server.replies, [(1, Ok(Reply::Nil))]);
    assert_eq!(server.status(&S).used, 300);
}
