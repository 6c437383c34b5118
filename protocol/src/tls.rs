//! TLS between a caller and a box. No authority is involved: the control plane vouches for the
//! digest of the box's certificate, and the caller accepts that one alone.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, SignatureScheme, version::TLS13};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
pub use tokio_rustls::TlsAcceptor;
use tokio_rustls::TlsConnector;

use crate::{Digest, Problem};

pub type CallerStream = tokio_rustls::client::TlsStream<TcpStream>;
pub type BoxStream = tokio_rustls::server::TlsStream<TcpStream>;

const CONNECT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(8);

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but builds and starts quickly")]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

/// Makes ring the process's provider, for the libraries that ask for a default.
pub fn install_provider() {
    // An error only says that it is installed already.
    provider().install_default().ok();
}

/// A box's key and self-signed certificate.
#[derive(Serialize, Deserialize)]
pub struct BoxKey {
    #[serde(with = "hex")]
    certificate: Vec<u8>,
    #[serde(with = "hex")]
    key: Vec<u8>,
}

impl BoxKey {
    pub fn generate() -> anyhow::Result<Self> {
        let made = rcgen::generate_simple_self_signed(["testbed".to_owned()])?;
        Ok(Self { certificate: made.cert.der().to_vec(), key: made.signing_key.serialize_der() })
    }

    pub fn digest(&self) -> Digest {
        Digest::of(&self.certificate)
    }

    pub fn acceptor(&self) -> anyhow::Result<TlsAcceptor> {
        let key = PrivatePkcs8KeyDer::from(self.key.clone());
        let mut config = rustls::ServerConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&TLS13])?
            .with_no_client_auth()
            .with_single_cert(vec![self.certificate.clone().into()], key.into())?;
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }
}

/// Why a caller has no connection to its box.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("cannot reach the box at {0}: {1}")]
    Unreachable(SocketAddr, std::io::Error),
    #[error("the certificate at {0} is not the box's")]
    WrongCertificate(SocketAddr),
}

impl From<ConnectError> for Problem {
    fn from(error: ConnectError) -> Self {
        let hint = match error {
            ConnectError::Unreachable(..) => {
                "your address may be outside the stack's allowed CIDRs; `testbed doctor` tests the path"
            }
            ConnectError::WrongCertificate(_) => {
                "something on your network may intercept TLS; nothing was sent to it"
            }
        };
        Self::new(error.to_string(), hint)
    }
}

pub async fn connect(
    address: SocketAddr,
    certificate: Digest,
) -> Result<CallerStream, ConnectError> {
    let provider = Arc::new(provider());
    let config = rustls::ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])
        .expect("ring speaks TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Pinned { certificate, provider }))
        .with_no_client_auth();
    let handshake = async {
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        TlsConnector::from(Arc::new(config)).connect(address.ip().into(), tcp).await
    };
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, handshake).await;
    connected.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => ConnectError::WrongCertificate(address),
            _ => ConnectError::Unreachable(address, error),
        }
    })
}

#[derive(Debug)]
struct Pinned {
    certificate: Digest,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if Digest::of(certificate) == self.certificate {
            Ok(ServerCertVerified::assertion())
        } else {
            Err(CertificateError::ApplicationVerificationFailure.into())
        }
    }

    fn verify_tls12_signature(
        &self,
        _message: &[u8],
        _certificate: &CertificateDer<'_>,
        _signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        rustls::crypto::verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_pinned_certificate_is_accepted() {
        let (key, other) = (BoxKey::generate().unwrap(), BoxKey::generate().unwrap());
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, acceptor) = (listener.local_addr().unwrap(), key.acceptor().unwrap());
        tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                acceptor.accept(tcp).await.ok();
            }
        });
        assert!(connect(address, key.digest()).await.is_ok());
        let refused = connect(address, other.digest()).await;
        assert!(matches!(refused, Err(ConnectError::WrongCertificate(_))));
    }
}
