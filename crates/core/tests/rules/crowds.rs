//! More leases and waiters than one operation may work through.

use std::collections::BTreeSet;

use proptest::prelude::*;
use redis_semaphore_core::{Admission, BATCH, Key, Membership, Request, Store, Ticket};

use crate::rig::{Rig, call, request, seeded};

const CROWD: i64 = 6 * BATCH as i64;
const ROOMY: i64 = 1 << 40;

fn kinds(ttl_ms: i64) -> [Request; 4] {
    let plain = request(ROOMY, ttl_ms);
    let member = Some(Membership { id: [1].into(), limit: None }.into());
    [
        plain.clone(),
        Request { permits: Some(3), ..plain.clone() },
        Request { slot: true, ..plain.clone() },
        Request { group: member, ..plain },
    ]
}

fn fill(rig: &mut Rig, prefix: &str, count: i64, request: &Request) {
    for index in 0..count {
        rig.take(&format!("{prefix}{index}"), request);
    }
}

fn work_of<T>(rig: &mut Rig, action: impl FnOnce(&mut Rig) -> T) -> (T, usize) {
    let before = rig.memory.work;
    (action(rig), rig.memory.work - before)
}

#[test]
fn a_crowd_that_lapses_beside_one_live_lease_costs_one_batch() {
    for (brief, lasting) in kinds(10).into_iter().zip(kinds(1000)) {
        let mut rig = Rig::new();
        fill(&mut rig, "brief", CROWD, &brief);
        let survivor = rig.take("survivor", &lasting);
        rig.advance(10);

        let (status, work) = work_of(&mut rig, Rig::status);
        assert_eq!((status.used, status.holders), (lasting.permits(), 1));
        assert!(work < 10, "{work}");
        let (grant, work) = work_of(&mut rig, |rig| rig.take("next", &lasting));
        assert_eq!(
            (grant.used, grant.slots),
            (2 * lasting.permits(), lasting.slot.then(|| [0].into()))
        );
        assert!(work < 2 * BATCH, "{work}");
        assert_eq!(
            rig.view().lease(b"survivor", Some(survivor.token)).unwrap().record.slots,
            survivor.slots
        );
        assert_eq!(rig.memory.owner_count(), 2);
        assert!(Key::ALL.iter().all(|&key| rig.memory.deadline(key) >= Some(grant.expires_at)));
    }
}

#[test]
fn a_crowd_that_lapses_beside_a_live_crowd_is_purged_in_batches() {
    for (brief, lasting) in kinds(10).into_iter().zip(kinds(1000)) {
        let mut rig = Rig::new();
        fill(&mut rig, "brief", CROWD, &brief);
        fill(&mut rig, "lasting", CROWD + 1, &lasting);
        rig.advance(10);
        assert_eq!(rig.status().used, (CROWD + 1) * lasting.permits());

        // This owner's lapsed lease is the last that a batch would reach.
        let full = Request { limit: Some((2 * CROWD + 1) * lasting.permits()), ..lasting.clone() };
        let (grant, work) = work_of(&mut rig, |rig| rig.take("brief999", &full));
        assert!(!grant.renewed && work < 10 * BATCH, "{work}");
        if lasting.permits() == 1 {
            assert_eq!(grant.used, CROWD + 2);
        }
        assert_eq!(rig.run(|semaphore| semaphore.clean_up()), CROWD - BATCH as i64 - 1);
        assert_eq!(rig.take("next", &lasting).used, (CROWD + 3) * lasting.permits());
    }
}

#[test]
fn a_raised_limit_lets_a_crowd_in_by_batches_and_in_order() {
    let mut rig = Rig::new();
    rig.run(|semaphore| semaphore.set_limit(0, false));
    for index in 0..CROWD as u64 {
        let admission = rig.run(|semaphore| {
            semaphore.acquire(&index.to_be_bytes(), &request(1, 99), 0, call(Ticket(index)), true)
        });
        assert_eq!(admission, Ok(Admission::Queued));
    }
    rig.run(|semaphore| semaphore.set_limit(ROOMY, false));
    assert_eq!(rig.answers.len(), BATCH);
    assert_eq!(
        rig.run(|semaphore| semaphore.acquire(
            b"newcomer",
            &request(1, 99),
            0,
            call(Ticket(u64::MAX)),
            false
        )),
        Ok(Admission::Refused)
    );
    rig.advance(0);
    assert!(rig.answers.iter().map(|(ticket, _)| ticket.0).eq(0..CROWD as u64));
}

#[test]
fn a_grant_among_a_crowd_does_no_more_work_than_among_a_few() {
    for request in kinds(1000) {
        let mut rig = Rig::new();
        fill(&mut rig, "holder", CROWD, &request);
        let (_, work) = work_of(&mut rig, |rig| rig.take("next", &request));
        assert!(work < 15, "{work}");
    }
}

#[test]
fn a_lua_client_that_takes_a_removed_owners_place_frees_its_weight() {
    let mut rig = Rig::new();
    fill(&mut rig, "holder", 40, &kinds(1000)[1]);
    rig.memory.remove_owner(b"holder7");
    rig.memory.put_owner(b"lua", rig.now.unix_ms() + 1000);
    rig.memory.put_token(rig.memory.keys.token.unwrap() + 1);
    assert_eq!(rig.status().used, 39 * 3 + 1);
    assert_eq!(rig.take("next", &kinds(1000)[0]).used, 39 * 3 + 2);
}

#[test]
fn records_of_a_removed_crowd_do_not_pile_up() {
    for kept in [0, 3, BATCH as i64 + 50] {
        let mut rig = Rig::new();
        fill(&mut rig, "holder", CROWD, &kinds(1000)[0]);
        (kept..CROWD)
            .for_each(|index| rig.memory.remove_owner(format!("holder{index}").as_bytes()));
        rig.settle();
        rig.advance(0);
        assert_eq!(rig.memory.keys.records.len() as i64, kept);
    }
}

proptest! {
    #![proptest_config(seeded(2))]

    /// Enough slots for three levels of the tree.
    #[test]
    fn the_lowest_free_slot_is_found_among_thousands(releases in proptest::collection::vec(0..4200_i64, 200)) {
        let (mut rig, slotted) = (Rig::new(), kinds(1000)[2].clone());
        for slot in 0..4200 {
            prop_assert_eq!(rig.take(&slot.to_string(), &slotted).slots, Some([slot].into()));
        }
        for round in releases.chunks(10) {
            let freed: BTreeSet<_> = round.iter().copied().collect();
            for slot in &freed {
                prop_assert!(rig.run(|semaphore| semaphore.release(slot.to_string().as_bytes(), None)));
            }
            for slot in freed {
                prop_assert_eq!(rig.take(&slot.to_string(), &slotted).slots, Some([slot].into()));
            }
        }
        prop_assert_eq!(rig.take("last", &slotted).slots, Some([4200].into()));
    }
}

#[test]
fn a_removal_among_a_weighted_crowd_is_found_a_batch_at_a_time() {
    let (mut rig, weighted) = (Rig::new(), kinds(1000)[1].clone());
    fill(&mut rig, "holder", CROWD, &weighted);
    for owner in ["holder7", "holder900", "holder1200"] {
        rig.memory.remove_owner(owner.as_bytes());
    }
    let (status, work) = work_of(&mut rig, Rig::status);
    assert!(status.used >= 3 * (CROWD - 3) && work < 10, "{work}");
    // This owner comes back before the search need have reached its old record.
    let (_, work) = work_of(&mut rig, |rig| rig.take("holder1200", &weighted));
    assert!(work < 3 * BATCH, "{work}");
    rig.memory.remove_owner(b"holder8");
    rig.advance(0);
    assert_eq!(rig.status().used, 3 * (CROWD - 3));
    assert_eq!(rig.memory.keys.records.len() as i64, CROWD - 3);
}

#[test]
fn a_lowered_limit_turns_a_crowd_away_by_batches() {
    let mut rig = Rig::new();
    rig.run(|semaphore| semaphore.set_limit(0, false));
    for index in 0..CROWD as u64 {
        let heavy = kinds(1000)[1].clone();
        rig.run(|semaphore| {
            semaphore.acquire(&index.to_be_bytes(), &heavy, 0, call(Ticket(index)), true)
        })
        .unwrap();
    }
    rig.run(|semaphore| semaphore.set_limit(2, false));
    assert_eq!(rig.answers.len(), BATCH);
    rig.advance(0);
    assert_eq!((rig.answers.len() as i64, rig.queue.len()), (CROWD, 0));
}

#[test]
fn a_restored_lease_takes_its_slot_back_from_an_older_snapshots_holder() {
    let (mut rig, slotted) = (Rig::new(), kinds(1000)[2].clone());
    rig.take("earlier", &slotted);
    let snapshot = rig.memory.keys.clone();
    rig.run(|semaphore| semaphore.release(b"earlier", None));
    rig.take("later", &Request { slot: true, ..request(ROOMY, 9000) });
    let lease = rig.view().lease(b"later", None).unwrap();
    rig.memory.keys = snapshot;
    rig.run(|semaphore| semaphore.restore([(&b"later"[..], &lease)]));
    rig.advance(2000);
    assert_eq!((rig.take("next", &slotted).slots, rig.status().holders), (Some([1].into()), 2));
}
