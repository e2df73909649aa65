//! Further semaphores, several slots and groups.

use serde_json::json;
use testbed::Server;

use crate::support::*;

const OTHER: &str = "{jobs}:other";

#[test]
fn two_permits_get_two_slots() {
    let (server, script) = (Server::start(), "echo $SEM_SLOT $SEM_SLOTS started; read line");
    let start =
        |permits| running(&server.url(), &format!("--limit 4 --permits {permits} --slot"), script);
    let (mut first, second) = (start(1), start(1));
    first.let_finish().succeeds();
    let both = start(2);
    assert_eq!([second.stdout(), both.stdout()], ["1 1 started\n", "0 0,2 started\n"]);
    let table = output(&server.url(), &format!("status {NAME}"));
    assert!(rows(&table).iter().any(|row| row.get(1..3) == Some(&["2", "0,2"])), "{table}");
}

#[test]
fn further_semaphores_have_their_own_options_and_variables() {
    let server = Server::start();
    let options =
        format!("--limit 3 --and {OTHER} --limit 8 --slot --permits 2 --and third --slot");
    let script = "echo ${SEM_SLOTS-none} $SEM_NAME_2 $SEM_TOKEN_2 $SEM_SLOTS_2 $SEM_SLOT_3 started; \
        read line";
    let mut job = running(&server.url(), &options, script);
    let look = |name| server.connect().ok(format!("SEM.STATUS {name}"));
    let counts = || [NAME, OTHER, "third"].map(|name| look(name)["used"].int());
    assert_eq!(counts(), [1, 2, 1]);
    assert_eq!([NAME, OTHER, "third"].map(|name| look(name)["limit"].int()), [3, 8, 1]);
    let token = look(OTHER)["token"].int();
    assert_eq!(job.let_finish().succeeds(), format!("none {OTHER} {token} 0,1 0 started\n"));
    assert_eq!(counts(), [0; 3]);

    let inner = format!("'{BINARY}' run inner -- sh -c 'env | grep ^SEM_ | cut -d= -f1 | sort'");
    let variables = run(&server.url(), &options, &inner).succeeds();
    assert_eq!(variables, "SEM_NAME\nSEM_OWNER\nSEM_TOKEN\n");
}

#[test]
fn it_waits_for_all_and_stops_when_any_is_lost() {
    let server = Server::start();
    let mut operator = server.connect();
    operator.ok(format!("SEM.ACQUIRE {OTHER} LIMIT 1 OWNER other TTL 600000"));
    let busy = format!("{OTHER} is busy: 1 of its 1 permits are in use");
    run(&server.url(), &format!("--and {OTHER} --no-wait"), "true").fails(75, &busy);
    let mut job = run(&server.url(), &format!("--and {OTHER} --ttl 10m"), UNTIL_TOLD);
    wait_for_waiters(&server, 1);
    assert_eq!(status(&server)["holders"], 0);
    operator.ok(format!("SEM.RELEASE {OTHER} other"));
    job.wait_for_output("started");
    operator.ok(format!("SEM.RESET {OTHER}"));
    job.fails(76, "lost");
    assert_eq!(status(&server)["holders"], 0);
}

#[test]
fn a_group_keeps_to_its_limit_and_status_shows_it() {
    let server = Server::start();
    let (url, acme) = (server.url(), "--limit 5 --group acme --group-limit 1");
    let _holder = running(&url, acme, UNTIL_TOLD);
    let waiter = run(&url, acme, UNTIL_TOLD);
    wait_for_waiters(&server, 1);
    run(&url, "--limit 5 --group bolt --group-limit 1 --no-wait", "true").succeeds();

    let table = output(&url, &format!("status {NAME}"));
    let cells = rows(&table);
    assert_eq!(cells[2..4], [["GROUP", "LIMIT", "USED", "WAITERS"], ["acme", "1", "1", "1"]]);
    assert_eq!([cells[5][6], cells[6][6]], ["GROUP", "acme"]);
    assert_eq!(
        [&cells[8][5..], &cells[9][5..]],
        [["LIMIT", "WHY", "GROUP"], ["5", "group_limit", "acme"]]
    );
    let object = json_of(&server, &format!("status {NAME}"));
    let group = json!({ "group": "acme", "group_used": 1, "group_waiters": 1, "group_limit": 1, "group_paused": 0 });
    assert_eq!(object["groups"], json!([group]));
    assert_eq!([&object["leases"][0]["group"], &object["queue"][0]["group"]], ["acme"; 2]);

    let said = output(&url, &format!("limit {NAME} 2 --group acme"));
    assert_eq!(said, "{jobs}, group acme: limit 2\n");
    waiter.wait_for_output("started");
    let look = format!("status {NAME} --group acme");
    assert_eq!(rows(&output(&url, &look))[3..], [["acme", "2", "2", "0"]]);
    output(&url, &format!("limit {NAME} none --group acme"));
    let object = json_of(&server, &look);
    assert_eq!([&object["group_limit"], &object["limit"]], [1, 5]);
}

#[test]
fn a_groups_id_stays_text() {
    let server = Server::start();
    let mut command = sem(&server.url(), &format!("run {NAME} --group"));
    let job = Process::start(command.args(["a\tb\x1b[2J", "--", "sh", "-c", UNTIL_TOLD]));
    job.wait_for_output("started");
    let table = output(&server.url(), &format!("status {NAME}"));
    assert_eq!(table.matches(r"a\tb\x1b[2J").count(), 2, "{table}");
}

#[test]
fn mistakes_are_named() {
    let server = Server::start();
    let too_many: String = (0..16).map(|number| format!("--and {number} ")).collect();
    for (options, cause) in [
        ("--group-limit 2", "--group <ID>"),
        ("--group=", "1 to 512 bytes"),
        ("--and {jobs}", "named twice"),
        ("--limit 2 --limit 3", "--limit is given twice"),
        ("--slot --and b --slot --slot", "--slot is given twice"),
        (&too_many, "at most 16"),
    ] {
        run(&server.url(), options, "true").fails(64, cause);
    }
    Process::start(&mut sem(&server.url(), "limit a +1 --group acme")).fails(64, "not +N");
}
