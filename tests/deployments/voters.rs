//! Deployments in which a guess about the voters or the replicas would give a permit to two holders, or
//! stop a healthy primary.

use std::fs;

use testbed::{
    Cluster, Connection, Launch, Partition, Sentinels, Server, paths, wait_for, wait_until,
};

use crate::support::*;

const DEFAULT_TTL_MS: i64 = 30_000;

/// A Sentinel of its own for this primary, which is a quorum by itself.
fn lone_sentinel(primary: &Server, lines: &[&str]) -> Server {
    let monitor = format!("sentinel monitor {} 127.0.0.1 {} 1", Sentinels::SERVICE, primary.port());
    let lines = lines.iter().map(|line| line.replace("SERVICE", Sentinels::SERVICE));
    let config = [monitor].into_iter().chain(lines).collect();
    Launch { config, args: vec!["--sentinel".into()], shimmed: true, ..Launch::bare(&[]) }.start()
}

pub fn set_down_after(set: &Sentinels, ms: i64) {
    let line = format!("SENTINEL SET {} down-after-milliseconds {ms}", Sentinels::SERVICE);
    set.sentinels.iter().for_each(|sentinel| _ = sentinel.connect().ok(&line));
}

/// Sentinel closes a server's connections when it changes its role.
fn info(server: &Server, field: &str) -> String {
    wait_for("INFO", || {
        let info = server.connect().try_call("INFO everything").ok()?.text();
        info.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.into()))
    })
}

/// Refreshes the holder's lease on `old` until `new` is the primary, and then until `old` refuses. The last
/// lease that it gave must end within the grace period of `new`.
#[track_caller]
pub fn assert_no_overlap(old: &Server, new: &Server) {
    let mut holds_until = 0;
    let mut refresh = || {
        let reply = old.connect().try_call(format!("SEM.REFRESH {NAME} holder"));
        let expiry = reply.ok().filter(|it| it.code().is_none() && !it.is_nil()).map(|it| it.int());
        holds_until = expiry.unwrap_or(holds_until);
        expiry
    };
    let bystander = Launch::bare(&[]).start();
    let mut clock = bystander.connect();
    let begun_at = clock.now_ms();
    // Each wait has the harness's timeout, which a slow failover may outlast.
    for until in [begun_at + 50_000, i64::MAX] {
        wait_until("a promotion", || {
            refresh();
            info(new, "role") == "master" || clock.now_ms() > until
        });
    }
    let grants_at = clock.now_ms() + info(new, "semaphore_grace_ms").parse::<i64>().unwrap();
    wait_until("the old primary stops", || refresh().is_none_or(|expiry| expiry > grants_at));
    assert!(holds_until <= grants_at, "two holders for {} ms", holds_until - grants_at);
}

/// It refreshes the holder's lease and grants, again and again for this long.
#[track_caller]
fn assert_serves_for(client: &mut Connection, ms: i64, mut meanwhile: impl FnMut()) {
    let until = client.now_ms() + ms;
    wait_until("the time has passed", || {
        meanwhile();
        assert!(!client.ok("SEM.ACQUIRE {free} LIMIT 1000 TTL 1 BLOCK 20000").is_nil());
        client.ok(format!("SEM.REFRESH {NAME} holder")).int() - DEFAULT_TTL_MS > until
    });
}

#[test]
fn a_replica_in_its_first_sync_can_replace_its_primary() {
    let primary = Launch::shimmed(&["rdb-key-save-delay 1000000"]).start();
    primary.connect().ok("DEBUG POPULATE 100");
    let replica = Launch::shimmed(&[&format!("replicaof 127.0.0.1 {}", primary.port())]).start();
    wait_until("it connects", || info(&primary, "connected_slaves") == "1");
    let sentinel = lone_sentinel(&primary, &["sentinel down-after-milliseconds SERVICE 3000"]);
    hold_under_voters(&primary, 1);
    let _cut = Partition::between([&primary], [&replica, &sentinel]);
    assert_no_overlap(&primary, &replica);
}

#[test]
fn a_replaced_primary_that_returns_with_one_of_its_replicas_serves_nothing() {
    let mut set = Sentinels::start(&[NOT_ELIGIBLE, "save 3600 1"]);
    hold_under_voters(&set.nodes[0], 3);
    for node in [0, 2] {
        set.nodes[node].shut_down("");
    }
    set.nodes[1].connect().ok("CONFIG SET replica-priority 1");
    assert_eq!(set.successor_of(0), 1);
    for node in [0, 2] {
        set.nodes[node].restart();
    }
    wait_until("it is demoted", || {
        for call in [format!("SEM.ACQUIRE {NAME} LIMIT 9"), format!("SEM.CHECK {NAME} holder 1")] {
            let reply = set.nodes[0].connect().try_call(call);
            assert!(reply.as_ref().ok().is_none_or(|it| it.code().is_some()), "{reply:?}");
        }
        info(&set.nodes[0], "role") == "slave"
    });
}

#[test]
fn a_primary_that_is_promoted_again_without_having_been_demoted_has_a_grace_period() {
    let (primary, mut replica) = pair(&[]);
    let sentinel = lone_sentinel(&primary, &["sentinel down-after-milliseconds SERVICE 2000"]);
    hold_under_voters(&primary, 1);
    primary.freeze();
    wait_until("the switch", || sentinel.log().contains("+switch-master"));
    replica.kill();
    primary.thaw();
    wait_until("the switch back", || sentinel.log().matches("+switch-master").count() == 2);
    wait_until("it has heard", || info(&primary, "semaphore_grace_reason") == "promotion");
    assert_eq!(info(&primary, "role"), "master");
}

#[test]
fn a_replicaof_no_one_that_changes_nothing_leaves_the_next_failover_safe() {
    let set = Sentinels::start(&[NOT_ELIGIBLE]);
    set.nodes[1].connect().ok("CONFIG SET replica-priority 1");
    let mut client = hold_under_voters(&set.nodes[0], 3);
    let mut sentinel = set.sentinels[0].connect();
    wait_until("Sentinel finds a replica", || {
        client.pipeline(["MULTI", "REPLICAOF NO ONE", "EXEC"]);
        sentinel.call(format!("SENTINEL FAILOVER {}", Sentinels::SERVICE)) == "OK"
    });
    assert_no_overlap(&set.nodes[0], &set.nodes[1]);
}

#[test]
fn one_of_two_shards_is_no_majority() {
    let cluster = Cluster::launch(&Launch::shimmed(&["cluster-node-timeout 60000"]));
    let home = cluster.primary_of(NAME);
    let slots = ["0 5460", "5461 10922", "10923 16383"][(home + 1) % 3];
    let [remove, add] = ["DEL", "ADD"].map(|verb| format!("CLUSTER {verb}SLOTSRANGE {slots}"));
    // The third shard takes the second one's slots, under an epoch that beats all others.
    let mut heir = cluster.nodes[(home + 2) % 3].connect();
    heir.pipeline(["MULTI", "CLUSTER BUMPEPOCH", &remove, &add, "EXEC"]);
    let mut client = cluster.nodes[home].connect();
    wait_until("two shards serve every slot", || {
        let info = client.ok("CLUSTER INFO").text();
        ["state:ok", "size:2", "slots_ok:16384"].iter().all(|part| info.contains(part))
    });
    hold_under_voters(&cluster.nodes[home], 2);
    let _cut = Partition::around(&[cluster.nodes[home].port()], &cluster.nodes);
    cluster.nodes[home + 3].connect().ok("CLUSTER FAILOVER TAKEOVER");
    assert_no_overlap(&cluster.nodes[home], &cluster.nodes[home + 3]);
}

#[test]
fn of_two_replicas_behind_one_address_neither_answers_for_the_other() {
    let set = Sentinels::launch(&Launch::shimmed(&[NOT_ELIGIBLE]));
    for replica in &set.nodes[1..] {
        let announce = format!("CONFIG SET replica-announce-port {}", set.nodes[1].port());
        replica.connect().pipeline([&announce, "CLIENT KILL TYPE master"]);
        replica.wait_in_sync(&set.nodes[0]);
    }
    let mut client = hold_under_voters(&set.nodes[0], 3);
    let cut = Partition::around(&[set.nodes[0].port(), set.nodes[2].port()], set.servers());
    let long = client.call(format!("SEM.ACQUIRE {NAME} LIMIT 9 OWNER long PERSIST"));
    assert!(matches!(long.code(), Some("TRYAGAIN" | "SEMGRACE")), "{long:?}");
    wait_for_reason(&mut client, "role_in_doubt");
    cut.heal();
}

#[test]
fn a_grace_period_keeps_its_end_when_the_default_ttl_is_lowered() {
    let mut server = Server::start();
    let expires_at = server.connect().ok(format!("SEM.ACQUIRE {NAME} LIMIT 1"))["expires_at"].int();
    let mut client = crash(&mut server);
    client.ok("CONFIG SET semaphore.default-ttl 2000");
    assert!(assert_in_grace(&mut client, "restart") + client.now_ms() > expires_at);
}

/// A hello that names another server as the primary.
fn forged_hello(id: &str) -> String {
    format!("PUBLISH __sentinel__:hello 127.0.0.1,1,{id},9,{},127.0.0.1,1,9", Sentinels::SERVICE)
}

#[test]
fn a_hello_that_the_server_refuses_changes_nothing_even_with_a_real_sentinels_id() {
    let primary = Server::start();
    let sentinel = lone_sentinel(&primary, &[]);
    let id = sentinel.connect().ok("SENTINEL MYID").text();
    let mut client = hold_under_voters(&primary, 1);
    client.ok("ACL SETUSER mute on >pw +ping");
    let mut mute = primary.connect();
    mute.ok("AUTH mute pw");
    // Those who are connected stay logged in.
    client.ok("CONFIG SET requirepass secret");
    let mut stranger = primary.connect();
    assert_eq!(stranger.call(forged_hello(&id)).code(), Some("NOAUTH"));
    assert_eq!(mute.call(forged_hello(&id)).code(), Some("NOPERM"));
    client.pipeline(["MULTI", &forged_hello(&id), "DISCARD"]);
    assert_serves_for(&mut client, 500, || {});
    assert!(!primary.log().contains("name another server"));
}

#[test]
fn a_user_who_may_only_publish_and_subscribe_is_no_sentinel() {
    let server = Server::start();
    let mut client = server.connect();
    client.ok(format!("SEM.ACQUIRE {NAME} LIMIT 1 OWNER holder"));
    client.ok("ACL SETUSER chat on >pw &* +@pubsub +client|setname");
    let [mut listener, mut speaker] = [(); 2].map(|()| server.connect());
    listener.pipeline([
        "AUTH chat pw",
        "CLIENT SETNAME sentinel-01234567-pubsub",
        "SUBSCRIBE __sentinel__:hello",
    ]);
    speaker.ok("AUTH chat pw");
    assert_serves_for(&mut client, 2500, || _ = speaker.ok(forged_hello("0123456789")));
    assert_eq!(client.info_int("semaphore_voters"), 0);
}

#[test]
fn only_the_primary_can_claim_a_handover() {
    let (mut primary, replica) = pair(&[]);
    primary.kill();
    let mut client = replica.connect();
    let (stream, now) = (client.info("master_replid"), client.now_ms());
    let mut impostor = replica.connect();
    impostor.ok(format!("CLIENT SETNAME semaphore:{stream}:35000:0:1:{now}"));
    drop(impostor);
    wait_until("it has gone", || !client.ok("CLIENT LIST").text().contains("name=semaphore:"));
    client.ok("REPLICAOF NO ONE");
    assert_in_grace(&mut client, "promotion");
}

#[test]
fn sentinels_are_heard_under_another_name_for_publish() {
    let primary = Server::with(&["rename-command PUBLISH SAY"]);
    let _sentinel = lone_sentinel(&primary, &["sentinel rename-command SERVICE PUBLISH SAY"]);
    hold_under_voters(&primary, 1);
}

#[test]
fn slow_commands_beside_a_dead_replica_lose_no_refresh() {
    let mut set = Sentinels::start(&[NOT_ELIGIBLE]);
    set_down_after(&set, 30_000);
    let mut client = hold_under_voters(&set.nodes[0], 3);
    set.nodes[2].kill();
    wait_until("it is dropped", || client.info_int("semaphore_replicas_out_of_sync") == 1);
    let mut slow = set.nodes[0].connect();
    assert_serves_for(&mut client, 8000, || _ = slow.ok("DEBUG SLEEP 0.7"));
}

#[test]
fn an_ordinary_refresh_after_a_stall_does_not_wait_for_a_dead_replica_to_be_dropped() {
    let mut set = Sentinels::start(&[NOT_ELIGIBLE]);
    set_down_after(&set, 30_000);
    let mut client = hold_under_voters(&set.nodes[0], 3);
    // Hellos that a stall holds up keep the replica in sync for longer than a refresh may wait.
    set.nodes[2].kill();
    let replies = client.pipeline(["DEBUG SLEEP 3", &format!("SEM.REFRESH {NAME} holder")]);
    assert!(replies[1].int() > 0);
}

#[test]
fn a_sentinel_that_restarts_with_new_ids_stays_one_voter() {
    let mut set = Sentinels::start(&[NOT_ELIGIBLE]);
    let mut client = hold_under_voters(&set.nodes[0], 3);
    set.nodes[2].kill();
    for _ in 0..3 {
        set.sentinels[2].kill();
        let path = set.sentinels[2].dir().join("redis.conf");
        let config = fs::read_to_string(&path).unwrap();
        let kept: Vec<_> =
            config.lines().filter(|line| !line.starts_with("sentinel myid")).collect();
        fs::write(path, kept.join("\n")).unwrap();
        set.sentinels[2].restart();
        assert_serves_for(&mut client, 3000, || {});
    }
    set.sentinels[2].kill();
    assert_serves_for(&mut client, 5000, || {});
    wait_until("it counts three", || client.info_int("semaphore_voters") == 3);
}

#[test]
fn a_module_that_is_loaded_after_an_earlier_failover_serves_once_it_is_greeted() {
    let primary = Launch::bare(&[]).start();
    let sentinel =
        lone_sentinel(&primary, &["sentinel config-epoch SERVICE 2", "sentinel current-epoch 2"]);
    let mut client = primary.connect();
    wait_until("it is watched", || client.info_int("pubsub_channels") == 1);
    client.ok(format!("MODULE LOAD {}", paths::module().display()));
    hold_under_voters(&primary, 1);
    assert!(!primary.log().contains("after a promotion"), "{}", sentinel.log());
}
