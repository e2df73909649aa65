//! Which servers' certificates to accept.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{
    CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme,
};

#[derive(Debug)]
pub struct Trust {
    /// With none, any certificate will do.
    authorities: Option<(RootCertStore, Vec<CertificateDer<'static>>)>,
    checks_name: bool,
    crypto: Arc<CryptoProvider>,
}

impl Trust {
    pub fn new(
        authorities: Option<Vec<CertificateDer<'static>>>,
        checks_name: bool,
        crypto: Arc<CryptoProvider>,
    ) -> Self {
        let authorities = authorities.map(|certificates| {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(certificates.iter().cloned());
            (store, certificates)
        });
        Self { authorities, checks_name, crypto }
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some((store, trusted)) = &self.authorities {
            let parsed = ParsedCertificate::try_from(shown)?;
            let all = self.crypto.signature_verification_algorithms.all;
            match verify_server_cert_signed_by_trust_anchor(&parsed, store, intermediates, now, all)
            {
                // A self-signed certificate from `openssl req -x509` is marked as an authority,
                // which webpki refuses for a server. It is accepted if it is itself trusted. Its
                // dates have been checked by now.
                Err(error) if is_an_authority(&error) && trusted.contains(shown) => {}
                outcome => outcome?,
            }
            if self.checks_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_signature(|algorithms| {
            verify_tls12_signature(message, shown, signed, algorithms)
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.check_signature(|algorithms| {
            verify_tls13_signature(message, shown, signed, algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.crypto.signature_verification_algorithms.supported_schemes()
    }
}

impl Trust {
    /// Checks a handshake's signature, unless any certificate is accepted. A signature by an
    /// unverified key proves nothing, and webpki can't read the version 1 certificates that such
    /// servers often have.
    fn check_signature(
        &self,
        check: impl FnOnce(&WebPkiSupportedAlgorithms) -> Result<HandshakeSignatureValid, Error>,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.authorities {
            Some(_) => check(&self.crypto.signature_verification_algorithms),
            None => Ok(HandshakeSignatureValid::assertion()),
        }
    }
}

fn is_an_authority(error: &Error) -> bool {
    matches!(error, Error::InvalidCertificate(CertificateError::Other(OtherError(cause)))
        if matches!(cause.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity)))
}
