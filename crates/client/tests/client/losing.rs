use std::time::{Duration, Instant, SystemTime};

use redis_semaphore_client::{Error, Loss};
use testbed::{Proxy, Server};

use crate::support::*;

#[test]
fn a_refused_refresh_is_a_loss_and_the_release_says_so() {
    let server = Server::start();
    let permit = ok(semaphore(&server.url()).ttl(SHORT_TTL).acquire());
    assert_eq!(permit.loss(), None);
    server.connect().ok(format!("ZREM {NAME}:owners {}", permit.owner()));
    assert_eq!(finish(permit.lost()), Loss::Ended);
    assert_eq!(permit.loss(), Some(Loss::Ended));
    assert_eq!(finish(permit.release()), Err(Error::Lost(Loss::Ended)));
}

#[test]
fn a_release_reports_a_loss_that_no_refresh_has_seen() {
    let server = Server::start();
    let permit = ok(semaphore(&server.url()).acquire());
    server.connect().ok(format!("DEL {NAME}:owners"));
    assert_eq!(finish(permit.release()), Err(Error::Lost(Loss::Ended)));
}

#[test]
fn a_later_grant_to_the_same_owner_is_not_refreshed() {
    let server = Server::start();
    let permit = ok(semaphore(&server.url()).ttl(SHORT_TTL).acquire());
    server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER {}", permit.owner()));
    assert_eq!(finish(permit.lost()), Loss::Ended);
}

#[test]
fn an_acl_denial_is_a_loss_at_once() {
    let server = Server::start();
    let permit = ok(semaphore(&server.url()).ttl(SHORT_TTL).acquire());
    server.connect().ok("ACL SETUSER default -sem.refresh");
    let Loss::Failed(error) = finish(permit.lost()) else { panic!("{:?}", permit.loss()) };
    assert_eq!(error.code(), Some("NOPERM"));
    assert_eq!(errors(&server, "NOPERM"), 1);
}

#[test]
fn a_holder_whose_calls_hang_is_told_before_the_expiry() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let permit = ok(semaphore(&proxy.url()).ttl(Duration::from_secs(10)).acquire());
    wait_for_refresh(&permit);
    proxy.hang();
    assert_eq!(permit.lost().blocking(), Loss::Deadline);
    let told_at = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    assert!(told_at < expiry(&server, &permit));

    // The refreshes that were held up now arrive, and may even succeed.
    proxy.resume();
    ok(semaphore(&proxy.url()).status());
    assert_eq!(permit.loss(), Some(Loss::Deadline));
    assert_eq!(finish(permit.release()), Err(Error::Lost(Loss::Deadline)));
}

#[test]
fn the_deadline_counts_from_the_send_and_not_from_the_reply() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let semaphore = semaphore(&proxy.url());
    ok(ok(semaphore.acquire()).release());
    proxy.hold_replies();
    let acquire = start(semaphore.acquire());
    wait_for_count(&server, "holders", 1);
    let granted_by = Instant::now();
    proxy.resume();
    assert!(acquire.finish().unwrap().deadline().unwrap() <= granted_by + LONG_TTL * 9 / 10);
}

#[test]
fn a_bound_lease_is_lost_with_its_connection_and_not_by_being_idle() {
    let server = Server::with(&["timeout 3"]);
    let proxy = Proxy::to(server.port());
    let permit = ok(semaphore(&proxy.url()).request().bind().acquire());
    wait_past(&server, server.connect().now_ms() + 5000);
    assert_eq!(permit.loss(), None);
    proxy.sever();
    assert_eq!(finish(permit.lost()), Loss::Disconnected);
    wait_for_count(&server, "holders", 0);
}

#[test]
fn a_bound_lease_ends_at_its_release_and_spares_the_others_on_its_inbox() {
    let server = Server::start();
    let semaphore = semaphore(&server.url()).limit(2);
    let [first, second] = [(); 2].map(|()| ok(semaphore.request().bind().acquire()));
    ok(first.release_after(LONG_TTL));
    assert_eq!(status(&server)["holders"], 1);
    ok(second.release());
}
