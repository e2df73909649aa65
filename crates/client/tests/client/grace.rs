//! A grace period is not "busy".

use std::time::Duration;

use redis_semaphore_client::{Error, Refusal};
use testbed::Server;

use crate::support::*;

const BRIEF: Duration = Duration::from_millis(50);

fn server_in_grace() -> Server {
    let mut server = Server::with(&["semaphore.failover-grace 600000"]);
    server.connect().ok("SEM.ACQUIRE forgotten LIMIT 1");
    server.kill();
    server.restart();
    server
}

#[test]
fn a_try_and_a_timeout_both_name_the_grace_period() {
    let server = server_in_grace();
    let semaphore = semaphore(&server.url());
    let reason = ok(semaphore.status()).grace_reason.unwrap();
    assert!(reason.contains("start"), "{reason}");
    for timeout in [Duration::ZERO, BRIEF] {
        let error = finish(semaphore.acquire_timeout(timeout)).unwrap_err();
        assert!(matches!(error, Error::Grace { left } if left > Duration::from_secs(400)));
        let refusal = ok(semaphore.request().acquire_or_refusal(timeout)).unwrap_err().to_string();
        assert!(
            refusal.contains("grace period for another") && refusal.contains(&reason),
            "{refusal}"
        );
    }
}

#[test]
fn a_user_without_the_status_hears_of_it_too() {
    let server = server_in_grace();
    server.connect().ok("ACL SETUSER default -sem.status");
    let refusal = ok(semaphore(&server.url()).request().acquire_or_refusal(BRIEF)).unwrap_err();
    assert!(matches!(refusal, Refusal::Grace { reason: Some(_), .. }), "{refusal}");
}
