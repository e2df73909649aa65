//! Refreshes and renewals that the holder asks for, and the pace of the others.

use std::time::Duration;

use redis_semaphore_client::{Error, Loss};
use testbed::{Proxy, Server, wait_until};

use crate::support::*;

#[test]
fn a_refresh_on_demand_moves_the_deadline_or_finds_the_loss() {
    let server = Server::start();
    let permit = ok(semaphore(&server.url()).acquire());
    let before = (permit.deadline(), expiry(&server, &permit));
    let_age(&server, 2);
    ok(permit.refresh());
    assert!(permit.deadline() > before.0 && expiry(&server, &permit) > before.1);

    server.connect().ok(format!("ZREM {NAME}:owners {}", permit.owner()));
    let lost = Err(Error::Lost(Loss::Ended));
    assert_eq!((finish(permit.refresh()), permit.loss()), (lost.clone(), Some(Loss::Ended)));
    assert_eq!(finish(permit.renew()), lost);
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn a_refresh_after_the_release_is_refused() {
    let server = Server::start();
    let permit = ok(semaphore(&server.url()).acquire());
    let refresh = permit.refresh();
    ok(permit.release());
    assert_eq!(finish(refresh), Err(Error::Lost(Loss::Ended)));
}

#[test]
fn renewals_take_new_tokens_beside_busy_refreshes() {
    let server = Server::start();
    let semaphore = semaphore(&server.url()).limit(2).ttl(Duration::from_secs(30));
    let request = semaphore.clone().refresh_every(Duration::from_millis(1)).request();
    let permit = ok(request.new_owner("me").permits(2).acquire());
    for _ in 0..200 {
        let before = permit.token();
        ok(permit.renew());
        assert!(permit.token() > before);
    }
    let lease = ok(semaphore.standing("me")).lease.unwrap();
    assert_eq!((lease.token, lease.permits), (Some(permit.token()), 2));
    assert!((lease.acquired_at..=lease.expires_at).contains(&permit.shares()[0].expires_at()));
    ok(permit.release());
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn a_release_during_a_renewal_is_no_loss_and_leaves_nothing() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let permit = ok(semaphore(&proxy.url()).acquire());
    proxy.delay(Duration::from_millis(400));
    let (token, mut renewal) = (permit.token() as i64, start(permit.renew()));
    wait_until("the server has renewed it", || {
        !renewal.is_done() && status(&server)["token"].int() > token
    });
    drop(renewal);
    ok(permit.release());
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn a_bound_lease_is_not_renewed_and_stays() {
    let server = Server::start();
    let permit = ok(semaphore(&server.url()).request().bind().acquire());
    assert!(matches!(finish(permit.renew()), Err(Error::Invalid(_))));
    ok(permit.release());
}

#[test]
fn the_pace_of_refreshes_can_be_chosen_within_the_ttl() {
    let server = Server::start();
    let semaphore = semaphore(&server.url());
    wait_for_refresh(&ok(semaphore.clone().refresh_every(Duration::from_millis(20)).acquire()));
    for wrong in [
        semaphore.clone().refresh_every(LONG_TTL),
        semaphore.clone().refresh_every(Duration::ZERO),
        semaphore.retry_refresh_within(Duration::ZERO),
    ] {
        let error = finish(wrong.acquire()).unwrap_err();
        assert!(error.to_string().contains("between refreshes"), "{error}");
    }
}
