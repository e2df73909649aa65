//! A primary that was frozen for long enough to have been replaced.

use testbed::{Server, wait_until};

use crate::support::*;

/// Freezes `primary` for a second, by another server's clock, and runs `meanwhile`.
fn stall(primary: &Server, bystander: &Server, meanwhile: impl FnOnce()) {
    primary.freeze();
    let mut clock = bystander.connect();
    let until = clock.now_ms() + 1000;
    wait_for_clock(&mut clock, until);
    meanwhile();
    primary.thaw();
}

#[test]
fn a_slow_command_costs_no_refresh_whatever_became_of_the_replica() {
    for fate in ["lives", "dies", "freezes"] {
        let (primary, mut replica) = pair(&[LONG_GRACE]);
        let [mut holder, mut newcomer] = [(); 2].map(|()| primary.connect());
        hold(&mut holder, "holder");
        stall(&primary, &Server::start(), || {
            match fate {
                "dies" => replica.kill(),
                "freezes" => replica.freeze(),
                _ => {}
            }
            holder.send(format!("SEM.REFRESH {NAME} holder"));
            newcomer.send("SEM.ACQUIRE other LIMIT 1 BLOCK 0");
        });
        assert!(holder.receive().int() > 0, "{fate}");
        assert_eq!(newcomer.receive()["used"], 1, "{fate}");
    }
}

#[test]
fn the_requests_in_its_buffers_get_nothing_before_it_has_heard_from_its_replica() {
    let (primary, replica) = pair(&[]);
    let [mut checker, mut newcomer] = [(); 2].map(|()| primary.connect());
    let token = hold(&mut checker, "holder")["token"].int();
    newcomer.ok("PING");
    stall(&primary, &replica, || {
        checker.send(format!("SEM.CHECK {NAME} holder {token}"));
        newcomer.send("SEM.ACQUIRE other LIMIT 1");
    });
    assert_eq!(checker.receive().code(), Some("TRYAGAIN"));
    assert!(newcomer.receive().error().contains("after a stall"));
    wait_until("it has proof again", || primary.log().contains("grace period over"));
    assert!(primary.log().contains("grace period after a stall"));
}

#[test]
fn a_server_without_replicas_has_nothing_to_doubt() {
    let (server, bystander) = (Server::start(), Server::start());
    let mut client = server.connect();
    client.ok("PING");
    stall(&server, &bystander, || client.send(format!("SEM.ACQUIRE {NAME} LIMIT 1")));
    assert_eq!(client.receive()["used"], 1);
}
