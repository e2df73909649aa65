//! What the module assumes of the server, and how it says so when that is wrong.

use std::path::PathBuf;

use tempfile::TempDir;
use testbed::{Launch, paths};

use crate::support::*;

fn odd_server(folder: &TempDir, module: PathBuf, oddity: &str) -> Launch {
    Launch {
        module: Some(compile_shim("odd_server.c", folder.path())),
        env: vec![("REAL_MODULE".into(), module.into()), ("ODDITY".into(), oddity.into())],
        ..Launch::bare(&[])
    }
}

#[test]
fn a_server_that_lacks_a_call_or_is_too_old_is_refused_by_name() {
    let folder = TempDir::new().unwrap();
    for oddity in ["RedisModule_SetAbsExpire", "RedisModule_ZsetRem", "RedisModule_Scan", "7.0.5"] {
        let mut server = odd_server(&folder, paths::module(), oddity).spawn();
        assert!(!server.wait_exit().success());
        let log = server.log();
        assert!(log.contains("not loaded: it needs Redis 7.0.6 or later"), "{log}");
        assert!(oddity == "7.0.5" || log.contains(&format!("lacks {oddity}")), "{log}");
    }
}

#[test]
fn an_allocator_that_aligns_to_eight_bytes_will_do() {
    let folder = TempDir::new().unwrap();
    // The debug build checks the alignment of what it reads.
    for module in [paths::module(), paths::debug_module()] {
        let server = odd_server(&folder, module, "unaligned").start();
        let mut client = server.connect();
        let ask = |index| format!("SEM.ACQUIRE s{index} LIMIT 1 TTL {LONG} BLOCK 0 BIND");
        client.pipeline((0..20).map(ask));
        let waiters: Vec<_> = (0..20).map(|index| server.park(ask(index))).collect();
        drop(client);
        for mut waiter in waiters {
            assert_eq!(waiter.receive()["used"], 1);
        }
    }
}

#[test]
fn the_log_says_when_the_module_is_named_twice() {
    let again = format!("loadmodule {:?}", paths::module());
    let mut server = Launch::with_module(&[&again]).spawn();
    assert!(!server.wait_exit().success());
    assert!(server.log().contains("the module semaphore is loaded already"), "{}", server.log());
}

#[test]
fn a_second_module_load_leaves_the_first_at_work() {
    let server = testbed::Server::start();
    let mut client = server.connect();
    hold(&mut client, "holder");
    let mut waiter = server.park(wait_as("waiter"));
    assert_eq!(
        client.call(format!("MODULE LOAD {}", paths::module().display())).code(),
        Some("ERR")
    );
    client.ok(format!("SEM.RELEASE {NAME} holder"));
    assert_eq!(waiter.receive()["owner"], "waiter");
}
