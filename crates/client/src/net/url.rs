//! What a URL says: where the servers are, and how to log in.
//!
//! It takes the URLs of redis-py, ioredis and redis-cli, so that an application's own will do.

use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use super::endpoint::Access;
use super::hooks::{AddressMap, Options, WarningHook};
use super::tls::{Tls, TlsOptions};
use crate::error::{Error, Result};
use crate::layout::{Address, Peer};
use crate::rules::Timeouts;

const DEFAULT_PORT: u16 = 6379;
const FORM: &str = "write redis://[USER:PASSWORD@]HOST[:PORT][/DB], rediss://..., unix:///PATH or memory://, \
    with special characters percent-encoded; for Sentinel add ?sentinel=SERVICE, and name each \
    further node with node=HOST:PORT";

/// The options of redis-py and ioredis that concern their own pools, retries and decoding. They change neither
/// which semaphore is meant nor how safe the way there is.
const IRRELEVANT_OPTIONS: &str = "autopipeliningignoredcommands autoresendunfulfilledcommands autoresubscribe \
    clientinfotag connecttimeout decoderesponses disableclientinfo disconnecttimeout enableautopipelining \
    enableofflinequeue enablereadycheck encoding encodingerrors family healthcheckinterval keepalive lazyconnect \
    legacyresponses libname libversion maxconnections maxloadingretrytime maxretriesperrequest nodelay readonly \
    retryonerror retryontimeout showfriendlyerrorstack singleconnectionclient socketconnecttimeout \
    socketkeepalive socketreadsize stringnumbers timeout";

pub struct Settings {
    /// The addresses in the URL; at least one.
    pub seeds: Vec<Address>,
    /// The Sentinels' name for the primary, if the seeds are Sentinels.
    pub service: Option<String>,
    /// The URL's address is the primary, whatever a cluster announces.
    pub is_direct: bool,
    pub timeouts: Timeouts,
    pub on_warning: Option<WarningHook>,
    /// For the servers that hold data, and for the Sentinels.
    access: Access,
    sentinel_access: Access,
    address_map: Option<Arc<AddressMap>>,
}

/// What the URL says of TLS, before it is checked.
#[derive(Default)]
struct Security {
    is_on: bool,
    options: TlsOptions,
    /// None if the Sentinels share all of the above.
    is_on_for_sentinels: Option<bool>,
    sentinel_options: TlsOptions,
}

impl Settings {
    pub fn parse(url: &str, options: Options) -> Result<Self> {
        let url = Url::parse(&in_full(url.trim())).map_err(bad_url)?;
        if url.fragment().is_some() {
            return Err(bad_url("it has a #"));
        }
        let mut settings = Self {
            seeds: vec![first_address(&url)?],
            service: None,
            is_direct: false,
            timeouts: options.timeouts,
            on_warning: options.on_warning,
            access: Access { provider: options.provider, ..Access::default() },
            sentinel_access: Access { provider: options.sentinel_provider, ..Access::default() },
            address_map: options.address_map,
        };
        let path = url.path().trim_matches('/');
        if matches!(settings.seeds[0], Address::Tcp(..)) && !path.is_empty() {
            settings.access.database = database(path)?;
        }
        let mut security =
            Security { is_on: matches!(url.scheme(), "rediss" | "valkeys"), ..Security::default() };
        for (option, value) in url.query_pairs() {
            settings.set(&option, &value, &mut security)?;
        }
        settings.take_login(&url);
        settings.secure(security)?;
        if settings.is_direct && (settings.service.is_some() || settings.seeds.len() > 1) {
            return Err(invalid("direct: it takes one address, so neither sentinel= nor node="));
        }
        Ok(settings)
    }

    fn set(&mut self, option: &str, value: &str, security: &mut Security) -> Result<()> {
        let (access, sentinels) = (&mut self.access, &mut self.sentinel_access.credentials);
        let lowercase = option.to_lowercase();
        // redis-py writes socket_timeout where ioredis writes socketTimeout.
        match lowercase.replace('_', "").as_str() {
            // A template has left these empty, which redis-py takes too.
            "db" | "sockettimeout" | "protocol" if value.is_empty() => {}
            "node" => self.seeds.push(host_and_port(value)?),
            "direct" => self.is_direct = flag(option, value)?,
            "db" | "virtualhost" => access.database = database(value)?,
            "user" | "username" => access.credentials.username = Some(value.into()),
            "pass" | "password" => access.credentials.password = Some(value.into()),
            "clientname" | "connectionname" => access.client_name = Some(value.into()),
            "protocol" => {
                access.wants_resp3 = match value.to_lowercase().trim_start_matches("resp") {
                    version @ ("2" | "3") => version == "3",
                    _ => return Err(invalid("protocol: write 2 or 3")),
                }
            }
            "sockettimeout" if option.contains('_') => {
                self.timeouts.socket = Some(seconds(option, value)?)
            }
            "sockettimeout" | "commandtimeout" => {
                self.timeouts.socket = Some(seconds(option, value)? / 1000)
            }
            "ssl" | "tls" => security.is_on |= flag(option, value)?,
            "sentinel" => self.service = Some(value.into()),
            "sentinelusername" => sentinels.username = Some(value.into()),
            "sentinelpassword" => sentinels.password = Some(value.into()),
            "sentinelssl" => security.is_on_for_sentinels = Some(flag(option, value)?),
            "keyprefix" => {
                return Err(invalid(format!(
                    "{option}: names are used as given, so put the prefix in them"
                )));
            }
            plain if IRRELEVANT_OPTIONS.split_whitespace().any(|known| known == plain) => {}
            _ if lowercase.starts_with("ssl_") => {
                security.options.set(&lowercase, value).map_err(invalid)?
            }
            _ => {
                match lowercase.strip_prefix("sentinel_").filter(|rest| rest.starts_with("ssl_")) {
                    Some(rest) => {
                        security.sentinel_options.set(rest, value).map_err(invalid_for_sentinels)?
                    }
                    None => return Err(bad_url(format!("unknown option {option:?}"))),
                }
            }
        }
        Ok(())
    }

    /// As in redis-py, the login before the `@` goes before one among the options.
    fn take_login(&mut self, url: &Url) {
        let Access { credentials, user_may_be_password, .. } = &mut self.access;
        if !url.username().is_empty() {
            credentials.username =
                Some(percent_decode_str(url.username()).decode_utf8_lossy().into());
        }
        if let Some(password) = url.password() {
            credentials.password = Some(percent_decode_str(password).collect());
        }
        *user_may_be_password = !url.username().is_empty() && credentials.password.is_none();
    }

    fn secure(
        &mut self,
        Security { is_on, options, is_on_for_sentinels, sentinel_options }: Security,
    ) -> Result<()> {
        if !is_on && options != TlsOptions::default() {
            return Err(Error::Invalid("the ssl_ options need a URL with rediss://".into()));
        }
        if is_on_for_sentinels != Some(true) && sentinel_options != TlsOptions::default() {
            return Err(Error::Invalid("the sentinel_ssl_ options need sentinel_ssl=true".into()));
        }
        self.access.tls = is_on.then(|| Tls::new(options)).transpose().map_err(invalid)?;
        self.sentinel_access.tls = match is_on_for_sentinels {
            None => self.access.tls.clone(),
            Some(false) => None,
            Some(true) => Some(Tls::new(sentinel_options).map_err(invalid_for_sentinels)?),
        };
        Ok(())
    }

    pub fn access_to(&self, peer: &Peer) -> &Access {
        if peer.is_sentinel { &self.sentinel_access } else { &self.access }
    }

    pub fn uses_tls(&self) -> bool {
        self.access.tls.is_some()
    }

    /// The way to a node that a cluster or a Sentinel announces.
    pub async fn reach(&self, host: String, port: u16) -> Result<Address> {
        let Some(map) = &self.address_map else { return Ok(Address::Tcp(host, port)) };
        match map.get((host.clone(), port)).await {
            Ok((host, port)) => Ok(Address::Tcp(host, port)),
            Err(cause) => Err(Error::unreachable(Address::Tcp(host, port), cause)),
        }
    }
}

/// Spells out what other clients let one leave out: the scheme, and a host that is this machine.
fn in_full(url: &str) -> String {
    let (scheme, rest) = match url.split_once("://") {
        Some(parts) => parts,
        None if url.starts_with("//") => ("redis", &url[2..]),
        None if url.starts_with('/') => ("unix", url),
        None if url.parse::<u16>().is_ok() => return format!("redis://localhost:{url}"),
        // An empty one is most likely an unset variable.
        None if url.is_empty() || url.contains(":/") => return url.into(),
        None => ("redis", url),
    };
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (login, host) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    let lacks_host =
        (host.is_empty() || host.starts_with(':')) && !scheme.eq_ignore_ascii_case("memory");
    format!("{scheme}://{login}{}{host}{path}", if lacks_host { "localhost" } else { "" })
}

fn first_address(url: &Url) -> Result<Address> {
    match url.scheme() {
        "redis" | "rediss" | "valkey" | "valkeys" => {
            tcp_address(url).ok_or_else(|| bad_url("it has no host"))
        }
        "unix" | "redis+unix" | "valkey+unix" | "redis+socket" => {
            let path = percent_decode_str(url.path()).decode_utf8_lossy();
            let is_local =
                url.host_str().is_none_or(|host| host == "localhost") && !path.is_empty();
            is_local
                .then(|| Address::Unix((*path).into()))
                .ok_or_else(|| bad_url("a socket's path begins with /"))
        }
        "memory" => {
            Ok(Address::Memory(format!("{}{}", url.host_str().unwrap_or_default(), url.path())))
        }
        _ => Err(bad_url("its scheme is unknown")),
    }
}

fn tcp_address(url: &Url) -> Option<Address> {
    let host = match url.host()? {
        Host::Ipv6(address) if address.is_unspecified() => "::1".into(),
        Host::Ipv6(address) => address.to_string(),
        host => host.to_string(),
    };
    Some(Address::Tcp(host, url.port().unwrap_or(DEFAULT_PORT)))
}

fn host_and_port(node: &str) -> Result<Address> {
    let address = Url::parse(&format!("redis://{node}")).ok().as_ref().and_then(tcp_address);
    address.ok_or_else(|| invalid("node: it takes one HOST:PORT, and may be repeated"))
}

fn database(number: &str) -> Result<u32> {
    number.parse().map_err(|_| bad_url("the database is not a number"))
}

fn seconds(option: &str, number: &str) -> Result<Duration> {
    let length = number.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok());
    let length = length.filter(|length| !length.is_zero() && length.as_secs() < u32::MAX.into());
    length.ok_or_else(|| invalid(format!("{option}: it takes a number above 0")))
}

fn flag(option: &str, value: &str) -> Result<bool> {
    match value.to_lowercase().as_str() {
        "true" | "yes" | "1" => Ok(true),
        "false" | "no" | "0" => Ok(false),
        _ => Err(invalid(format!("{option}: write true or false"))),
    }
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
