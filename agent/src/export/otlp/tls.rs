//! Makes a TLS configuration from the certificate files as they are now.

use super::variables::Variable;
use anyhow::{Context, Result, ensure};
use hyper_rustls::ConfigBuilderExt;
use rustls::{
    ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use std::{fs::File, io::Read};

const MAX_FILE_BYTES: u64 = 4 << 20;

#[derive(Clone)]
pub struct TlsFiles {
    /// `None` means the system's authorities.
    authorities: Option<Variable>,
    /// These name the client's certificate and its key.
    identity: Option<(Variable, Variable)>,
}

impl TlsFiles {
    pub fn new(
        authorities: Option<Variable>,
        certificate: Option<Variable>,
        key: Option<Variable>,
    ) -> Result<Self> {
        match (certificate, key) {
            (Some(alone), None) => Err(alone.refusal("needs OTEL_EXPORTER_OTLP_CLIENT_KEY too")),
            (None, Some(alone)) => Err(alone.refusal("needs OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE too")),
            (certificate, key) => Ok(Self { authorities, identity: certificate.zip(key) }),
        }
    }

    /// This call can block.
    pub fn load(&self) -> Result<ClientConfig> {
        let trusting = match &self.authorities {
            Some(file) => {
                let mut roots = RootCertStore::empty();
                let (usable, _) = roots.add_parsable_certificates(certificates(file)?);
                ensure!(usable > 0, file.refusal("names a file with no valid certificate"));
                builder()?.with_root_certificates(roots)
            }
            None => builder()?
                .with_native_roots()
                .context("the system trusts no certificate: set OTEL_EXPORTER_OTLP_CERTIFICATE")?,
        };
        let Some((chain, key)) = &self.identity else { return Ok(trusting.with_no_client_auth()) };
        // The parser's message can quote the file.
        let secret = PrivateKeyDer::from_pem_slice(&read(key)?)
            .map_err(|_| key.refusal("names a file with no unencrypted PEM key"))?;
        trusting
            .with_client_auth_cert(certificates(chain)?, secret)
            .with_context(|| format!("{} does not go with {}", key.name, chain.name))
    }
}

/// The connector needs a TLS configuration even for a plain-text destination.
pub fn trusting_nobody() -> Result<ClientConfig> {
    Ok(builder()?.with_root_certificates(RootCertStore::empty()).with_no_client_auth())
}

fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>> {
    #[expect(deprecated, reason = "its successor, aws-lc, is a large C library")]
    let provider = rustls::crypto::ring::default_provider();
    Ok(ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?)
}

fn certificates(file: &Variable) -> Result<Vec<CertificateDer<'static>>> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(file)?).collect();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| file.refusal("names a file with no PEM certificate"))
}

/// The path is not quoted, because a key is sometimes given in its place.
fn read(file: &Variable) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(&file.value)
        .and_then(|opened| opened.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("{} names a file that cannot be read", file.name))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, file.refusal("names a file above the limit of 4 MiB"));
    Ok(bytes)
}
