//! URLs, logins and TLS, and what a user reads when they are wrong.

use std::path::Path;
use std::process::Command;

use redis_semaphore_client::{Client, Error};
use tempfile::TempDir;
use testbed::{Launch, Port, Server};

use crate::support::*;

fn failure(url: &str) -> Error {
    finish(semaphore(url).acquire()).unwrap_err()
}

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

    for (login, code) in [("app:hunter2@", "WRONGPASS"), ("", "Authentication required")] {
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
    assert_eq!(failure(&url).code(), Some("NOAUTH"));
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
        ("127.0.0.1:6379", "write redis://"),
        ("redis://:hunter2@127.0.0.1:1,127.0.0.1:2", "node=HOST:PORT"),
        ("redis+sentinel://:hunter2@127.0.0.1", "?sentinel=SERVICE"),
        ("redis://:hunter2#@127.0.0.1", "percent-encoded"),
        ("redis://:hunter2@127.0.0.1?db=1", "unknown option \"db\""),
        ("redis://127.0.0.1?node=127.0.0.1:1,127.0.0.1:2", "one HOST:PORT"),
        ("rediss://127.0.0.1?ssl_ca_certs=/nowhere.pem", "ssl_ca_certs"),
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

fn make_certificate(dir: &Path, name: &str, extra: &str) {
    let line = format!(
        "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name} -keyout {name}.key \
         -out {name}.pem {extra}"
    );
    let output =
        Command::new("openssl").args(line.split_whitespace()).current_dir(dir).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// An authority, and a certificate from it that serves servers and clients alike.
struct Certificates(TempDir);

impl Certificates {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        make_certificate(dir.path(), "ca", "");
        let signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 \
            -addext basicConstraints=CA:FALSE";
        make_certificate(dir.path(), "node", signed);
        Self(dir)
    }

    fn config(&self, port: &Port) -> String {
        let (dir, port) = (self.0.path().display(), port.number());
        format!(
            "tls-port {port}\ntls-cert-file {dir}/node.pem\ntls-key-file {dir}/node.key\n\
             tls-ca-cert-file {dir}/ca.pem"
        )
    }

    fn url(&self, port: &Port, authority: &str) -> String {
        let (dir, port) = (self.0.path().display(), port.number());
        format!(
            "rediss://127.0.0.1:{port}?ssl_ca_certs={dir}/{authority}.pem\
             &ssl_certfile={dir}/node.pem&ssl_keyfile={dir}/node.key"
        )
    }
}

#[test]
fn tls_checks_the_server_and_shows_a_client_certificate() {
    let (certificates, port) = (Certificates::new(), Port::reserve());
    let server = Server::with(&[&certificates.config(&port)]);
    let permit = ok(semaphore(&certificates.url(&port, "ca")).acquire());
    assert_eq!(status(&server)["holders"], 1);
    ok(permit.release());

    make_certificate(certificates.0.path(), "stranger", "");
    let error = failure(&certificates.url(&port, "stranger"));
    assert!(matches!(error, Error::Tls(_)) && !error.is_transient(), "{error:?}");
}

#[test]
fn tls_carries_over_to_the_primary_that_a_sentinel_names() {
    let certificates = Certificates::new();
    let (primary_port, port) = (Port::reserve(), Port::reserve());
    let _primary = Server::with(&[&certificates.config(&primary_port)]);
    let config = vec![
        format!("sentinel monitor main 127.0.0.1 {} 1", primary_port.number()),
        "tls-replication yes".into(),
        certificates.config(&port),
    ];
    let _sentinel = Launch { config, args: vec!["--sentinel".into()], ..Launch::bare(&[]) }.start();
    let url = format!("{}&sentinel=main", certificates.url(&port, "ca"));
    ok(ok(semaphore(&url).acquire()).release());
}

#[test]
fn tls_carries_over_to_the_node_that_a_cluster_names() {
    let (certificates, port, bus) = (Certificates::new(), Port::reserve(), Port::reserve());
    let cluster = format!("cluster-enabled yes\ntls-cluster yes\ncluster-port {}", bus.number());
    let node = Server::with(&[&cluster, &certificates.config(&port)]);
    node.connect().ok("CLUSTER ADDSLOTSRANGE 0 16383");
    ok(ok(semaphore(&certificates.url(&port, "ca")).acquire()).release());
}
