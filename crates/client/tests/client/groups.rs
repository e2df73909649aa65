//! Fair turns between tenants, and their limits.

use redis_semaphore_client::{BString, GroupStatus};
use testbed::Server;

use crate::support::*;

fn counts(group: &GroupStatus) -> (u64, Option<u64>, Option<u64>) {
    (group.used, group.waiters, group.limit)
}

#[test]
fn a_quiet_group_goes_before_a_noisy_ones_backlog() {
    let server = Server::start();
    let semaphore = semaphore(&server.url()).limit(2);
    let noisy = || semaphore.request().group("noisy").acquire();
    let [first, _second] = [(); 2].map(|()| ok(noisy()));
    let mut backlog = [(); 20].map(|()| start(noisy()));
    wait_for_count(&server, "waiters", 20);
    let quiet = start(semaphore.request().group("quiet").acquire());
    wait_for_count(&server, "waiters", 21);
    ok(first.release());
    let _quiet = quiet.finish().unwrap();
    assert!(!backlog.iter_mut().any(Started::is_done));
}

#[test]
fn a_group_limit_holds_up_only_its_group_and_counts_the_first_name() {
    let server = Server::start();
    let client = client(&server.url());
    let [calls, tokens] = [NAME, OTHER].map(|name| client.semaphore(name).limit(100));
    let call = |id| calls.request().group(id).group_limit(1).and(&tokens).permits(10).acquire();
    let holder = ok(call("acme"));
    let waiter = start(call("acme"));
    wait_for_count(&server, "waiters", 1);
    let _other = ok(call("bolt"));

    let details = ok(calls.details(10));
    assert_eq!(details.queue[0].group, Some("acme".into()));
    let groups = details.groups.iter().map(|(id, group)| (id.clone(), counts(group)));
    let expected = [("acme", (1, Some(1), Some(1))), ("bolt", (1, Some(0), Some(1)))];
    assert_eq!(Vec::from_iter(groups), expected.map(|(id, counts)| (BString::from(id), counts)));
    assert_eq!(ok(calls.standing(holder.owner())).lease.unwrap().group, Some("acme".into()));

    ok(holder.release());
    drop(waiter.finish().unwrap());
}

#[test]
fn a_set_limit_overrides_the_callers_and_zero_pauses() {
    let server = Server::start();
    let semaphore = semaphore(&server.url()).limit(9);
    let group = semaphore.group(b"a \xff");
    let request = || semaphore.request().group(group.id()).group_limit(1);
    ok(group.set_limit(0));
    let waiters = [(); 2].map(|()| start(request().acquire()));
    wait_for_count(&server, "waiters", 2);
    assert_eq!(counts(&ok(group.status())), (0, Some(2), Some(0)));
    ok(group.set_limit(3));
    let _permits = waiters.map(|waiter| waiter.finish().unwrap());
    let status = ok(group.status());
    assert_eq!((counts(&status), status.status.limit), ((2, Some(0), Some(3)), Some(9)));
    assert!(ok(group.unset_limit()));
    assert!(!ok(group.unset_limit()));
    assert!(ok(request().try_acquire()).is_none());
}
