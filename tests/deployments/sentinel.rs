//! A primary with two replicas under three Sentinels.

use testbed::{Sentinels, Server, wait_until};

use crate::support::*;

/// Lets the Sentinels replace the failed primary, this once.
fn fail_over(set: &Sentinels) -> &Server {
    set.nodes[1].connect().ok("CONFIG SET replica-priority 1");
    &set.nodes[set.successor_of(0)]
}

/// The failover under which other semaphores let 8 clients hold 4 permits, and issue tokens twice.
#[test]
fn a_failover_that_loses_writes_keeps_the_limit_and_the_tokens_by_default() {
    let mut set = Sentinels::start(&[NOT_ELIGIBLE]);
    let ask = |owner: &str| format!("SEM.ACQUIRE {NAME} LIMIT 4 OWNER {owner} BLOCK 0");
    let mut old = set.nodes[0].connect();
    // The replicas know an early token, from which a counter would go on.
    old.ok(ask("early"));
    old.ok(format!("SEM.RELEASE {NAME} early"));
    set.nodes[1..].iter().for_each(|replica| replica.catch_up(&set.nodes[0]));
    cut_replication(&mut old);
    old.ok("SEM.ENDGRACE");
    let lost = ["a", "b", "c", "d"].map(|owner| old.ok(ask(owner)));
    set.nodes[0].kill();

    let primary = fail_over(&set);
    let mut new = primary.connect();
    assert_eq!(status(&mut new)["holders"], 0, "the writes were not lost");
    assert!(assert_in_grace(&mut new, "promotion") <= 35_000);
    assert!(new.ok(format!("SEM.REFRESH {NAME} a")).is_nil());

    let last = &lost[3];
    for mut waiter in ["e", "f", "g", "h"].map(|owner| primary.park(ask(owner))) {
        let grant = waiter.receive();
        assert!(grant["expires_at"].int() - grant["ttl"].int() >= last["expires_at"].int());
        assert!(grant["token"].int() > last["token"].int());
    }
    assert_eq!(status(&mut new)["used"], 4);
}

#[test]
fn a_frozen_primary_that_was_replaced_grants_nothing_and_then_sends_its_waiters_away() {
    let set = Sentinels::start(&[LONG_GRACE, NOT_ELIGIBLE]);
    let old = &set.nodes[0];
    let (mut holder, mut newcomer) = (old.connect(), old.connect());
    hold(&mut holder, "holder");
    let mut waiter = old.park(wait_as("waiter"));
    set.nodes[1..].iter().for_each(|replica| replica.catch_up(old));
    old.freeze();
    let mut new = fail_over(&set).connect();
    assert!(!new.ok(format!("SEM.REFRESH {NAME} holder")).is_nil());

    holder.send(format!("SEM.RELEASE {NAME} holder"));
    newcomer.send("SEM.ACQUIRE other LIMIT 1");
    old.thaw();
    // Sentinel's REPLICAOF may come first, and it closes the connections along with it.
    let refusal = newcomer.try_receive();
    assert!(refusal.as_ref().ok().is_none_or(|reply| reply.code().is_some()), "{refusal:?}");
    let farewell = waiter.try_receive();
    assert!(farewell.as_ref().ok().is_none_or(|reply| reply.code() == Some("UNBLOCKED")));
    wait_until("it is a replica", || {
        let role = old.connect().try_call("INFO replication");
        role.is_ok_and(|info| info.text().contains("role:slave"))
    });
}
