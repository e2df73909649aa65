//! The manual's ACL users, and its small server with TLS. tests/packages has the other clients.

use std::fs;
use std::process::Command;

use tempfile::TempDir;
use testbed::{Launch, Port, Server, wait_until};

use crate::manual::{blocks, users};
use crate::support::*;

/// Each script has the semaphore in `$N`, and another with the same hash tag in `$M`.
const HOLD: &str = r#"
redis-sem run "$N" --slot --group tenant --and "$M" -- true
redis-sem run "$N" --hold-at-least 1ms -- true
owner=$(redis-sem acquire "$N" --ttl 1m)
redis-sem refresh "$N" "$owner"
redis-sem run "$N" --timeout 100ms -- true || [ $? = 75 ]
redis-sem release "$N" "$owner""#;
const LOOK: &str = r#"
redis-sem status "$N" | grep -F "0 of 1 in use"
redis-sem list | grep -F "$N""#;
const WATCH: &str = r#"
redis-sem top --once
redis-sem exporter "$N" --listen "127.0.0.1:$PORT" &
trap "kill $!" EXIT
until exec 3<> "/dev/tcp/127.0.0.1/$PORT"; do kill -0 $!; sleep 0.05; done 2> /dev/null
printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
metrics=$(cat <&3)
grep -F "$N" <<< "$metrics"
grep grace <<< "$metrics""#;
const OPERATE: &str = r#"
redis-sem doctor --user app "$N"
redis-sem endgrace
redis-sem acquire "$N" --ttl 1m --owner job
redis-sem revoke "$N" job
redis-sem reset "$N"
redis-sem run "$N" -- sh -c 'setsid redis-sem evict "$N" "$SEM_OWNER" --timeout 1ms; sleep 60' || [ $? = 76 ]
redis-sem drain "$N"
redis-sem limit "$N" none
redis-sem limit "$N" 2
redis-sem limit "$N" -1"#;

fn as_user(user: &str, server: &Server, name: &str, script: &str) -> Command {
    let mut command = bash(script, &program());
    command.env("REDIS_URL", server.url().replace("//", &format!("//{user}:change-me@")));
    command.env("N", name).env("M", format!("{name}:more"));
    command
}

/// Also checks that the server has logged no denial that a script ignored.
fn each_user_does_its_job(nodes: &[Server], names: &[&str]) {
    for name in names {
        let port = Port::reserve();
        for (user, scripts) in [
            ("operator", &[HOLD, OPERATE, LOOK, WATCH][..]),
            ("app", &[HOLD, LOOK]),
            ("dashboard", &[LOOK, WATCH]),
        ] {
            let mut command = as_user(user, &nodes[0], name, &scripts.concat());
            output(command.env("PORT", port.number().to_string()));
        }
    }
    for node in nodes {
        let mut admin = node.connect();
        admin.ok("AUTH admin change-me");
        let denials = admin.ok("ACL LOG");
        assert!(denials.list().is_empty(), "{denials:?}");
    }
}

fn server_with_users() -> Server {
    Server::with(&Vec::from_iter(users().lines()))
}

#[test]
fn each_user_runs_its_subcommands_on_every_form_of_name() {
    each_user_does_its_job(
        &[server_with_users()],
        &["sem:app:jobs", "{sem:app:jobs}", "{sem:app}:jobs"],
    );
}

#[test]
fn each_user_runs_its_subcommands_in_a_cluster() {
    let cluster = cluster(&Launch::with_module(&[]));
    for node in &cluster.nodes {
        let mut client = node.connect();
        client.ok("CONFIG SET masteruser admin masterauth change-me");
        for user in users().lines().rev() {
            client.ok(user.replacen("user", "ACL SETUSER", 1));
        }
    }
    each_user_does_its_job(&cluster.nodes, &["{sem:app:jobs}", "sem:app:{tenant}:jobs"]);
}

#[test]
fn no_user_may_do_more_than_its_job() {
    let server = server_with_users();
    let mut client = server.connect();
    assert_eq!(client.call("SEM.STATUS sem:app:jobs").code(), Some("NOAUTH"));
    for (user, calls) in [
        (
            "app",
            &[
                "SEM.STATUS sem:other",
                "SEM.STATUS {sem:apple}",
                "SEM.SETLIMIT sem:app:a 9",
                "SEM.ENDGRACE",
            ][..],
        ),
        (
            "dashboard",
            &["SEM.ACQUIRE sem:app:a LIMIT 1", "SEM.RELEASE sem:app:a x", "SEM.STATUS other"],
        ),
        ("operator", &["SEM.RESET other", "CONFIG SET maxmemory 1"]),
    ] {
        client.ok(format!("AUTH {user} change-me"));
        for call in calls.iter().chain(&["CLIENT PAUSE 1", "DEL sem:app:a", "FLUSHALL"]) {
            assert_eq!(client.call(call).code(), Some("NOPERM"), "{user}: {call}");
        }
    }
}

#[test]
fn the_server_beside_a_hosted_redis_serves_over_tls_only() {
    let (etc, port) = (TempDir::new().unwrap(), Port::reserve());
    let [sh, conf] = ["sh", "conf"].map(|language| {
        let here = |block: String| {
            let block = block.replace("6379", &port.number().to_string());
            block.replace("/etc/redis", etc.path().to_str().unwrap())
        };
        Vec::from_iter(
            blocks("start/install.md", "Beside a hosted Redis", language).into_iter().map(here),
        )
    });
    let step = |script| {
        let variables = [("HOST", "localhost"), ("PASSWORD", "change-me")];
        output(bash(script, &program()).envs(variables).current_dir(&etc))
    };
    step(&sh[0]);
    fs::write(etc.path().join("users.acl"), users()).unwrap();
    // The harness keeps it on loopback, and would open a plain port after these lines.
    let config = Vec::from_iter(conf[0].lines());
    let plain = config.iter().find_map(|line| line.strip_prefix("port ")).unwrap();
    let server =
        Launch { args: vec!["--port".into(), plain.into()], ..production(&config) }.spawn();
    wait_until("the server is ready", || server.log().contains("Ready to accept"));

    wait_until("it tells of its grace period", || {
        server.log().contains("no record of a clean stop")
    });
    assert!(step(&sh[1]).contains("it works"));
    assert!(testbed::Connection::open(server.port()).is_err());
}
