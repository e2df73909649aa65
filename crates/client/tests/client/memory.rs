//! `memory://`, where the client talks to the module's core in its own process.

use std::time::Duration;

use redis_semaphore_client::{Error, Loss, Reason, Refusal};
use testbed::wait_until;

use crate::support::*;

#[test]
fn clients_of_one_url_share_a_limit_and_those_of_another_do_not() {
    let holder = ok(semaphore("memory://shared").acquire());
    let (rival, apart) = (semaphore("memory://shared"), semaphore("memory://apart"));
    assert!(ok(rival.try_acquire()).is_none() && ok(apart.try_acquire()).is_some());
    let waiter = start(rival.request().priority(3).acquire());
    wait_until("it waits", || ok(rival.status()).waiters == Some(1));
    assert_eq!(ok(rival.details(10)).queue[0].priority, 3);
    let token = holder.token();
    ok(holder.release());
    assert!(waiter.finish().unwrap().token() > token);
}

#[test]
fn time_passes_for_leases_timeouts_and_windows() {
    let client = client("memory://time");
    let mutex = client.mutex(NAME).ttl(SHORT_TTL);
    let holder = ok(mutex.lock());
    wait_for_refresh(&holder);
    assert!(ok(mutex.lock_timeout(Duration::from_millis(30))).is_none());
    ok(holder.release_after(Duration::from_millis(50)));
    let successor = ok(mutex.lock());
    assert!(ok(mutex.semaphore().revoke(successor.owner())));
    assert_eq!(finish(successor.lost()), Loss::Revoked);

    let rate = client.rate_limiter(OTHER, 2, Duration::from_millis(100));
    let [first, _, third] = [(); 3].map(|()| ok(rate.acquire(1)).token());
    assert!(third - first >= 99_000);
}

#[test]
fn it_refuses_and_lists_as_a_server_does() {
    let client = client("memory://refusals");
    let rate = client.rate_limiter("tokens:{a}", 10, LONG_TTL);
    assert_eq!(ok(ok(rate.acquire(4)).settle(10)), 10);
    let refusal = ok(rate.request().acquire_or_refusal(Duration::ZERO)).unwrap_err();
    assert!(
        matches!(refusal, Refusal::Busy(busy) if busy.reason == Reason::Limit && busy.retry_after.is_some())
    );
    assert_eq!(finish(rate.acquire(11)).unwrap_err().code(), Some("SEMLIMIT"));
    let too_wide = client.semaphore("gpus").limit(100).request().permits(65).slot().acquire();
    assert!(
        matches!(finish(too_wide), Err(Error::Server { message, .. }) if message.contains("above 64"))
    );
    ok(client.semaphore("other").set_limit(1));
    let listed = ok(client.list("tok*{a}"));
    assert_eq!(
        Vec::from_iter(listed.iter().map(|(name, status)| (name.to_string(), status.used))),
        [("tokens:{a}".into(), 10)]
    );
}
