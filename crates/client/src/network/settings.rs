//! What a URL says: where the servers are, and how to log in.

use std::sync::Arc;
use std::time::Duration;

use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};
use url::Url;

use super::endpoint::Access;
use super::options::{AddressMap, Credentials, Options};
use super::tls::{Tls, TlsOptions};
use crate::error::{Error, Result};

const FORM: &str = "write redis://[USER:PASSWORD@]HOST[:PORT][/DB], rediss://... or unix:///PATH, \
    with special characters percent-encoded; for Sentinel add ?sentinel=SERVICE, and name each \
    further node with node=HOST:PORT";

pub struct Settings {
    /// The addresses in the URL; at least one.
    pub seeds: Vec<ConnectionAddr>,
    pub sentinel: Option<SentinelSettings>,
    /// For the servers that hold data.
    pub access: Arc<Access>,
    pub first_contact: Duration,
    address_map: Option<Arc<AddressMap>>,
}

pub struct SentinelSettings {
    pub service: String,
    pub access: Arc<Access>,
}

impl Settings {
    pub fn parse(url: &str, options: Options) -> Result<Self> {
        let url = Url::parse(url).map_err(bad_url)?;
        let (first, is_secure) = without_tls(&url)?;
        let login = first.redis_settings();
        let mut access = Access {
            credentials: Credentials {
                username: login.username().map(Into::into),
                password: login.password().map(Into::into),
            },
            provider: options.provider,
            database: login.db(),
            protocol: login.protocol(),
            ..Access::default()
        };
        let mut sentinels = Access { provider: options.sentinel_provider, ..Access::default() };
        let (mut seeds, mut service, mut sentinel_ssl) = (vec![first.addr().clone()], None, None);
        let (mut tls, mut sentinel_tls) = (TlsOptions::default(), TlsOptions::default());
        for (option, value) in url.query_pairs() {
            match &*option {
                "node" => seeds.push(host_and_port(&value)?),
                "client_name" => access.client_name = Some(value.into()),
                "sentinel" => service = Some(value.into_owned()),
                "sentinel_username" => sentinels.credentials.username = Some(value.into()),
                "sentinel_password" => {
                    sentinels.credentials.password = Some(value.as_bytes().into())
                }
                "sentinel_ssl" => {
                    let is_on = value.to_lowercase().parse::<bool>();
                    sentinel_ssl =
                        Some(is_on.map_err(|_| invalid("sentinel_ssl: write true or false"))?);
                }
                // The redis crate has read these.
                "protocol" => {}
                "db" | "user" | "pass" if url.scheme().ends_with("unix") => {}
                _ if option.starts_with("ssl_") => tls.set(&option, &value).map_err(invalid)?,
                _ => match option.strip_prefix("sentinel_").filter(|rest| rest.starts_with("ssl_"))
                {
                    Some(rest) => sentinel_tls.set(rest, &value).map_err(invalid_for_sentinels)?,
                    None => return Err(bad_url(format!("unknown option {option:?}"))),
                },
            }
        }

        if !is_secure && tls != TlsOptions::default() {
            return Err(Error::Invalid("the ssl_ options need a URL with rediss://".into()));
        }
        if sentinel_ssl != Some(true) && sentinel_tls != TlsOptions::default() {
            return Err(Error::Invalid("the sentinel_ssl_ options need sentinel_ssl=true".into()));
        }
        access.tls = is_secure.then(|| Tls::new(tls)).transpose().map_err(invalid)?;
        sentinels.tls = match sentinel_ssl {
            None => access.tls.clone(),
            Some(false) => None,
            Some(true) => Some(Tls::new(sentinel_tls).map_err(invalid_for_sentinels)?),
        };
        Ok(Self {
            seeds,
            sentinel: service.map(|service| SentinelSettings { service, access: sentinels.into() }),
            access: access.into(),
            first_contact: options.first_contact,
            address_map: options.address_map,
        })
    }

    /// The way to a node that a cluster or a Sentinel announces.
    pub async fn reach(&self, host: String, port: u16) -> Result<ConnectionAddr> {
        let Some(map) = &self.address_map else { return Ok(ConnectionAddr::Tcp(host, port)) };
        match map.get((host.clone(), port)).await {
            Ok((host, port)) => Ok(ConnectionAddr::Tcp(host, port)),
            Err(cause) => Err(Error::unreachable(ConnectionAddr::Tcp(host, port), cause)),
        }
    }
}

/// What the redis crate reads in the URL, and whether it asks for TLS.
fn without_tls(url: &Url) -> Result<(ConnectionInfo, bool)> {
    if url.fragment().is_some() {
        return Err(bad_url("it has a #"));
    }
    let (mut plain, is_secure) = (url.clone(), matches!(url.scheme(), "rediss" | "valkeys"));
    if is_secure {
        plain.set_scheme("redis").map_err(|()| bad_url("no host"))?;
    }
    Ok((plain.into_connection_info().map_err(bad_url)?, is_secure))
}

fn host_and_port(node: &str) -> Result<ConnectionAddr> {
    let info = format!("redis://{node}").into_connection_info();
    let info = info.map_err(|_| invalid("node: it takes one HOST:PORT, and may be repeated"))?;
    Ok(info.addr().clone())
}

/// Never quotes the URL, which may hold a password.
fn bad_url(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("bad URL ({cause}): {FORM}"))
}

fn invalid(option_and_cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("bad option {option_and_cause}"))
}

fn invalid_for_sentinels(option_and_cause: String) -> Error {
    invalid(format!("sentinel_{option_and_cause}"))
}
