//! Changing a lease's weight.

use futures_util::future::try_join_all;
use redis_semaphore_client::{Error, Loss};
use testbed::{Proxy, Server};

use crate::support::*;

#[test]
fn fewer_lets_a_waiter_in_and_more_works_only_if_it_fits() {
    let server = Server::start();
    let semaphore = semaphore(&server.url()).limit(10);
    let permit = ok(semaphore.request().permits(8).acquire());
    let waiter = start(semaphore.request().permits(5).acquire());
    wait_for_count(&server, "waiters", 1);
    assert_eq!(ok(permit.resize(3)), 3);
    let _second = waiter.finish().unwrap();
    assert_eq!([6, 5].map(|permits| ok(permit.resize(permits))), [3, 5]);
    assert_eq!((permit.permits(), used(&server)[0]), (5, 10));
    ok(permit.release());
}

#[tokio::test]
async fn refunds_at_the_same_time_all_count() {
    let server = Server::start();
    let permit = semaphore(&server.url()).limit(50).request().permits(50).acquire().await.unwrap();
    try_join_all((0..10).map(|_| permit.refund(2))).await.unwrap();
    assert_eq!((permit.permits(), used(&server)[0]), (30, 30));
}

#[test]
fn a_refund_whose_reply_is_lost_counts_once() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let permit = ok(semaphore(&proxy.url()).limit(10).request().permits(10).acquire());
    proxy.hold_replies();
    let refund = start(permit.refund(3));
    wait_for_count(&server, "used", 7);
    proxy.sever();
    proxy.resume();
    assert_eq!((refund.finish(), used(&server)[0]), (Ok(7), 7));
}

#[test]
fn what_cannot_be_resized_says_why_and_stays_as_it_was() {
    let server = Server::start();
    let semaphore = semaphore(&server.url()).limit(9);
    let plain = ok(semaphore.request().permits(2).acquire());
    let slotted = ok(semaphore.request().permits(2).slot().acquire());
    for (permit, permits, cause) in [(&plain, 0, "release it"), (&slotted, 1, "slots")] {
        let error = finish(permit.resize(permits)).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(permit.permits(), 2);
    }
    assert_eq!(used(&server)[0], 4);
    ok(semaphore.force_release(plain.owner()));
    assert_eq!(finish(plain.resize(1)), Err(Error::Lost(Loss::Ended)));
}
