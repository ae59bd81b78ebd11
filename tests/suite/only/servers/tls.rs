//! TLS to both servers, with a private CA and client certificates.

use crate::support::*;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use std::{os::unix::fs::PermissionsExt, path::Path};

fn authority(name: &str) -> CertifiedIssuer<'static, KeyPair> {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
}

/// Writes ca.pem, own.pem and own.key.
fn issue(ca: &CertifiedIssuer<KeyPair>, name: &str, dir: &Path) {
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::new([name.into()]).unwrap().signed_by(&key, ca).unwrap();
    for (file, pem) in [("ca.pem", ca.pem()), ("own.pem", certificate.pem()), ("own.key", key.serialize_pem())] {
        std::fs::write(dir.join(file), pem).unwrap();
        std::fs::set_permissions(dir.join(file), std::fs::Permissions::from_mode(0o600)).unwrap();
    }
}

#[tokio::test]
async fn both_connections_verify_the_server_and_present_a_certificate() {
    let (ca, database, broker) = (authority("ours"), Server::database(), Server::new("rabbitmq"));
    [&database, &broker].iter().for_each(|server| issue(&ca, "localhost", &server.dir));
    let rules =
        "hostssl all sidecar 127.0.0.1/32 trust clientcert=verify-ca\nhost all postgres 127.0.0.1/32 scram-sha-256";
    std::fs::write(database.dir.join("hba.conf"), rules).unwrap();
    let port = free_port();
    let database_settings = "ssl = on\nssl_ca_file = 'DIR/ca.pem'\nssl_cert_file = 'DIR/own.pem'\n\
                             ssl_key_file = 'DIR/own.key'\nhba_file = 'DIR/hba.conf'";
    let engine = Engine::of(&setting("POSTBOX_TEST_DATABASE_URL"));
    let database_settings =
        engine.pick(database_settings, "ssl-ca=DIR/ca.pem\nssl-cert=DIR/own.pem\nssl-key=DIR/own.key", "");
    let broker_settings = format!(
        "listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.cacertfile = DIR/ca.pem\nssl_options.certfile = DIR/own.pem\n\
         ssl_options.keyfile = DIR/own.key\nssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true"
    );
    let start = async |server: Server, settings: &str| {
        let settings = settings.replace("DIR", server.dir.to_str().unwrap());
        server.start_with(&settings).await
    };
    let (database, broker) = tokio::join!(start(database, database_settings), start(broker, &broker_settings));

    let world = World::on(&database.url, &broker.url).await;
    world
        .db
        .run(engine.pick(
            "create role sidecar login superuser",
            "create user sidecar require x509; grant all on *.* to sidecar",
            "",
        ))
        .await;
    issue(&ca, "sidecar", &world.dir);
    std::fs::write(world.dir.join("other.pem"), authority("theirs").pem()).unwrap();
    let database_url = format!(
        "{}://sidecar@{}",
        engine.pick("postgres", "mariadb", ""),
        world.database_url.split('@').next_back().unwrap()
    );
    let broker_url = format!("{}:{port}", broker.url.replace("amqp:", "amqps:").rsplit_once(':').unwrap().0);
    let configure = |host: &str, tls: &str| {
        let [database_url, broker_url] = [&database_url, &broker_url].map(|url| url.replace("127.0.0.1", host));
        let endpoints = format!(
            "[database]\nurl = '{database_url}'\ntls = {{ {tls} }}\n[broker]\nurl = '{broker_url}'\ntls = {{ {tls} }}"
        );
        world.configure(&format!("{endpoints}\n{}{}", inbox(""), outbox("")));
    };
    let client = "cert_file = 'own.pem', key_file = 'own.key'";
    for (host, tls, phrase) in [
        ("localhost", format!("ca_file = 'other.pem', {client}"), "UnknownIssuer"),
        ("localhost", client.into(), "UnknownIssuer"),
        ("127.0.0.1", format!("ca_file = 'ca.pem', {client}"), "not valid for name"),
        ("localhost", "ca_file = 'ca.pem'".into(), "cannot"), // the broker may reset before its alert is read
    ] {
        configure(host, &tls);
        let findings = world.cli(&["check", "--json"]).expect(1, &[]).lines();
        let refused = findings.iter().filter(|finding| finding["message"].as_str().unwrap().contains(phrase));
        assert_eq!(
            refused.map(|finding| finding["subject"].as_str().unwrap()).collect::<Vec<_>>(),
            ["database", "broker"],
            "{findings:?}"
        );
    }

    configure("localhost", &format!("ca_file = 'ca.pem', {client}"));
    let _sidecar = world.replica().await;
    world.db.fill_with(0..100, "payload, content_type", "repeat('x', n * 5000), 'text/plain'").await;
    world.until_stored(100).await;
}
