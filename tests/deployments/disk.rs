//! A `dir` that takes no writes, or whose disk hangs.

use testbed::{Disk, Launch, wait_until};

use crate::support::*;

#[test]
fn a_crash_in_a_folder_that_became_unwritable_is_not_taken_for_the_clean_stop_before_it() {
    for (at_the_crash, afterwards, reason) in [
        (Disk::FolderReadOnly, Disk::FolderReadOnly, "restart"),
        (Disk::FolderReadOnly, Disk::Healthy, "restart"),
        (Disk::ReadOnly, Disk::ReadOnly, "unknown_start"),
    ] {
        let mut server = Launch::shimmed(&[LONG_GRACE]).start();
        hold(&mut server.connect(), "earlier");
        assert!(server.shut_down("SAVE").success());
        server.set_disk(at_the_crash);
        server.restart();
        let mut client = server.connect();
        client.ok("SEM.ENDGRACE");
        assert_eq!(client.ok("SEM.ACQUIRE forgotten LIMIT 1")["used"], 1);
        wait_until("it has noticed", || client.info_int("semaphore_crash_detection") == 0);

        server.kill();
        server.set_disk(afterwards);
        server.restart();
        let mut client = server.connect();
        let second = client.call("SEM.ACQUIRE forgotten LIMIT 1");
        assert_eq!(second.code(), Some("SEMGRACE"), "{at_the_crash:?}, {afterwards:?}: {second:?}");
        assert_eq!(client.info("semaphore_grace_reason"), reason);
    }
}

#[test]
fn a_disk_that_hangs_holds_up_only_the_callers_of_long_leases() {
    let mut server = Launch::shimmed(&[LONG_GRACE]).start();
    let (mut client, mut long) = (server.connect(), server.connect());
    // A start waits for the disk, and is complete once a command has been answered.
    status(&mut client);
    server.set_disk(Disk::Hung);
    assert_eq!(client.ok("SEM.ACQUIRE ordinary LIMIT 1 OWNER a")["used"], 1);
    long.send("SEM.ACQUIRE unconfirmed LIMIT 1 OWNER a PERSIST");
    wait_until("the journal waits for the disk", || server.hung_disk_calls() > 0);

    assert_eq!(client.ok("PING"), "PONG");
    let mut waiter = server.park("SEM.ACQUIRE ordinary LIMIT 1 OWNER b BLOCK 0");
    assert!(!client.ok("SEM.REFRESH ordinary a").is_nil());
    assert_eq!(client.ok("SEM.RELEASE ordinary a"), 1);
    assert_eq!(waiter.receive()["owner"], "b");
    assert_eq!(long.receive().code(), Some("TRYAGAIN"));
    wait_until("it is taken back", || client.ok("SEM.STATUS unconfirmed")["used"] == 0);
    assert_eq!(client.ok("SEM.ACQUIRE another LIMIT 1")["used"], 1);
    assert!(server.hung_disk_calls() > 0);

    server.set_disk(Disk::Healthy);
    let token = persist(&mut client);
    let mut client = crash(&mut server);
    client.ok("SEM.ENDGRACE");
    assert_persists(&mut client, token);
    assert_eq!(client.ok("SEM.STATUS unconfirmed")["used"], 0);
}
