//! Creates throwaway certificates with `openssl` on a node.

use std::sync::Arc;

use anyhow::Result;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::rustls::{RootCertStore, ServerConfig, crypto::ring, server::WebPkiClientVerifier};

use crate::{Node, names};

/// The paths of two PEM files on the node.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Identity {
    pub fn authority(node: &Node) -> Result<Identity> {
        Identity::make(node, &["-addext", "basicConstraints=critical,CA:TRUE"])
    }

    /// Issues a certificate for 127.0.0.1, signed by this authority.
    pub fn issue(&self, node: &Node) -> Result<Identity> {
        let signed =
            ["-CA", &self.certificate, "-CAkey", &self.key, "-addext", "subjectAltName=IP:127.0.0.1"];
        Identity::make(node, &signed)
    }

    /// Builds a TLS server with this certificate. If `clients` is given, clients need a certificate from that
    /// authority.
    pub fn acceptor(&self, node: &Node, clients: Option<&Identity>) -> Result<TlsAcceptor> {
        #[expect(deprecated, reason = "its successor, aws-lc, is a large C library")]
        let provider = Arc::new(ring::default_provider());
        let verifier = match clients {
            Some(authority) => {
                let mut roots = RootCertStore::empty();
                roots.add(authority.read(node)?)?;
                WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&provider)).build()?
            }
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let builder = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier);
        let key = PrivateKeyDer::from_pem_file(node.outside(&self.key))?;
        let mut config = builder.with_single_cert(vec![self.read(node)?], key)?;
        config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
        Ok(Arc::new(config).into())
    }

    fn read(&self, node: &Node) -> Result<CertificateDer<'static>> {
        Ok(CertificateDer::from_pem_file(node.outside(&self.certificate))?)
    }

    fn make(node: &Node, more: &[&str]) -> Result<Identity> {
        let (directory, subject) = (node.directory("tls")?, format!("/CN={}", names::random("party")));
        let [certificate, key] =
            ["tls.crt", "tls.key"].map(|name| directory.join(name).display().to_string());
        let command =
            "openssl req -config /dev/null -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
        let own = ["-subj", &subject, "-out", &certificate, "-keyout", &key];
        node.run(&command.split(' ').chain(own).chain(more.iter().copied()).collect::<Vec<_>>())?;
        Ok(Identity { certificate, key })
    }
}
