//! Three connections carry everything, and a bad one is found out.

use std::env;
use std::process::Command;
use std::time::Duration;

use futures_util::future::try_join_all;
use redis_semaphore_client::Error;
use testbed::{Connection, Proxy, Server, TIMEOUT, wait_until};

use crate::support::*;

const LONG_LINK: Duration = Duration::from_millis(200);

/// The limit on descriptors is the process's, so the test runs itself again as the client.
#[test]
fn five_thousand_leases_and_as_many_waiters_share_three_connections() {
    if let Ok((url, port)) =
        env::var("CROWD_URL").and_then(|url| Ok((url, env::var("CROWD_PORT")?)))
    {
        return be_a_crowd(&url, Connection::open(port.parse().unwrap()).unwrap());
    }
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    proxy.delay(LONG_LINK);
    let output = Command::new("sh")
        .args(["-c", "ulimit -n 64 && exec \"$0\" five_thousand_leases"])
        .arg(env::current_exe().unwrap())
        .envs([("CROWD_URL", proxy.url()), ("CROWD_PORT", server.port().to_string())])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    let mut observer = server.connect();
    let counts =
        ["granted", "released"].map(|count| observer.info_int(&format!("semaphore_{count}")));
    assert_eq!(counts, [10_000, 10_000]);
}

#[tokio::main(flavor = "current_thread")]
async fn be_a_crowd(url: &str, mut observer: Connection) {
    let semaphore = semaphore(url).limit(5000).ttl(Duration::from_secs(12));
    let acquire_all = || try_join_all((0..5000).map(|_| semaphore.acquire()));
    let crowd = async {
        let holders = acquire_all().await.unwrap();
        let waiters = tokio::spawn(acquire_all());
        let first_terms_end = holders.iter().filter_map(|permit| permit.deadline()).max().unwrap();
        tokio::time::sleep_until(first_terms_end.into()).await;
        assert!(holders.iter().all(|permit| permit.loss().is_none()));
        assert_eq!(observer.ok(format!("SEM.STATUS {NAME}"))["waiters"], 5000);
        assert!(observer.info_int("connected_clients") <= 1 + 3);
        try_join_all(holders.into_iter().map(|permit| permit.release())).await.unwrap();
        let successors = waiters.await.unwrap().unwrap();
        try_join_all(successors.into_iter().map(|permit| permit.release())).await.unwrap();
    };
    tokio::time::timeout(TIMEOUT, crowd).await.unwrap();
}

#[test]
fn refreshes_and_releases_have_a_connection_that_no_acquire_uses() {
    let server = Server::start();
    let semaphore = semaphore(&server.url()).ttl(SHORT_TTL * 2);
    let holder = ok(semaphore.acquire());
    let mut monitor = server.connect();
    monitor.ok("MONITOR");
    assert!(ok(semaphore.try_acquire()).is_none());
    wait_for_refresh(&holder);
    ok(holder.release());
    let mut sender_of = |command: &str| loop {
        // Such as: 1339518083.107412 [0 127.0.0.1:60866] "SEM.ACQUIRE" ...
        let line = monitor.receive().text();
        if line.contains(command) {
            break line.split(' ').nth(2).unwrap().to_owned();
        }
    };
    let [acquire, refresh, release] =
        ["SEM.ACQUIRE", "SEM.REFRESH", "SEM.RELEASE"].map(&mut sender_of);
    assert!(acquire != refresh && acquire != release);
}

#[test]
fn a_waiter_and_a_holder_get_past_connections_that_have_gone_silent() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    let semaphore = semaphore(&proxy.url());
    let holder = ok(semaphore.clone().ttl(SHORT_TTL * 2).acquire());
    let waiter = start(semaphore.acquire());
    wait_for_count(&server, "waiters", 1);
    proxy.silence();
    wait_for_refresh(&holder);
    // The grant goes down the silent connection.
    ok(holder.release());
    let permit = waiter.finish().unwrap();
    assert_eq!(permit.used(), 1);

    // Whatever the server does with the old inbox leaves the lease alone.
    drop(proxy);
    let mut observer = server.connect();
    wait_until("the connections have closed", || observer.info_int("connected_clients") == 1);
    assert_eq!(observer.ok(format!("SEM.CHECK {NAME} {} {}", permit.owner(), permit.token())), 1);
}

#[test]
fn a_short_lease_gets_past_long_ones_that_wait_for_a_distant_replica() {
    let (primary, replica) = (Server::start(), Server::start());
    let link = Proxy::to(primary.port());
    replica.connect().ok(format!("REPLICAOF 127.0.0.1 {}", link.port()));
    replica.wait_in_sync(&primary);
    let semaphore = semaphore(&primary.url()).limit(100);
    let long = Vec::from_iter((0..30).map(|_| ok(semaphore.acquire())));
    let short = ok(semaphore.ttl(SHORT_TTL).acquire());
    link.delay(LONG_LINK);
    // One after the other, they take twice the short lease's TTL.
    let releases = Vec::from_iter(long.into_iter().map(|permit| start(permit.release())));
    releases.into_iter().for_each(|release| release.finish().unwrap());
    ok(short.release());
}

#[test]
fn a_ttl_too_short_for_the_link_is_an_error() {
    let server = Server::start();
    let proxy = Proxy::to(server.port());
    proxy.delay(LONG_LINK);
    for ms in [100, 600] {
        let too_short = semaphore(&proxy.url()).ttl(Duration::from_millis(ms));
        let error = finish(too_short.acquire()).unwrap_err();
        assert!(
            matches!(&error, Error::Invalid(why) if why.contains("TTL is too short")),
            "{error}"
        );
    }
}
