//! Fencing tokens rise, whatever the clock does and whatever becomes of their key.

use redis_semaphore_core::{Command, Error, Key, MAX_TOKEN, Reply, Store};

use crate::server::{START, Server, Shorthands, acquire, name, request, waiting};

fn next_token(server: &mut Server, owner: &str) -> i64 {
    server.take(&name("s"), owner, &request(9, 10)).token
}

#[test]
fn tokens_follow_the_clock_and_rise_when_it_stands_or_steps_back() {
    let mut server = Server::new();
    assert_eq!(next_token(&mut server, "a"), START.unix_us);
    assert_eq!(next_token(&mut server, "b"), START.unix_us + 1);
    server.host.step_wall_clock(-3_600_000_000);
    server.host.keys(&name("s")).delete(Key::Fencing);
    assert_eq!(next_token(&mut server, "c"), START.unix_us + 2);
}

#[test]
fn a_new_process_with_a_slow_clock_goes_on_from_the_stored_token() {
    let mut server = Server::new();
    next_token(&mut server, "a");
    server.save();
    server.shut_down();
    server.host.step_wall_clock(-3_600_000_000);
    server.restart();
    assert_eq!(next_token(&mut server, "b"), START.unix_us + 1);
    server.host.pass(3_600_000_000);
    assert!(
        server.host.keys(&name("s")).exists(Key::Fencing),
        "the clock has not passed the token yet"
    );
    server.host.pass(10_000_000);
    assert!(!server.host.keys(&name("s")).exists(Key::Fencing));
}

#[test]
fn the_last_exact_token_is_issued_and_the_next_is_an_error_for_callers_and_waiters() {
    let (mut server, s, only) = (Server::new(), name("s"), request(1, 10));
    server.take(&s, "a", &only);
    for (connection, owner) in [(1, "b"), (2, "c")] {
        assert_eq!(server.command(connection, &waiting(acquire(&s, owner, &only))), None);
    }
    server.host.keys(&s).put_token(MAX_TOKEN - 1);
    server.wait(20);
    let [(1, Ok(Reply::Granted(last))), (2, Err(Error::BadFencingValue))] = &server.replies[..]
    else {
        panic!("{:?}", server.replies);
    };
    assert_eq!(last.parts[0].token, (1 << 53) - 1);
    assert_eq!(
        server.call(&Command::Acquire(acquire(&s, "d", &only))),
        Err(Error::BadFencingValue)
    );
}
