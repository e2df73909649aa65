//! What may happen to one semaphore, at random.

use std::sync::Arc;

use proptest::option::weighted;
use proptest::prelude::*;
use redis_semaphore_core::{GroupId, Membership, Request, Ttl};

#[derive(Clone, Debug)]
pub enum Step {
    Acquire {
        owner: u8,
        request: Request,
        blocks: bool,
        seniority_ms: i64,
    },
    /// `token` says whether to pass the right one or a wrong one.
    Refresh {
        owner: u8,
        ttl: Option<Ttl>,
        token: Option<bool>,
    },
    Release {
        owner: u8,
        token: Option<bool>,
    },
    Revoke {
        owner: u8,
        token: Option<bool>,
    },
    SetLimit {
        limit: i64,
        only_if_unset: bool,
    },
    Resize {
        owner: u8,
        permits: i64,
        token: Option<bool>,
    },
    LimitGroup(u8, Option<i64>),
    AddToLimit(i64),
    UnsetLimit,
    /// For the call that is this many from the last.
    Settle(usize, i64),
    Pause(Option<u8>, Option<i64>),
    CleanUp,
    Reset,
    Wait(i64),
    ShiftWallClock(i64),
    /// A timeout or a disconnect.
    Leave(usize),
    Grace(bool),
    LuaAcquire {
        owner: u8,
        ttl_ms: i64,
    },
    Zrem(u8),
    DeleteOwners,
    DeleteFencing,
}

fn ttl() -> impl Strategy<Value = Ttl> {
    prop_oneof![8 => (1..60_i64).prop_map(Ttl::Millis), 2 => (1..400_000_i64).prop_map(Ttl::Millis), 1 => Just(Ttl::Persist)]
}

pub fn group_id(group: u8) -> GroupId {
    [group].into()
}

/// `grouped` is the share of the calls that name a group.
fn request(max_limit: i64, grouped: f64) -> impl Strategy<Value = Request> {
    let member = (0..3_u8, weighted(0.6, 1..=max_limit / 2 + 1), prop_oneof![Just(1), 1..4_i64])
        .prop_map(|(group, limit, weight)| {
            Arc::new(Membership { id: group_id(group), limit, weight, is_first: true })
        });
    let group =
        (0.0..1.0, member).prop_map(move |(draw, member)| (draw < grouped).then_some(member));
    let limit = weighted(0.9, (max_limit - 4).max(1)..=max_limit);
    let priority = prop_oneof![4 => Just(0), 1 => -1..=2];
    let flags = (proptest::bool::weighted(0.1), proptest::bool::weighted(0.3));
    (limit, ttl(), weighted(0.4, 1..=4_i64), priority, flags, group).prop_map(
        |(limit, ttl, permits, priority, (only_if_new, slot), group)| Request {
            limit,
            ttl,
            permits,
            priority,
            only_if_new,
            slot,
            group,
            binds: false,
            is_window: false,
        },
    )
}

pub fn step(owners: u8, max_limit: i64, grouped: f64) -> impl Strategy<Value = Step> {
    let token = || weighted(0.4, any::<bool>());
    let commands = prop_oneof![
        60 => (0..owners, request(max_limit, grouped), proptest::bool::weighted(0.7), prop_oneof![3 => Just(0), 1 => 0..60_i64])
            .prop_map(|(owner, request, blocks, seniority_ms)| Step::Acquire { owner, request, blocks, seniority_ms }),
        4 => (prop_oneof![0..owners, 200..203_u8], token()).prop_map(|(owner, token)| Step::Revoke { owner, token }),
        10 => (0..owners, weighted(0.5, ttl()), token()).prop_map(|(owner, ttl, token)| Step::Refresh { owner, ttl, token }),
        20 => (0..owners, token()).prop_map(|(owner, token)| Step::Release { owner, token }),
        3 => (0..=max_limit, any::<bool>()).prop_map(|(limit, only_if_unset)| Step::SetLimit { limit, only_if_unset }),
        8 => (0..owners, 1..=4_i64, token()).prop_map(|(owner, permits, token)| Step::Resize { owner, permits, token }),
        3 => (0..3_u8, weighted(0.5, 0..=3_i64)).prop_map(move |(group, limit)| Step::LimitGroup(group, limit.filter(|_| grouped > 0.0))),
        3 => (-3..=3_i64).prop_map(Step::AddToLimit),
        3 => Just(Step::UnsetLimit),
        1 => Just(Step::CleanUp),
        1 => Just(Step::Reset),
    ];
    let happenings = prop_oneof![
        20 => (0..25_i64).prop_map(Step::Wait),
        1 => (0..300_000_i64).prop_map(Step::Wait),
        2 => (-5000..5000_i64).prop_map(Step::ShiftWallClock),
        8 => (0..4_usize).prop_map(Step::Leave),
        4 => proptest::bool::weighted(0.3).prop_map(Step::Grace),
        3 => (200..203_u8, 1..60_i64).prop_map(|(owner, ttl_ms)| Step::LuaAcquire { owner, ttl_ms }),
        4 => prop_oneof![0..owners, 200..203_u8].prop_map(Step::Zrem),
        1 => prop_oneof![Just(Step::DeleteOwners), Just(Step::DeleteFencing)],
    ];
    prop_oneof![7 => commands, 3 => happenings]
}

/// Up to this length a window counts by the millisecond, as the model does.
pub const WINDOW_MS: i64 = 40;

/// Some of the calls count in a window. Either all of those have a group, or no call has.
pub fn step_with_windows(owners: u8, max_limit: i64, grouped: f64) -> impl Strategy<Value = Step> {
    let some_in_a_window = move |(mut step, is_window): (Step, bool)| {
        match &mut step {
            Step::Acquire { request, .. }
                if is_window && request.group.is_some() == (grouped > 0.0) =>
            {
                (request.ttl, request.is_window) = (Ttl::Millis(WINDOW_MS), true);
                (request.slot, request.only_if_new) = (false, false);
            }
            Step::ShiftWallClock(_) => step = Step::Wait(1),
            _ => {}
        }
        step
    };
    prop_oneof![
        20 => (step(owners, max_limit, grouped), proptest::bool::weighted(0.7)).prop_map(some_in_a_window),
        2 => (0..4_usize, -4..=3_i64).prop_map(|(back, delta)| Step::Settle(back, delta)),
        1 => (weighted(0.5, 0..3_u8), weighted(0.8, 0..40_i64)).prop_map(|(group, ms)| Step::Pause(group, ms)),
    ]
}
