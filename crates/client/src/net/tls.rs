//! The `ssl_` options, which have redis-py's names, and the handshake that they lead to.

use std::error::Error as StdError;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;
use std::{fs, io};

use pkcs8::{EncryptedPrivateKeyInfoRef, SecretDocument};
use rustls::CertificateError::{NotValidForName, NotValidForNameContext};
use rustls::Error::InvalidCertificate;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName};
use rustls::{ClientConfig, version};
use rustls_native_certs::{load_certs_from_paths, load_native_certs};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::trust::Trust;

/// A result whose error message starts with the name of the option that is wrong.
type Checked<T> = Result<T, String>;
type Fallible<T> = Result<T, Box<dyn StdError>>;

#[derive(Default, PartialEq)]
pub struct TlsOptions {
    authority_files: Vec<PathBuf>,
    authority_folders: Vec<PathBuf>,
    authority_text: Option<String>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    password: Option<String>,
    trusts_anyone: bool,
    ignores_name: bool,
    /// The name that every server's certificate must have, in place of the one that it is reached by.
    server_name: Option<String>,
    needs_1_3: bool,
    /// The suites of TLS 1.2 to keep, by their numbers.
    suites: Option<Vec<u16>>,
}

impl TlsOptions {
    pub fn set(&mut self, option: &str, value: &str) -> Checked<()> {
        let lowercase = value.to_lowercase();
        let choice = |off: &[&str], on: &[&str]| match &lowercase.as_str() {
            word if on.contains(word) || off.contains(word) => Ok(on.contains(word)),
            _ => Err(format!("{option}: write {} or {}", off[0], on[0])),
        };
        match option {
            "ssl_ca_certs" => self.authority_files.push(value.into()),
            "ssl_ca_path" => self.authority_folders.push(value.into()),
            "ssl_ca_data" => self.authority_text = Some(value.into()),
            "ssl_certfile" => self.certificate = Some(value.into()),
            "ssl_keyfile" => self.key = Some(value.into()),
            "ssl_password" => self.password = Some(value.into()),
            "ssl_server_name" => self.server_name = Some(value.into()),
            "ssl_cert_reqs" => {
                let checked = ["required", "cert_required", "optional", "cert_optional"];
                self.trusts_anyone = choice(&checked, &["none", "cert_none"])?;
            }
            "ssl_check_hostname" => {
                self.ignores_name = choice(&["true", "yes", "1"], &["false", "no", "0"])?;
            }
            "ssl_min_version" => self.needs_1_3 = choice(&["1.2", "771"], &["1.3", "772"])?,
            "ssl_suites" => {
                let numbers = value.split_terminator(',').map(|hex| u16::from_str_radix(hex, 16));
                let numbers = numbers.collect::<Result<_, _>>();
                self.suites = Some(numbers.map_err(|_| "ssl_suites: write them like c02f,c030")?);
            }
            _ => return Err(format!("{option}: there is no such option")),
        }
        Ok(())
    }

    fn modified(&self) -> Vec<Option<SystemTime>> {
        let paths = self.authority_files.iter().chain(&self.authority_folders);
        let paths = paths.chain(&self.certificate).chain(&self.key);
        paths.map(|path| fs::metadata(path).and_then(|file| file.modified()).ok()).collect()
    }

    fn build(&self) -> Checked<Arc<ClientConfig>> {
        let crypto = self.crypto();
        let authorities = (!self.trusts_anyone).then(|| self.authorities()).transpose()?;
        let trust = Trust::new(authorities, !self.ignores_name, Arc::clone(&crypto));
        let versions = if self.needs_1_3 { &[&version::TLS13][..] } else { rustls::ALL_VERSIONS };
        let config = ClientConfig::builder_with_provider(crypto).with_protocol_versions(versions);
        let config = blame("ssl_min_version", config.map_err(Into::into))?;
        let config = config.dangerous().with_custom_certificate_verifier(Arc::new(trust));
        Ok(Arc::new(match (&self.certificate, &self.key) {
            (None, None) => config.with_no_client_auth(),
            (None, Some(_)) => return Err("ssl_keyfile: it needs ssl_certfile".into()),
            (Some(certificate), key) => {
                let chain = blame("ssl_certfile", certificates_in(certificate))?;
                let key = blame("ssl_keyfile", self.read_key(key.as_ref().unwrap_or(certificate)))?;
                blame("ssl_certfile", config.with_client_auth_cert(chain, key).map_err(Into::into))?
            }
        }))
    }

    /// If the application has installed a default crypto provider, that one is used.
    fn crypto(&self) -> Arc<CryptoProvider> {
        let chosen = CryptoProvider::get_default().map(|chosen| CryptoProvider::clone(chosen));
        #[allow(deprecated, reason = "ring lacks post-quantum exchange, but builds anywhere")]
        let mut crypto = chosen.unwrap_or_else(rustls::crypto::ring::default_provider);
        if let Some(kept) = &self.suites {
            let suites = &mut crypto.cipher_suites;
            suites.retain(|suite| suite.tls13().is_some() || kept.contains(&suite.suite().into()));
        }
        Arc::new(crypto)
    }

    fn authorities(&self) -> Checked<Vec<CertificateDer<'static>>> {
        let (files, folders) = (&self.authority_files, &self.authority_folders);
        if files.is_empty() && folders.is_empty() && self.authority_text.is_none() {
            return Ok(load_native_certs().certs);
        }
        let mut found = Vec::new();
        for file in files {
            found.extend(blame("ssl_ca_certs", certificates_in(file))?);
        }
        for folder in folders {
            blame("ssl_ca_path", fs::read_dir(folder).map_err(Into::into))?;
            found.extend(load_certs_from_paths(None, Some(folder)).certs);
        }
        if let Some(text) = &self.authority_text {
            found.extend(blame("ssl_ca_data", certificates(text.as_bytes()))?);
        }
        Ok(found)
    }

    fn read_key(&self, file: &PathBuf) -> Fallible<PrivateKeyDer<'static>> {
        let text = fs::read_to_string(file)?;
        if text.contains("Proc-Type: 4,ENCRYPTED") {
            return Err(
                "its encryption is an old one: convert it with `openssl pkcs8 -topk8`".into()
            );
        }
        // The file may hold certificates too.
        let mut sections = text.split_inclusive("-----END ENCRYPTED PRIVATE KEY-----");
        let section = sections.next().unwrap_or_default();
        let Some(start) = section.find("-----BEGIN ENCRYPTED PRIVATE KEY-----") else {
            return Ok(PrivateKeyDer::from_pem_slice(text.as_bytes())?);
        };
        let password = self.password.as_ref().ok_or("it is encrypted, and needs ssl_password")?;
        let (_, sealed) = SecretDocument::from_pem(&section[start..]).map_err(|e| e.to_string())?;
        let key = EncryptedPrivateKeyInfoRef::try_from(sealed.as_bytes())
            .and_then(|sealed| sealed.decrypt(password))
            .map_err(|error| format!("ssl_password doesn't open it ({error})"))?;
        Ok(PrivatePkcs8KeyDer::from(key.as_bytes().to_vec()).into())
    }
}

fn certificates_in(file: &PathBuf) -> Fallible<Vec<CertificateDer<'static>>> {
    certificates(&fs::read(file)?)
}

fn certificates(pem: &[u8]) -> Fallible<Vec<CertificateDer<'static>>> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    if found.is_empty() { Err("it holds no PEM certificate".into()) } else { Ok(found) }
}

fn blame<T>(option: &str, outcome: Fallible<T>) -> Checked<T> {
    outcome.map_err(|cause| format!("{option}: {cause}"))
}

pub struct Tls {
    options: TlsOptions,
    /// When each file was last changed, and the configuration that was built from them.
    built: Mutex<(Vec<Option<SystemTime>>, Arc<ClientConfig>)>,
}

impl Tls {
    pub fn new(options: TlsOptions) -> Checked<Arc<Self>> {
        let built = Mutex::new((options.modified(), options.build()?));
        Ok(Arc::new(Self { options, built }))
    }

    pub async fn secure<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &str,
        stream: S,
    ) -> io::Result<TlsStream<S>> {
        let name =
            ServerName::try_from(self.options.server_name.as_deref().unwrap_or(host).to_owned())
                .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        let is_ip = matches!(name, ServerName::IpAddress(_));
        TlsConnector::from(self.config()).connect(name, stream).await.map_err(|error| {
            let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
            let lacks_name = matches!(
                cause,
                Some(InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
            );
            let cure = "if it has only a host name, add that to the URL as ssl_server_name=";
            if is_ip && lacks_name {
                io::Error::new(error.kind(), format!("{error}; {cure}"))
            } else {
                error
            }
        })
    }

    /// Picks up renewed certificates. While a renewal is half written, the old ones stand.
    fn config(&self) -> Arc<ClientConfig> {
        let (mut built, modified) = (self.built.lock().unwrap(), self.options.modified());
        if built.0 != modified
            && let Ok(config) = self.options.build()
        {
            *built = (modified, config);
        }
        Arc::clone(&built.1)
    }
}
