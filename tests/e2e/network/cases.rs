//! What a pod can call and who can call it, on whichever node a case has.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::timeout;

use super::site::{Site, address_of};
use crate::harness::*;

/// Answers `/` on port 80 with its name, and `/cgi-bin/caller` with the caller's address.
pub(super) fn web(c: &Case, name: &str) -> Value {
    let script = format!(
        r#"mkdir /tmp/cgi-bin; printf '#!/bin/sh\necho; echo $REMOTE_ADDR' > /tmp/cgi-bin/caller; chmod +x /tmp/cgi-bin/caller
        echo {name} > /tmp/index.html; httpd -p 0.0.0.0:80 -h /tmp; {IDLE}"#
    );
    let probe = json!({"tcpSocket": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 30});
    c.spec([c.sh(&script).with(json!({"ports": [{"name": "web", "containerPort": 80}], "readinessProbe": probe}))])
}

/// Starts a pod with the label `app`, and waits until it is ready.
pub(super) async fn start(c: &Case, name: &str, app: &str, spec: Value) -> Result<Ipv4Addr> {
    c.start_with(name, json!({"labels": {"app": app}}), spec).await?;
    address_of(&c.ready(name).await?)
}

/// A Service for the pods whose label `app` is its name.
pub(super) async fn service(c: &Case, name: &str, fields: Value) -> Result<()> {
    let spec = json!({"selector": {"app": name}, "ports": [{"name": "web", "port": 80, "targetPort": "web"}]});
    c.create("services", name, json!({"spec": spec.with(fields)})).await.map(drop)
}

/// The output of a script, once it succeeds and prints something.
pub(super) async fn eventually(c: &Case, pod: &str, script: &str) -> Result<String> {
    let limited = format!("timeout 20 sh -c '{}'", script.replace('\'', r"'\''"));
    until(&format!("{script:?} in {pod}"), async || c.exec(pod, &limited).await, |out| !out.is_empty()).await
}

pub(super) async fn connect(address: impl Into<SocketAddr> + Copy) -> Result<TcpStream> {
    until("a port to open", async || Ok(TcpStream::connect(address.into()).await?), |_| true).await
}

/// Sends `request`, closes that half, and reads the answer to its end.
pub(super) async fn ask(mut connection: TcpStream, request: &[u8]) -> Result<String> {
    let exchange = async {
        connection.write_all(request).await?;
        connection.shutdown().await?;
        let mut answer = String::new();
        connection.read_to_string(&mut answer).await.map(|_| answer)
    };
    Ok(within("an answer", exchange).await??)
}

async fn is_refused(address: (Ipv4Addr, u16)) -> Result<bool> {
    let outcome = within("a connection", TcpStream::connect(address)).await?;
    Ok(outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused))
}

/// What holds with a gateway or without. It leaves the pods `a` and `b` in the headless Service `members`.
pub(super) async fn among_themselves(c: &Case) -> Result<()> {
    tokio::try_join!(
        service(c, "members", json!({"clusterIP": "None"})),
        service(c, "web", json!({"selector": {"app": "members"}}))
    )?;
    let member = |name| start(c, name, "members", web(c, name).with(json!({"hostname": name, "subdomain": "members"})));
    let (a, b) = tokio::try_join!(member("a"), member("b"))?;
    assert_ne!(a, b);
    assert_eq!(eventually(c, "a", "wget -qO- http://b.members/").await?, "b\n");
    assert_eq!(eventually(c, "a", &format!("wget -qO- http://{b}/cgi-bin/caller")).await?, format!("{a}\n"));
    assert_eq!(eventually(c, "a", &format!("nc -w15 {b} 81 2>&1 | grep -o refused")).await?, "refused\n");
    eventually(c, "a", "nslookup -type=a none.default.svc.cluster.local. | grep NXDOMAIN").await?;
    let api =
        "printf 'GET / HTTP/1.0\\r\\n\\r\\n' | nc -w15 kubernetes.default.svc.cluster.local 443 | grep 'HTTPS server'";
    eventually(c, "a", api).await?;
    let other = format!("b.members.{}.svc.cluster.local", c.namespace);
    c.create("services", "alias", json!({"spec": {"type": "ExternalName", "externalName": other}})).await?;
    assert_eq!(eventually(c, "a", "wget -qO- http://alias/").await?, "b\n");
    c.start_ready("client", c.spec([c.sh(IDLE)])).await?;
    eventually(c, "client", "for i in $(seq 30); do wget -qO- http://web/; done | sort -u | xargs | grep 'a b'")
        .await?;

    // The network is there for the first init container and for the last hook, with no second try.
    let call = |page: &str| format!("wget -qO- http://{b}/cgi-bin/{page}");
    c.exec("b", r#"printf '#!/bin/sh\necho; touch /tmp/stopped' > /tmp/cgi-bin/stop; chmod +x /tmp/cgi-bin/stop"#)
        .await?;
    let main = c.sh(IDLE).with(json!({"lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", call("stop")]}}}}));
    c.start_ready("whole-life", c.spec([main]).after([c.sh(&call("caller")).named("init")])).await?;
    c.delete("pods/whole-life").await?;
    c.gone("whole-life").await?;
    c.exec("b", "test -e /tmp/stopped").await.map(drop)
}

pub(super) async fn through_a_gateway(site: &Site, c: &Case) -> Result<()> {
    among_themselves(c).await.context("among themselves")?;
    service(c, "there", json!({})).await?;
    let (there, a) = (start(c, "there", "there", site.inside(web(c, "there"))).await?, address_of(&c.pod("a").await?)?);

    assert_eq!(eventually(c, "a", "wget -qO- http://there/").await?, "there\n");
    assert_eq!(eventually(c, "a", &format!("wget -qO- http://{there}/cgi-bin/caller")).await?, format!("{a}\n"));
    assert_eq!(eventually(c, "there", &format!("wget -qO- http://{a}/cgi-bin/caller")).await?, format!("{there}\n"));
    assert_eq!(eventually(c, "a", &format!("nc -w15 {there} 81 2>&1 | grep -o refused")).await?, "refused\n");
    assert_eq!(eventually(c, "there", "wget -qO- http://b.members/").await?, "b\n");
    eventually(c, "there", "for i in $(seq 30); do wget -qO- http://web/; done | sort -u | xargs | grep 'a b'").await?;
    let digest = c.exec("a", "seq 500000 | tee /tmp/big | md5sum").await?;
    c.exec("there", "seq 500000 > /tmp/big").await?;
    for (from, to) in [("a", there), ("there", a)] {
        assert_eq!(c.exec(from, &format!("wget -qO- http://{to}/big | md5sum")).await?, digest, "in {from}");
    }
    tokio::try_join!(ports_open_and_close(c), streams_end_as_they_do_in_tcp(c, there), udp(c, there))?;
    Ok(())
}

async fn ports_open_and_close(c: &Case) -> Result<()> {
    let env = json!([{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]);
    let script =
        format!("nc -ll -p 41234 -e wc -c & httpd -p 127.0.0.1:8081 -h /tmp; httpd -p $IP:8082 -h /tmp; {IDLE}");
    let address = start(c, "ports", "ports", c.spec([c.sh(&script).with(json!({"env": env}))])).await?;
    assert_eq!(ask(connect((address, 41234)).await?, &vec![0; 3_000_000]).await?, "3000000\n", "half-close");
    assert!(ask(connect((address, 8082)).await?, b"GET / HTTP/1.0\r\n\r\n").await?.contains("404"));
    assert!(is_refused((address, 8081)).await? && is_refused((address, 8083)).await?);
    c.exec("ports", "killall nc").await?;
    until("the port to close", async || is_refused((address, 41234)).await, |is_refused| *is_refused).await.map(drop)
}

/// The address of the tests' own machine on the pods' bridge, which lies in the pods' range.
fn bridge_address(pod: Ipv4Addr) -> Ipv4Addr {
    Ipv4Addr::from_bits(pod.to_bits() & !0xffff | 1)
}

async fn streams_end_as_they_do_in_tcp(c: &Case, there: Ipv4Addr) -> Result<()> {
    let server = TcpListener::bind((bridge_address(there), 0)).await?;
    let at = server.local_addr()?.to_string();
    let perl = |script: &str| json!({"name": "main", "image": "host", "command": ["perl", "-MIO::Socket::INET", "-e", script, at]});
    let accept = async || anyhow::Ok(within("a caller", server.accept()).await??.0);

    // It ends as soon as it has written, and all of that must still arrive.
    c.start("writer", c.spec([perl("$s = IO::Socket::INET->new($ARGV[0]) or die; print $s 'x' x 2_000_000")])).await?;
    assert_eq!(ask(accept().await?, b"").await?.len(), 2_000_000);

    // A pod that writes to a peer that has closed is told so.
    let script =
        "$SIG{PIPE} = IGNORE; $s = IO::Socket::INET->new($ARGV[0]) or die; <$s>; 1 while syswrite $s, 'x' x 9999";
    c.start("late", c.spec([perl(script)])).await?;
    drop(accept().await?);
    c.ended("late").await?;

    let many = "@all = map { IO::Socket::INET->new($ARGV[0]) or die $! } 1..300; print $_ 'x' for @all; shutdown $_, 1 for @all;
        print scalar(grep { <$_> eq 'y' } @all), qq(\\n); $s = IO::Socket::INET->new($ARGV[0]); print $s 'x'; sysread $s, $_, 1; print qq($!\\n)";
    c.start("many", c.spec([perl(many)])).await?;
    let mut all = Vec::new();
    while all.len() < 300 {
        all.push(accept().await?);
    }
    let answer = async |mut connection: TcpStream| {
        let mut request = String::new();
        connection.read_to_string(&mut request).await?;
        ensure!(request == "x", "{request:?}");
        Ok(connection.write_all(b"y").await?)
    };
    within("300 requests", try_join_all(all.into_iter().map(answer))).await??;
    let mut last = accept().await?;
    within("a byte", last.read_u8()).await??;
    rustix::net::sockopt::set_socket_linger(&last, Some(Duration::ZERO))?;
    drop(last);
    c.ended("many").await?;
    assert_eq!(c.log("many", "main").await?, "300\nConnection reset by peer\n");
    Ok(())
}

async fn udp(c: &Case, there: Ipv4Addr) -> Result<()> {
    let socket = UdpSocket::bind((bridge_address(there), 0)).await?;
    let unread = UdpSocket::bind((bridge_address(there), 0)).await?;
    // It first begins more flows than a pod may have.
    let script = "IO::Socket::INET->new(Proto => 'udp', PeerAddr => $ARGV[1])->send('x') for 1..1500;
        $s = IO::Socket::INET->new(Proto => 'udp', LocalPort => 5353) or die;
        $out = IO::Socket::INET->new(Proto => 'udp', PeerAddr => $ARGV[0]) or die;
        while ($s->recv($_, 65000)) { $s->send(uc); $out->send(length) }";
    let command = [
        "perl",
        "-MIO::Socket::INET",
        "-e",
        script,
        &socket.local_addr()?.to_string(),
        &unread.local_addr()?.to_string(),
    ];
    let address =
        start(c, "udp", "udp", c.spec([json!({"name": "main", "image": "host", "command": command})]).grace(1)).await?;
    // Any datagram may be lost, so the exchange is repeated until both of its answers have come.
    let mut seen = std::collections::BTreeSet::new();
    let exchange = async || {
        socket.send_to(&[b'a'; 9000], (address, 5353)).await?;
        let mut buffer = vec![0; 65_536];
        while let Ok(received) = timeout(Duration::from_millis(500), socket.recv_from(&mut buffer)).await {
            let (length, from) = received?;
            ensure!(from.ip() == address, "a datagram came from {from}");
            seen.insert((from.port() == 5353, buffer[..length].to_vec()));
        }
        Ok(seen.len())
    };
    until("a reply and a datagram of the pod's own", exchange, |count| *count >= 2).await?;
    assert!(seen == [(true, vec![b'A'; 9000]), (false, b"9000".to_vec())].into());
    Ok(())
}
