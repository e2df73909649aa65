//! The module's file in `dir`, as a stored format.

use std::fs;
use std::path::PathBuf;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use testbed::{Launch, Server, paths, wait_until};

use crate::support::*;

fn files(server: &Server) -> Vec<PathBuf> {
    files_ending_in("marker", server.dir())
}

/// The file comes from a server that was killed after these calls, the first of them in database 3:
/// `SEM.ACQUIRE a LIMIT 5 OWNER heavy PERMITS 3 PERSIST GROUP acme`,
/// `SEM.ACQUIRE b LIMIT 2 OWNER seat SLOT PERMITS 2 PERSIST`,
/// `SEM.ACQUIRE c LIMIT 1 OWNER gone PERSIST`, `SEM.RELEASE c gone`, the same acquire on `d`, `SEM.RESET d`.
#[test]
fn a_file_in_format_1_opens_whole() {
    let mut server = Server::with(&[BRIEF_GRACE]);
    server.kill();
    let fixture = paths::root().join("tests/deployments/fixtures/journal-format-1.bin");
    fs::copy(fixture, server.dir().join("semaphore-fixture-1.marker")).unwrap();
    server.restart();
    let mut client = server.connect();
    for name in ["c", "d"] {
        assert_eq!(client.ok(format!("SEM.ACQUIRE {name} LIMIT 1 BLOCK 0"))["used"], 1);
    }
    let seat = &client.ok("SEM.STATUS b OWNER seat")["lease"];
    assert!(seat["slots"].list() == [0, 1] && seat["expires_at"] == -1, "{seat:?}");
    client.ok("SELECT 3");
    assert_eq!(client.ok("SEM.STATUS a GROUP acme")["group_used"], 3);
}

#[test]
fn an_empty_marker_or_a_file_of_a_newer_format_means_a_crash() {
    for contents in ["", "redis-semaphore journal 99\n..."] {
        let mut server = Server::with(&[LONG_GRACE]);
        server.shut_down("");
        fs::write(server.dir().join(format!("semaphore-{}.marker", "a".repeat(40))), contents)
            .unwrap();
        server.restart();
        assert_in_grace(&mut server.connect(), "restart");
    }
}

#[test]
fn a_torn_record_costs_only_itself_and_a_torn_stop_is_a_crash() {
    for (cut, garbage) in [(1, ""), (3, "\0\0\0\0\0\0\0\0"), (2, "\x01\x7f\x7f noise")] {
        let mut server = Server::with(&[BRIEF_GRACE]);
        let token = persist(&mut server.connect());
        server.shut_down("SAVE");
        fs::remove_file(server.dir().join("dump.rdb")).unwrap();
        let [file] = &files(&server)[..] else { panic!("{:?}", files(&server)) };
        let bytes = fs::read(file).unwrap();
        fs::write(file, [&bytes[..bytes.len() - cut], garbage.as_bytes()].concat()).unwrap();
        server.restart();
        assert_persists(&mut server.connect(), token);
        assert!(server.log().contains("grace period after a restart that may have lost leases"));
    }
}

/// Crashes a server that has three long leases, and changes its journal where `text` stands. Asserts
/// that the next start reports the damage and keeps the file, and gives the leases that it still has.
fn kept_after_damage(text: &str, change: fn(&mut [u8])) -> Vec<&'static str> {
    let names = ["first", "second", "third"];
    let mut server = Server::with(&[LONG_GRACE]);
    for name in names {
        server.connect().ok(format!("SEM.ACQUIRE {name} LIMIT 1 OWNER a PERSIST"));
    }
    server.kill();
    let [file] = &files(&server)[..] else { panic!("{:?}", files(&server)) };
    let mut bytes = fs::read(file).unwrap();
    let at = bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap();
    change(&mut bytes[at..at + text.len()]);
    fs::write(file, &bytes).unwrap();

    server.restart();
    let mut client = server.connect();
    assert_in_grace(&mut client, "restart");
    let warning =
        format!("{}\" is damaged or in a newer format", file.file_name().unwrap().display());
    assert!(server.log().contains(&warning), "{}", server.log());
    assert_eq!(client.info_int("semaphore_damaged_journals"), 1);
    wait_until("the file is renamed", || !file.exists());
    assert_eq!(fs::read(file.with_extension("damaged")).unwrap(), bytes);

    // The leases are in the new journal by now, and the renamed file is not read again.
    let mut client = crash(&mut server);
    assert_eq!(client.info_int("semaphore_damaged_journals"), 0);
    names.into_iter().filter(|name| client.ok(format!("SEM.STATUS {name}"))["used"] == 1).collect()
}

#[test]
fn a_flipped_bit_is_reported_and_costs_only_its_record() {
    assert_eq!(kept_after_damage("second", |name| name[0] ^= 1), ["first", "third"]);
}

#[test]
fn a_newer_format_is_reported_and_its_readable_leases_are_kept() {
    let kept = kept_after_damage("journal 1", |line| line.copy_from_slice(b"journal 2"));
    assert_eq!(kept, ["first", "second", "third"]);
}

#[test]
fn its_size_follows_the_live_long_leases() {
    let mut server = Server::with(&[BRIEF_GRACE]);
    let mut client = server.connect();
    let token = persist(&mut client);
    let churn = "for round = 1, 5000 do
        redis.call('SEM.ACQUIRE', KEYS[1], 'LIMIT', 1, 'OWNER', round, 'PERSIST', 'INBOX', 'box')
        redis.call('SEM.RELEASE', KEYS[1], round)
    end";
    client.ok("SEM.LISTEN box");
    for _ in 0..8 {
        assert!(client.call_args(&["EVAL", churn, "1", "churn"]).is_nil());
    }
    // All 80,000 records would take 2.8 MB.
    wait_until(
        "the file is small again",
        || matches!(&files(&server)[..], [file] if fs::metadata(file).is_ok_and(|file| file.len() < 500_000)),
    );
    assert_persists(&mut crash(&mut server), token);
}

#[test]
fn on_a_full_disk_long_leases_are_refused_and_nothing_is_lost() {
    // A write beyond the limit on a file's size fails as it would on a full disk.
    let wrapper = ["sh", "-c", "trap '' XFSZ; exec \"$@\"", "sh"].map(Into::into).into();
    let mut server = Launch { wrapper, ..Launch::with_module(&[BRIEF_GRACE]) }.start();
    let pid = Pid::from_raw(server.pid() as i32);
    let limit_files_to =
        |current| prlimit(pid, Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    let mut client = server.connect();
    let token = persist(&mut client);

    limit_files_to(Some(10));
    for _ in 0..2 {
        assert_eq!(
            client.call("SEM.ACQUIRE unnoted LIMIT 1 OWNER a PERSIST").code(),
            Some("TRYAGAIN")
        );
    }
    assert_eq!(client.info_int("semaphore_crash_detection"), 0);
    assert_eq!(client.ok("SEM.ACQUIRE unnoted LIMIT 1 TTL 1 BLOCK 0")["used"], 1);
    assert_eq!(files(&server).len(), 1);

    limit_files_to(None);
    wait_until("it recovers", || {
        client.call("SEM.ACQUIRE later LIMIT 1 OWNER a PERSIST").code().is_none()
    });
    let mut client = crash(&mut server);
    assert_persists(&mut client, token);
    assert_eq!(
        (
            client.ok("SEM.STATUS later")["used"].int(),
            client.ok("SEM.STATUS unnoted")["used"].int()
        ),
        (1, 0)
    );
}

#[test]
fn servers_that_share_a_folder_keep_out_of_each_others_files() {
    let mut crashed = Server::with(&[BRIEF_GRACE]);
    let token = persist(&mut crashed.connect());
    crashed.kill();
    let args = ["--dir", crashed.dir().to_str().unwrap(), "--dbfilename", "other.rdb"]
        .map(String::from)
        .into();
    let neighbour = Launch { args, ..Launch::with_module(&[LONG_GRACE]) }.start();
    assert_eq!(hold(&mut neighbour.connect(), "a")["used"], 1);
    crashed.restart();
    assert_persists(&mut crashed.connect(), token);
}

#[test]
fn servers_that_share_a_folder_and_both_crash_each_get_their_own_leases_back() {
    let first = Server::with(&[BRIEF_GRACE]);
    let args = vec!["--dir".into(), first.dir().to_str().unwrap().into()];
    let second = Launch { args, ..Launch::with_module(&[BRIEF_GRACE]) }.start();
    let mut servers = [first, second];
    let take = |server: &Server| {
        let call = format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER {} PERSIST BLOCK 0", server.port());
        server.connect().ok(call)["token"].clone()
    };
    let tokens = servers.each_ref().map(take);
    for order in [[0, 1], [1, 0]] {
        servers.iter_mut().for_each(Server::kill);
        for index in order {
            servers[index].restart();
            let mut client = servers[index].connect();
            // By then it has removed the files that it takes for its own.
            wait_for_reason(&mut client, "none");
            client.ok("SEM.ACQUIRE synced LIMIT 1 OWNER a PERSIST BLOCK 0");
            let status = client.ok(format!("SEM.STATUS {NAME} FULL"));
            let [lease] = status["leases"].list() else { panic!("{status:?}") };
            assert_eq!(lease["owner"].text(), servers[index].port().to_string());
            assert_eq!(lease["token"], tokens[index]);
        }
    }
}
