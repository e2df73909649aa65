//! URLs and logins, and what a user reads when they are wrong.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use redis_semaphore_client::{Client, Credentials, Error, Options};
use testbed::{Cluster, Launch, Port, Proxy, Server, wait_until};

use crate::support::*;

#[test]
fn a_user_needs_only_the_semaphore_commands() {
    let server = Server::start();
    let mut admin = server.connect();
    admin.ok(
        "ACL SETUSER app on >p@ss/1 ~* +select +sem.acquire +sem.listen +sem.refresh +sem.release",
    );
    admin.ok("CONFIG SET requirepass other");
    let url = |login| format!("redis://{login}127.0.0.1:{}/3", server.port());
    let permit = ok(semaphore(&url("app:p%40ss%2F1@")).acquire());
    admin.ok("SELECT 3");
    assert_eq!(admin.ok(format!("SEM.STATUS {NAME}"))["holders"], 1);
    ok(permit.release());
    ok(semaphore(&url(":other@")).status());

    for (login, code) in [("app:hunter2@", "WRONGPASS"), ("", "needs a password")] {
        let error = failure(&url(login));
        assert!(error.to_string().contains(code) && !error.is_transient(), "{error}");
        assert!(!format!("{error} {error:?}").contains("hunter2"));
    }
}

#[test]
fn a_user_who_may_not_listen_is_told_the_step() {
    let server = Server::start();
    server.connect().ok("ACL SETUSER app on >pw ~* +sem.acquire +sem.refresh +sem.release");
    let error = failure(&server.url().replace("//", "//app:pw@"));
    assert_eq!((error.code(), error.is_transient()), (Some("NOPERM"), false));
    assert!(error.to_string().contains("ACL SETUSER USER +sem.listen"), "{error}");
}

#[test]
fn a_unix_socket_works() {
    let server = Server::with(&["unixsocket redis.sock"]);
    let url = format!("unix://{}/redis.sock?db=1", server.dir().display());
    ok(ok(semaphore(&url).acquire()).release());
}

#[test]
fn sentinels_have_a_login_of_their_own() {
    let server = Server::start();
    server.connect().ok("ACL SETUSER app on >data ~* +@all");
    let sentinel = lone_sentinel(&server, "requirepass watch");
    let url = format!("redis://app:data@127.0.0.1:{}/2?sentinel=main", sentinel.port());
    let error = failure(&url);
    assert!(
        error.code() == Some("NOAUTH") && error.to_string().contains("add sentinel_password="),
        "{error}"
    );
    let _permit = ok(semaphore(&format!("{url}&sentinel_password=watch")).acquire());
    let clients = server.connect().ok("CLIENT LIST").text();
    assert!(clients.lines().any(|line| line.contains("user=app") && line.contains("db=2")));
}

#[test]
fn a_url_for_the_wrong_kind_of_server_names_the_cause() {
    let (server, replica) = (Server::start(), Server::start());
    replica.follow(&server);
    let sentinel = lone_sentinel(&server, "");
    for (url, cause) in [
        (sentinel.url(), "add ?sentinel=SERVICE"),
        (sentinel.url() + "?sentinel=mian", "no service named \"mian\""),
        (format!("{}?node=127.0.0.1:{}", server.url(), replica.port()), "standalone"),
        (replica.url(), "READONLY"),
    ] {
        let message = failure(&url).to_string();
        assert!(message.contains(cause), "{url}: {message}");
    }
    assert_eq!(ok(semaphore(&replica.url()).status()).waiters, None);
}

#[test]
fn a_bad_url_is_explained_and_never_quoted() {
    for (url, cause) in [
        ("", "write redis://"),
        ("http://127.0.0.1:6379", "write redis://"),
        ("redis://:hunter2@127.0.0.1:1,127.0.0.1:2", "node=HOST:PORT"),
        ("redis+sentinel://:hunter2@127.0.0.1", "?sentinel=SERVICE"),
        ("redis://:hunter2#@127.0.0.1", "percent-encoded"),
        ("redis://:hunter2@127.0.0.1?sockt_timeout=1", "unknown option \"sockt_timeout\""),
        ("redis://127.0.0.1?socket_timeout=soon", "a number above 0"),
        ("redis://127.0.0.1/first", "database"),
        ("redis://127.0.0.1?keyPrefix=shop:", "names are used as given"),
        ("redis://127.0.0.1?node=127.0.0.1:1,127.0.0.1:2", "one HOST:PORT"),
        ("rediss://127.0.0.1?ssl_ca_certs=/nowhere.pem", "ssl_ca_certs"),
        ("rediss://127.0.0.1?ssl_cert_reqs=never", "write required or none"),
        ("redis://127.0.0.1?ssl_cert_reqs=none", "rediss://"),
        ("rediss://127.0.0.1?sentinel_ssl_ca_path=/", "sentinel_ssl=true"),
    ] {
        let message = Client::open(url).unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains("hunter2"), "{url}: {message}");
    }
}

#[test]
fn a_server_never_reached_fails_without_waiting() {
    let port = Port::reserve();
    let error = failure(&format!("redis://127.0.0.1:{}", port.number()));
    assert!(error.is_transient() && error.to_string().contains(&port.number().to_string()));
}

#[test]
fn a_server_without_the_module_says_how_to_load_it() {
    let server = Launch::bare(&[]).start();
    let error = failure(&server.url());
    assert!(error.to_string().contains("loadmodule") && !error.is_transient(), "{error}");
    assert_eq!(finish(client(&server.url()).list("*")), Err(Error::NoModule));
}

#[test]
fn a_full_server_is_retried_from_the_first_call() {
    let server = Server::start();
    let mut admin = server.connect();
    admin.ok("CONFIG SET maxclients 1");
    let acquire = start(semaphore(&server.url()).acquire());
    wait_until("it is turned away twice", || admin.info_int("rejected_connections") >= 2);
    admin.ok("CONFIG SET maxclients 100");
    ok(acquire.finish().unwrap().release());
}

#[test]
fn a_client_can_be_told_to_wait_for_its_first_server() {
    let mut server = Server::start();
    let proxy = Proxy::to(server.port());
    server.kill();
    let retrying = Options::default().first_contact(Duration::from_secs(600));
    let status = start(Client::open_with(&proxy.url(), retrying).unwrap().semaphore(NAME).status());
    server.restart();
    assert_eq!(status.finish().unwrap().used, 0);
}

#[test]
fn connections_carry_the_client_name_without_a_permission_for_it() {
    let server = Server::start();
    server.connect().ok("ACL SETUSER app on >pw ~* +sem.status");
    let named = semaphore(&(server.url().replace("//", "//app:pw@") + "?client_name=shop"));
    ok(named.status());
    assert!(server.connect().ok("CLIENT LIST").text().contains(" name=shop "));
}

#[test]
fn each_connection_asks_the_provider_and_a_stuck_one_costs_no_lease() {
    let server = Server::start();
    let mut admin = server.connect();
    admin.ok("ACL SETUSER app on >first ~* +@all");
    admin.ok("CONFIG SET requirepass other");
    let password = Arc::new(Mutex::new("first"));
    let vault = Arc::clone(&password);
    let options = Options::default().credentials(move || {
        let password = Some(vault.lock().unwrap().as_bytes().into());
        Ok(Credentials { username: Some("app".into()), password })
    });
    let client = Client::open_with(&server.url(), options).unwrap();
    let permit = ok(client.semaphore(NAME).limit(1).ttl(SHORT_TTL).acquire());

    *password.lock().unwrap() = "second";
    admin.ok("ACL SETUSER app resetpass >second");
    admin.ok("CLIENT KILL USER app");
    wait_for_refresh(&permit);

    let _stuck = password.lock().unwrap();
    admin.ok("CLIENT KILL USER app");
    wait_for_refresh(&permit);
    wait_for_refresh(&permit);
}

#[test]
fn a_failing_provider_is_named() {
    let server = Server::start();
    let options = Options::default().credentials(|| Err("the vault is sealed".into()));
    let client = Client::open_with(&server.url(), options).unwrap();
    let message = finish(client.semaphore(NAME).status()).unwrap_err().to_string();
    assert!(message.contains("credential provider failed: the vault is sealed"), "{message}");
}

#[test]
fn an_announced_address_is_mapped() {
    let (announced, real) = (Server::start(), Server::start());
    let sentinel = lone_sentinel(&announced, "");
    let (from, to) = (announced.port(), real.port());
    let options = Options::default().map_addresses(move |(host, port)| {
        if port == from { Ok((host, to)) } else { Err(format!("{port} was not announced")) }
    });
    let client = Client::open_with(&(sentinel.url() + "?sentinel=main"), options).unwrap();
    let _permit = ok(client.semaphore(NAME).limit(1).acquire());
    assert_eq!(status(&real)["holders"], 1);
}

#[test]
fn the_urls_of_other_clients_work() {
    let server = Server::with(&["unixsocket redis.sock"]);
    let (port, socket, mut admin) =
        (server.port(), server.dir().join("redis.sock"), server.connect());
    admin.ok("ACL SETUSER app on >own ~* +@all");
    admin.ok("ACL SETUSER open on nopass ~* +@all");
    admin.ok("CONFIG SET requirepass pw");
    admin.ok("SELECT 3");
    let redis_py =
        "socket_timeout=5&health_check_interval=30&decode_responses=True&retry_on_timeout=true";
    for url in [
        format!("redis://127.0.0.1:{port}?db=3&password=pw"),
        format!("redis://127.0.0.1:{port}/1?username=app&password=own&db=3&{redis_py}"),
        format!("redis://:pw@:{port}/3/?family=0&commandTimeout=5000&maxRetriesPerRequest=3"),
        format!(" REDIS://pw@127.0.0.1:{port}/3\n"),
        format!("redis://open@127.0.0.1:{port}/3?Protocol=RESP3"),
        format!("127.0.0.1:{port}/3?password=pw"),
        format!("unix://:pw@{}?db=3", socket.display()),
        format!("{}?db=3&password=pw", socket.display()),
    ] {
        let permit =
            finish(semaphore(&url).acquire()).unwrap_or_else(|error| panic!("{url}: {error}"));
        assert_eq!(admin.ok(format!("SEM.STATUS {NAME}"))["holders"], 1, "{url}");
        ok(permit.release());
    }
}

/// A stand-in on loopback, which answers every connection's first bytes with these and then closes it.
fn answering(reply: &'static [u8]) -> (Port, String) {
    let port = Port::reserve();
    let listener = TcpListener::bind(("127.0.0.1", port.number())).unwrap();
    thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            drop(connection.read(&mut [0; 256]).and_then(|_| connection.write_all(reply)));
        }
    });
    let url = format!("redis://127.0.0.1:{}", port.number());
    (port, url)
}

#[test]
fn a_proxy_or_another_service_is_named_with_its_cure() {
    for (reply, cure) in [
        (&b""[..], "connect to the server itself"),
        (b"-ERR unknown command 'HELLO'\r\n", "connect straight to a server"),
        (b"HTTP/1.1 400 Bad Request\r\n", "check the URL's port"),
    ] {
        let (_port, url) = answering(reply);
        let message = failure(&url).to_string();
        assert!(message.contains(cure), "{message}");
    }
}

#[test]
fn an_address_that_spreads_connections_over_a_primary_and_its_replicas_works() {
    let [primary, first, second] = [(); 3].map(|()| Server::start());
    first.follow(&primary);
    second.follow(&primary);
    let balancer = Proxy::to(primary.port());
    balancer.spread(&[first.port(), primary.port(), second.port(), first.port(), second.port()]);
    for _ in 0..10 {
        assert!(ok(client(&balancer.url()).semaphore(OTHER).set_limit_if_unset(1)));
        assert!(ok(client(&balancer.url()).semaphore(OTHER).unset_limit()));
        let permit = ok(semaphore(&balancer.url()).try_acquire()).unwrap();
        ok(permit.refresh());
        ok(permit.release());
    }
}

#[test]
fn a_cluster_of_one_shard_behind_a_port_forward_names_the_option_that_works() {
    let (cluster, nowhere) =
        (Cluster::launch_sized(&Launch::with_module(&[]), 1, 0), Port::reserve());
    cluster.nodes[0].connect().ok(format!("CONFIG SET cluster-announce-port {}", nowhere.number()));
    let forward = Proxy::to(cluster.nodes[0].port());
    let message = failure(&forward.url()).to_string();
    assert!(message.contains("add ?direct=true"), "{message}");
    ok(ok(semaphore(&(forward.url() + "?direct=true")).acquire()).release());
}

#[test]
fn an_ipv6_address_works_first_or_as_a_further_node() {
    let cluster = Cluster::launch_sized(&Launch::with_module(&[]), 1, 0);
    let (node, dead) = (&cluster.nodes[0], Port::reserve());
    // An IPv4 address in IPv6's form needs no interface that has one.
    let address = format!("[::ffff:127.0.0.1]:{}", node.port());
    for url in [
        format!("redis://{address}"),
        format!("redis://127.0.0.1:{}?node={address}", dead.number()),
    ] {
        ok(ok(semaphore(&url).acquire()).release());
    }
}
