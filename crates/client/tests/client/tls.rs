//! TLS, with certificates as people really make them.

use std::fs;
use std::path::Path;
use std::process::Command;

use redis_semaphore_client::{Client, Error};
use tempfile::TempDir;
use testbed::{Launch, Port, Server};

use crate::support::*;

fn make_certificate(dir: &Path, name: &str, extra: &str) {
    let line = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
         -keyout {name}.key -out {name}.pem {extra}"
    );
    openssl(dir, &line);
}

fn openssl(dir: &Path, line: &str) {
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

#[test]
fn each_option_decides_which_server_is_accepted() {
    let (certificates, port) = (Certificates::new(), Port::reserve());
    let server = Server::with(&[&certificates.config(&port), "tls-auth-clients no"]);
    server.connect().ok("CONFIG SET tls-protocols TLSv1.2");
    let dir = certificates.0.path().display();
    let pem = fs::read(format!("{dir}/ca.pem")).unwrap();
    let pem = String::from_iter(url::form_urlencoded::byte_serialize(&pem));
    let trusted = format!("ssl_ca_certs={dir}/ca.pem");
    for (host, options, is_accepted) in [
        ("127.0.0.1", String::new(), false),
        ("127.0.0.1", "ssl_cert_reqs=none".into(), true),
        ("127.0.0.1", "ssl_check_hostname=false".into(), false),
        ("127.0.0.1", format!("ssl_ca_path={dir}"), true),
        ("127.0.0.1", format!("ssl_ca_data={pem}"), true),
        ("localhost", trusted.clone(), false),
        ("localhost", format!("{trusted}&ssl_check_hostname=False"), true),
        ("127.0.0.1", format!("{trusted}&ssl_min_version=1.3"), false),
        // The first is for ECDSA keys, such as this server's, and the second for RSA.
        ("127.0.0.1", format!("{trusted}&ssl_suites=c02b"), true),
        ("127.0.0.1", format!("{trusted}&ssl_suites=c02f"), false),
    ] {
        let url = format!("rediss://{host}:{}?{options}", port.number());
        match finish(semaphore(&url).status()) {
            Ok(_) => assert!(is_accepted, "{url}"),
            Err(error) => assert!(!is_accepted && matches!(error, Error::Tls(_)), "{url}: {error}"),
        }
    }
}

#[test]
fn a_self_signed_certificate_is_accepted_only_if_it_is_the_trusted_one() {
    let (certificates, port) = (Certificates::new(), Port::reserve());
    make_certificate(certificates.0.path(), "node", "-addext subjectAltName=IP:127.0.0.1");
    let _server = Server::with(&[&certificates.config(&port), "tls-auth-clients no"]);
    ok(semaphore(&certificates.url(&port, "node")).status());
    assert!(matches!(failure(&certificates.url(&port, "ca")), Error::Tls(_)));
}

#[test]
fn an_encrypted_key_may_lie_in_the_certificates_file() {
    let (certificates, port) = (Certificates::new(), Port::reserve());
    let _server = Server::with(&[&certificates.config(&port)]);
    let dir = certificates.0.path();
    openssl(dir, "pkcs8 -topk8 -in node.key -passout pass:sesame -out sealed.key");
    let both = ["node.pem", "sealed.key"].map(|file| fs::read(dir.join(file)).unwrap());
    fs::write(dir.join("both.pem"), both.concat()).unwrap();
    let url = certificates.url(&port, "ca").replace("node.key", "both.pem");
    ok(semaphore(&format!("{url}&ssl_password=sesame")).status());
    for url in [format!("{url}&ssl_password=hunter2"), url] {
        let message = Client::open(&url).unwrap_err().to_string();
        assert!(message.contains("ssl_password") && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn a_new_connection_reads_renewed_files() {
    let (certificates, port) = (Certificates::new(), Port::reserve());
    let _server = Server::with(&[&certificates.config(&port)]);
    let dir = certificates.0.path();
    make_certificate(dir, "expected", "");
    let semaphore = semaphore(&certificates.url(&port, "expected"));
    assert!(matches!(finish(semaphore.status()), Err(Error::Tls(_))));
    fs::rename(dir.join("ca.pem"), dir.join("expected.pem")).unwrap();
    ok(semaphore.status());
}

#[test]
fn plain_sentinels_can_name_a_primary_that_speaks_tls() {
    let (certificates, port) = (Certificates::new(), Port::reserve());
    let _primary = Server::with(&[&certificates.config(&port)]);
    let config = vec![format!("sentinel monitor main 127.0.0.1 {} 1", port.number())];
    let sentinel = Launch { config, args: vec!["--sentinel".into()], ..Launch::bare(&[]) }.start();
    let url = certificates.url(&port, "ca");
    let url = url.replacen(&format!(":{}", port.number()), &format!(":{}", sentinel.port()), 1);
    ok(semaphore(&format!("{url}&sentinel=main&sentinel_ssl=false")).status());
}

#[test]
fn a_certificate_with_only_a_host_name_serves_a_node_that_is_reached_by_ip() {
    let (certificates, port) = (Certificates::new(), Port::reserve());
    let signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:redis.test -addext basicConstraints=CA:FALSE";
    make_certificate(certificates.0.path(), "node", signed);
    let _server = Server::with(&[&certificates.config(&port)]);
    let url = certificates.url(&port, "ca");
    let message = failure(&url).to_string();
    assert!(message.contains("ssl_server_name="), "{message}");
    ok(semaphore(&format!("{url}&ssl_server_name=redis.test")).status());
    assert!(matches!(failure(&format!("{url}&ssl_server_name=other.test")), Error::Tls(_)));
}
