//! The socket to the broker, and the in-memory pipe that lapin gets in its place.

use crate::config::Tls;
use async_rs::{Runtime, Tokio, traits::Reactor, util::RuntimeParts};
use futures_util::Stream;
use lapin::{
    AsyncTcpStream, ConnectionProperties,
    uri::{AMQPScheme, AMQPUri},
};
use std::{
    io,
    net::SocketAddr,
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, DuplexStream},
    net::TcpStream,
};
use tokio_rustls::rustls::{
    ClientConfig, RootCertStore,
    crypto::ring,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub async fn dial(uri: &AMQPUri, tls: &Tls) -> io::Result<Box<dyn Socket>> {
    let host = uri.authority.host.trim_matches(['[', ']']);
    let socket = TcpStream::connect((host, uri.authority.port)).await?;
    socket.set_nodelay(true)?;
    if uri.scheme == AMQPScheme::AMQP {
        return Ok(Box::new(socket));
    }
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    Ok(Box::new(tokio_rustls::TlsConnector::from(Arc::new(client_config(tls)?)).connect(name, socket).await?))
}

/// A private CA replaces the system's.
fn client_config(tls: &Tls) -> io::Result<ClientConfig> {
    let unreadable =
        |path: &Path| io::Error::other(format!("{} is missing, or is not the PEM file expected", path.display()));
    let certificates = |path: &Path| {
        let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        all.ok().filter(|all| !all.is_empty()).ok_or_else(|| unreadable(path))
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &tls.ca_file {
        Some(path) => certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but sqlx uses it too, and it builds anywhere")]
    let versions =
        ClientConfig::builder_with_provider(Arc::new(ring::default_provider())).with_safe_default_protocol_versions();
    let builder = versions.map_err(io::Error::other)?.with_root_certificates(roots);
    let Some((cert_file, key_file)) = &tls.client_files else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_file(key_file).map_err(|_| unreadable(key_file))?;
    builder.with_client_auth_cert(certificates(cert_file)?, key).map_err(io::Error::other)
}

pub async fn handshake(uri: AMQPUri, pipe: DuplexStream, name: &str) -> lapin::Result<lapin::Connection> {
    let runtime = Runtime::new(RuntimeParts::new(Tokio::current(), PipeReactor(Tokio::current())));
    let pipe = Mutex::new(Some(pipe));
    let connect = async move |_, _| {
        let pipe = pipe.lock().unwrap().take().ok_or_else(|| io::Error::from(io::ErrorKind::ConnectionReset))?;
        Ok(AsyncTcpStream::Plain(pipe.compat()))
    };
    lapin::Connection::connector(
        uri,
        runtime,
        connect,
        ConnectionProperties::default().with_connection_name(name.into()),
    )
    .await
}

/// Tokio's timers, with a pipe as the type of stream.
#[derive(Debug, Clone)]
struct PipeReactor(Tokio);

impl Reactor for PipeReactor {
    type TcpStream = Compat<DuplexStream>;
    type Sleep = tokio::time::Sleep;

    fn register<H>(
        &self,
        _: H,
    ) -> io::Result<impl futures_util::AsyncRead + futures_util::AsyncWrite + Send + Unpin + 'static> {
        Err::<Self::TcpStream, _>(io::ErrorKind::Unsupported.into())
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(&self, _: SocketAddr) -> impl Future<Output = io::Result<Self::TcpStream>> + Send + 'static {
        std::future::ready(Err(io::ErrorKind::Unsupported.into()))
    }
}
