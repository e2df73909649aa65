//! A snapshot and an append-only file that release 0.1.0 wrote on Redis 7.0. They never change.

use std::fs;

use testbed::Reply::{Int, Nil};
use testbed::{Server, paths};

use crate::support::*;

#[test]
fn what_the_first_release_stored_opens_whole() {
    for (ending, file, appends) in [("rdb", "dump.rdb", "no"), ("aof", "appendonly.aof", "yes")] {
        let mut server = Server::with(&[BRIEF_GRACE]);
        server.shut_down("NOSAVE");
        server.lose_folder();
        let fixture =
            paths::root().join(format!("tests/deployments/fixtures/released-0.1.0.{ending}"));
        fs::copy(fixture, server.dir().join(file)).unwrap();
        server.restart_with(&["--appendonly", appends]);
        let mut client = server.connect();

        let status = client.ok("SEM.STATUS pool FULL");
        assert_eq!(
            ["limit", "limit_set", "used", "token"].map(|field| status[field].int()),
            [7, 1, 5, 1798756550463539]
        );
        let leases = status["leases"].list().iter();
        let leases: Vec<_> = leases
            .map(|lease| {
                (
                    lease["owner"].text(),
                    lease["token"].int(),
                    lease["permits"].int(),
                    lease["slot"].clone(),
                )
            })
            .collect();
        assert_eq!(
            leases,
            [
                ("heavy".into(), 1798756550462847, 3, Nil),
                ("plain".into(), 1798756550462699, 1, Nil),
                ("seat".into(), 1798756550463200, 1, Int(1))
            ]
        );
        assert_eq!(client.ok("SEM.STATUS paused")["limit"], 0);

        let grant = client.ok("SEM.ACQUIRE pool GROUP g SLOT PERMITS 2 BLOCK 0");
        assert!(
            grant["used"] == 7
                && grant["slots"].list() == [0, 2]
                && grant["token"].int() > status["token"].int()
        );
        assert_eq!(client.call("SEM.REFRESH pool heavy"), -1);
    }
}
