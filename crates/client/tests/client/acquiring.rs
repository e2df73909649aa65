use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use redis_semaphore_client::Error;
use testbed::{Proxy, Server, wait_until};

use crate::support::*;

#[test]
fn acquire_waits_for_a_release_through_the_same_client() {
    let server = Server::start();
    let semaphore = semaphore(&server.url());
    let first = ok(semaphore.acquire());
    let waiter = start(semaphore.acquire());
    wait_for_count(&server, "waiters", 1);
    let first_token = first.token();
    ok(first.release());
    assert!(waiter.finish().unwrap().token() > first_token);
}

#[test]
fn try_and_timeout_give_none_while_busy() {
    let server = Server::start();
    let semaphore = semaphore(&server.url());
    let held = ok(semaphore.try_acquire()).unwrap();
    assert!(ok(semaphore.try_acquire()).is_none());
    // The first would read as BLOCK 0, and the second is past the redis crate's own timeout.
    for timeout in [Duration::from_micros(1), Duration::from_millis(800)] {
        let started = Instant::now();
        assert!(ok(semaphore.acquire_timeout(timeout)).is_none());
        assert!(started.elapsed() >= timeout - Duration::from_micros(1));
    }
    let endless = start(semaphore.acquire_timeout(Duration::MAX));
    wait_for_count(&server, "waiters", 1);
    drop(held);
    assert!(endless.finish().unwrap().is_some());
}

#[tokio::test]
async fn a_mutex_works_from_async_code() {
    let server = Server::start();
    let mutex = client(&server.url()).mutex(NAME).ttl(LONG_TTL);
    let lock = mutex.lock().await.unwrap();
    assert!(mutex.try_lock().await.unwrap().is_none());
    assert!(mutex.lock_timeout(Duration::from_millis(20)).await.unwrap().is_none());
    let next = tokio::spawn(mutex.lock());
    lock.release().await.unwrap();
    assert_eq!(next.await.unwrap().unwrap().ttl(), Some(LONG_TTL));
}

#[test]
fn a_mutex_refuses_a_set_limit_that_lets_others_in() {
    let server = Server::start();
    let mutex = client(&server.url()).mutex(NAME).ttl(LONG_TTL);
    ok(mutex.semaphore().set_limit(2));
    assert_eq!(finish(mutex.lock()).unwrap_err(), Error::NotExclusive(2));
    wait_for_count(&server, "holders", 0);
}

#[test]
fn the_options_reach_the_server() {
    let server = Server::with(&["semaphore.default-ttl 77000"]);
    let semaphore = client(&server.url()).semaphore(NAME).limit(4);
    let heavy = ok(semaphore.request().owner("heavy").permits(2).acquire());
    assert_eq!((heavy.used(), heavy.limit(), heavy.slot()), (2, Some(4), None));
    assert_eq!(heavy.ttl(), Some(Duration::from_secs(77)));
    let seated = ok(semaphore.request().slot().acquire());
    let lasting = ok(semaphore.request().slot().persist().acquire());
    assert_eq!((seated.slot(), lasting.slot()), (Some(0), Some(1)));
    assert_eq!((lasting.ttl(), lasting.deadline()), (None, None));

    let twin = finish(semaphore.request().new_owner("heavy").acquire()).unwrap_err();
    assert_eq!((twin.code(), twin.is_transient()), (Some("SEMHELD"), false));
    assert!(ok(semaphore.check("heavy", heavy.token())));

    let _low = start(semaphore.request().priority(-1).acquire());
    wait_for_count(&server, "waiters", 1);
    let high = start(semaphore.request().priority(1).acquire());
    wait_for_count(&server, "waiters", 2);
    ok(seated.release());
    assert_eq!(high.finish().unwrap().used(), 4);
}

#[test]
fn taking_over_a_lease_needs_no_limit_and_its_first_holder_cannot_end_it() {
    let server = Server::start();
    let first = ok(semaphore(&server.url()).request().owner("me").acquire());
    let second = ok(client(&server.url()).semaphore(NAME).request().owner("me").acquire());
    assert!(matches!(finish(first.release()), Err(Error::Lost(_))));
    ok(second.release());
}

#[test]
fn a_newer_wait_by_the_same_owner_replaces_the_older_on_one_client() {
    let server = Server::start();
    let semaphore = semaphore(&server.url());
    let holder = ok(semaphore.acquire());
    let older = start(semaphore.request().owner("me").acquire());
    wait_for_count(&server, "waiters", 1);
    let newer = start(semaphore.request().owner("me").acquire());
    assert_eq!(older.finish().unwrap_err().code(), Some("UNBLOCKED"));
    ok(holder.release());
    ok(newer.finish().unwrap().release());
}

#[test]
fn impossible_requests_fail_instead_of_waiting() {
    let server = Server::start();
    let unlimited = client(&server.url()).semaphore(NAME);
    assert_eq!(finish(unlimited.acquire()).unwrap_err().code(), Some("SEMNOLIMIT"));
    let too_heavy = semaphore(&server.url()).request().permits(2).acquire();
    assert_eq!(finish(too_heavy).unwrap_err().code(), Some("SEMLIMIT"));
    let too_short = semaphore(&server.url()).ttl(Duration::from_millis(30)).acquire();
    assert!(finish(too_short).unwrap_err().to_string().contains("at least 100ms"));
}

#[test]
fn the_default_owner_shows_host_and_pid() {
    let server = Server::start();
    let _permit = ok(semaphore(&server.url()).acquire());
    let prefix = format!("{}:{}:", gethostname::gethostname().display(), std::process::id());
    assert!(status(&server)["leases"].list()[0]["owner"].text().starts_with(&prefix));
}

#[test]
fn blocking_calls_on_a_tokio_task_outlast_its_budget() {
    let server = Server::start();
    let semaphore = semaphore(&server.url());
    let pairs = thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async { (0..300).for_each(|_| ok(ok(semaphore.acquire()).release())) });
    });
    wait_until("they are done", || pairs.is_finished());
    assert_eq!(server.connect().info_int("semaphore_released"), 300);
}

#[test]
fn ten_threads_on_one_semaphore_object_keep_its_limit() {
    let server = Server::start();
    let semaphore = semaphore(&server.url()).limit(2);
    let (inside, most) = (AtomicU32::new(0), AtomicU32::new(0));
    let work = || {
        for _ in 0..20 {
            let permit = semaphore.acquire().blocking().unwrap();
            most.fetch_max(inside.fetch_add(1, SeqCst) + 1, SeqCst);
            wait_until("two have been inside", || most.load(SeqCst) >= 2);
            assert!(semaphore.check(permit.owner(), permit.token()).blocking().unwrap());
            inside.fetch_sub(1, SeqCst);
            permit.release().blocking().unwrap();
        }
    };
    thread::scope(|scope| (0..10).for_each(|_| drop(scope.spawn(work))));
    assert_eq!(most.into_inner(), 2);
    assert!(server.connect().info_int("total_connections_received") < 10);
}

#[test]
fn a_retry_after_a_lost_reply_makes_one_lease() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let semaphore = semaphore(&proxy.url()).limit(2);
    ok(ok(semaphore.acquire()).release());
    proxy.hold_replies();
    let acquire = start(semaphore.acquire());
    wait_for_count(&server, "holders", 1);
    proxy.sever();
    proxy.resume();
    assert_eq!(acquire.finish().unwrap().used(), 1);
}

#[test]
fn a_grant_that_lapsed_on_its_way_is_not_handed_out() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let semaphore = semaphore(&proxy.url()).ttl(SHORT_TTL);
    ok(ok(semaphore.acquire()).release());
    proxy.hold_replies();
    let acquire = start(semaphore.acquire());
    wait_for_count(&server, "holders", 1);
    wait_for_count(&server, "holders", 0);
    proxy.resume();
    let permit = acquire.finish().unwrap();
    assert!(ok(semaphore.check(permit.owner(), permit.token())));
}

#[test]
fn an_operator_can_end_a_wait() {
    let server = Server::start();
    let semaphore = semaphore(&server.url());
    ok(semaphore.set_limit(0));
    let evicted = start(semaphore.request().owner("me").acquire());
    let reset = start(semaphore.acquire());
    wait_for_count(&server, "waiters", 2);
    ok(semaphore.force_release("me"));
    assert_eq!(evicted.finish().unwrap_err(), Error::Cancelled);
    ok(semaphore.reset());
    assert_eq!(reset.finish().unwrap_err().code(), Some("UNBLOCKED"));
}

#[test]
fn a_label_ends_an_owner_id_that_is_still_unique() {
    let server = Server::start();
    let semaphore = semaphore(&server.url()).limit(2);
    let permits = [(); 2].map(|()| ok(semaphore.request().label("nightly build").acquire()));
    assert!(permits.iter().all(|permit| permit.owner().ends_with(b":nightly build")));
    assert_eq!(status(&server)["holders"], 2);
}

#[test]
fn a_label_with_a_chosen_owner_is_refused_in_either_order() {
    let server = Server::start();
    let request = || semaphore(&server.url()).limit(2).request();
    for request in
        [request().label("build").owner("ann"), request().new_owner("ann").label("build")]
    {
        let error = finish(request.acquire()).unwrap_err();
        assert!(matches!(&error, Error::Invalid(why) if why.contains("label")), "{error}");
    }
}

#[test]
fn a_mutexs_request_refuses_a_higher_set_limit_too() {
    let server = Server::start();
    let mutex = client(&server.url()).mutex(NAME);
    ok(mutex.semaphore().set_limit(2));
    let outcome = finish(mutex.semaphore().request().priority(1).acquire());
    assert_eq!(outcome.unwrap_err(), Error::NotExclusive(2));
    assert_eq!(status(&server)["holders"], 0);
}
