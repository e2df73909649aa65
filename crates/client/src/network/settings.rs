//! What a URL says: where the servers are, and how to log in.

use std::fs;
use std::time::Duration;

use redis::io::tcp::TcpSettings;
use redis::io::tcp::socket2::TcpKeepalive;
use redis::{
    ClientTlsConfig, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo,
    TlsCertificates,
};
use url::Url;

use crate::error::{Error, Result};

const FORM: &str = "write redis://[USER:PASSWORD@]HOST[:PORT][/DB], rediss://... or unix:///PATH, \
    with special characters percent-encoded; for Sentinel add ?sentinel=SERVICE, and name each \
    further node with node=HOST:PORT";

/// Keeps a firewall from forgetting an idle connection.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(15)).with_interval(Duration::from_secs(5));

pub struct Settings {
    /// The addresses in the URL; at least one.
    pub seeds: Vec<ConnectionAddr>,
    pub sentinel: Option<SentinelSettings>,
    /// The first seed, with the login for the servers that hold data.
    pub template: ConnectionInfo,
}

pub struct SentinelSettings {
    pub service: String,
    pub login: RedisConnectionInfo,
}

impl Settings {
    pub fn parse(url: &str) -> Result<Self> {
        let url = Url::parse(url).map_err(bad_url)?;
        let tcp = TcpSettings::default().set_nodelay(true).set_keepalive(KEEPALIVE);
        let mut template = url.clone().into_connection_info().map_err(bad_url)?;
        template = template.set_tcp_settings(tcp);

        let (mut nodes, mut service, mut login) = (vec![], None, RedisConnectionInfo::default());
        let (mut root_cert, mut client_cert, mut client_key) = (None, None, None);
        for (option, value) in url.query_pairs() {
            let read = || fs::read(&*value).map_err(|error| invalid(&option, error));
            match &*option {
                "node" => nodes.push(host_and_port(&value)?),
                "sentinel" => service = Some(value.into_owned()),
                "sentinel_username" => login = login.set_username(value),
                "sentinel_password" => login = login.set_password(value),
                "ssl_ca_certs" => root_cert = Some(read()?),
                "ssl_certfile" => client_cert = Some(read()?),
                "ssl_keyfile" => client_key = Some(read()?),
                // The redis crate has read these.
                "protocol" => {}
                "db" | "user" | "pass" if url.scheme().ends_with("unix") => {}
                _ => return Err(bad_url(format!("unknown option {option:?}"))),
            }
        }

        if client_cert.is_some() != client_key.is_some() {
            return Err(Error::Invalid("ssl_certfile and ssl_keyfile go together".into()));
        }
        if root_cert.is_some() || client_cert.is_some() {
            let client_tls = client_cert
                .zip(client_key)
                .map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
            let certificates = TlsCertificates { client_tls, root_cert };
            let client = redis::Client::build_with_tls(template, certificates);
            template = client.map_err(|error| invalid("TLS", error))?.get_connection_info().clone();
        }
        if matches!(template.addr(), ConnectionAddr::TcpTls { .. }) {
            // rustls panics if it has two providers to choose from. An earlier choice stands.
            #[allow(deprecated, reason = "ring lacks post-quantum exchange, but builds anywhere")]
            drop(rustls::crypto::ring::default_provider().install_default());
        }

        let sentinel = service.map(|service| SentinelSettings { service, login });
        let mut settings = Self { seeds: vec![template.addr().clone()], sentinel, template };
        for (host, port) in nodes {
            settings.seeds.push(settings.address(host, port));
        }
        Ok(settings)
    }

    /// Another node, reached in the same way as the first.
    pub fn address(&self, host: String, port: u16) -> ConnectionAddr {
        match self.template.addr().clone() {
            ConnectionAddr::TcpTls { insecure, tls_params, .. } => {
                ConnectionAddr::TcpTls { host, port, insecure, tls_params }
            }
            _ => ConnectionAddr::Tcp(host, port),
        }
    }
}

fn host_and_port(node: &str) -> Result<(String, u16)> {
    match format!("redis://{node}").into_connection_info().as_ref().map(ConnectionInfo::addr) {
        Ok(ConnectionAddr::Tcp(host, port)) => Ok((host.clone(), *port)),
        _ => Err(invalid("node", "it takes one HOST:PORT, and may be repeated")),
    }
}

/// Never quotes the URL, which may hold a password.
fn bad_url(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("bad URL ({cause}): {FORM}"))
}

fn invalid(option: &str, cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("bad {option} option in the URL: {cause}"))
}
