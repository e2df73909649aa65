//! Grants that their caller could not use.

use testbed::{Connection, Server, wait_until};

use crate::support::*;

fn as_app(server: &Server) -> Connection {
    server.connect().ok("ACL SETUSER app reset on nopass ~* +@all");
    let mut app = server.connect();
    app.ok("AUTH app any");
    app
}

#[test]
fn a_user_that_loses_a_permission_while_it_waits_gets_nothing() {
    let (server, mut redis) = start();
    for loss in ["resetkeys", "resetkeys ~s ~s:fencing", "resetkeys %R~*", "-sem.acquire"] {
        redis.ok("SEM.RESET s");
        redis.take("LIMIT 1 OWNER holder");
        let mut listener = as_app(&server);
        let mut parked = server.park_on(as_app(&server), "SEM.ACQUIRE s LIMIT 1 BLOCK 0");
        let inbox = format!("box-{}", listener.ok("CLIENT ID").int());
        listener.pipeline([
            format!("SEM.LISTEN {inbox}"),
            format!("SEM.ACQUIRE s LIMIT 1 BLOCK 0 INBOX {inbox}"),
        ]);
        let mut next = wait(&server, "LIMIT 1 OWNER next");
        redis.ok(format!("ACL SETUSER app {loss}"));
        redis.ok("SEM.RELEASE s holder");
        assert_eq!(parked.receive().code(), Some("NOPERM"), "{loss}");
        let events = listener.ok(format!("SEM.LISTEN {inbox} BLOCK 0"));
        assert!(events.list()[0]["error"].text().starts_with("NOPERM"), "{loss}");
        assert!(next.receive()["waited"].int() < 25_000, "{loss}");
    }
}

/// Leaves a client that reads nothing with megabytes of replies, and some 200 bytes of room in the last
/// block of them. The server checks its limit when it needs another block.
fn pile_up_replies(redis: &mut Connection, stuck: &mut Connection) {
    let list = format!("CLIENT LIST ID {}", stuck.ok("CLIENT ID").int());
    let mut sent = 0;
    let mut bytes_after = |call: String| -> usize {
        sent += 1;
        stuck.send(call);
        stuck.send("INCR done");
        wait_until("it has run", || redis.ok("GET done") == sent.to_string().as_str());
        let line = redis.ok(&list).text();
        line.split(' ').find_map(|field| field.strip_prefix("omem=")?.parse().ok()).unwrap()
    };
    let echo = |length| format!("ECHO {}", "x".repeat(length));
    // The first few go into the socket, and a block that is allocated to fit has room to spare.
    let piled = (0..300).map(|_| bytes_after("GETRANGE large 0 -1".into())).last().unwrap();
    let block = (0..).map(|_| bytes_after(echo(80))).find(|&bytes| bytes > piled).unwrap() - piled;
    // Newer servers copy only short strings.
    (0..4).for_each(|_| _ = bytes_after(echo((block - 400) / 4)));
}

/// Says whether the grant came before the server noticed the excess by itself.
fn trip_the_output_limit(way: &str) -> bool {
    let (server, mut redis) = start();
    redis.call_args(&["SET", "large", &"x".repeat(60_000)]);
    redis.ok("SEM.SETLIMIT s 0");
    let mut stuck = server.connect();
    pile_up_replies(&mut redis, &mut stuck);
    let ask = format!("SEM.ACQUIRE s OWNER {} TTL 30000 BLOCK 0", "o".repeat(512));
    match way {
        "at once" => {}
        "parked" => stuck.send(&ask),
        _ => ["SEM.LISTEN box", &format!("{ask} INBOX box"), "SEM.LISTEN box BLOCK 0"]
            .into_iter()
            .for_each(|call| stuck.send(call)),
    }
    wait_until("it is parked", || way == "at once" || redis.info_int("blocked_clients") == 1);

    redis.ok("MULTI");
    redis.call_args(&["CONFIG", "SET", "client-output-buffer-limit", "normal 1mb 0 0"]);
    redis.ok("SEM.SETLIMIT s 1");
    redis.ok("EXEC");
    if way == "at once" {
        drop(stuck.try_send(ask));
    }
    wait_until("it is closed", || server.log().contains("output buffer limits"));
    wait_until("nothing is held", || redis.status("holders") == 0 && redis.status("waiters") == 0);
    assert_eq!(redis.info_int("semaphore_released"), redis.info_int("semaphore_granted"), "{way}");
    redis.info_int("semaphore_granted") == 1
}

#[test]
fn a_grant_whose_reply_trips_the_output_limit_is_taken_back() {
    for way in ["at once", "parked", "listening"] {
        wait_until(way, || trip_the_output_limit(way));
    }
}
