//! The answers of a cluster's name server, by Kubernetes' specification of DNS for Services. No I/O.

use std::net::Ipv4Addr;

use bytes::Bytes;
use simple_dns::rdata::{CNAME, RData, SRV};
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};

const TTL_SECONDS: u32 = 5;

/// What a Service's name stands for.
pub(super) enum Record {
    Alias(String),
    /// The Service's own address, or those of a headless Service's pods.
    Addresses(Vec<Endpoint>),
}

pub(super) struct Endpoint {
    pub(super) address: Ipv4Addr,
    /// A pod's name within the Service.
    pub(super) hostname: Option<String>,
    /// Such as `_http._tcp`, with its number.
    pub(super) ports: Vec<(String, u16)>,
}

/// The first IPv4 name server of a `resolv.conf`.
pub(crate) fn first_name_server(resolv_conf: &str) -> Option<Ipv4Addr> {
    resolv_conf.lines().find_map(|line| line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok())
}

fn reply(query: &Packet<'_>, code: RCODE, answers: Vec<RData<'_>>) -> Option<Bytes> {
    let (mut reply, question) = (Packet::new_reply(query.id()), query.questions.first()?);
    reply.set_flags(PacketFlag::AUTHORITATIVE_ANSWER | PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    (*reply.rcode_mut(), reply.questions) = (code, vec![question.clone()]);
    let record = |data| ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, data);
    reply.answers = answers.into_iter().map(record).collect();
    reply.build_bytes_vec_compressed().ok().map(Bytes::from)
}

/// Says that `query` cannot be answered now.
pub(super) fn failure(query: &[u8]) -> Option<Bytes> {
    reply(&Packet::parse(query).ok()?, RCODE::ServerFailure, Vec::new())
}

/// The same question for the alias with which `reply` ends, if it does.
pub(super) fn query_for_alias(reply: &[u8]) -> Option<Bytes> {
    let reply = Packet::parse(reply).ok()?;
    let RData::CNAME(CNAME(alias)) = &reply.answers.last()?.rdata else { return None };
    let (mut query, asked) = (Packet::new_query(reply.id()), reply.questions.first()?);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question { qname: alias.clone(), ..asked.clone() });
    (asked.qtype != QTYPE::TYPE(TYPE::CNAME)).then(|| query.build_bytes_vec().ok().map(Bytes::from))?
}

/// `reply` with the answers of `more`. `None` if that has none.
pub(super) fn join(reply: &[u8], more: &[u8]) -> Option<Bytes> {
    let (mut reply, more) = (Packet::parse(reply).ok()?, Packet::parse(more).ok()?);
    more.answers.first()?;
    reply.answers.extend(more.answers);
    reply.build_bytes_vec_compressed().ok().map(Bytes::from)
}

/// The labels of a name that come before the cluster's domain.
pub(super) struct ClusterName(Vec<String>);

impl ClusterName {
    /// `None` if the query is for a name outside the cluster, or is none.
    pub(super) fn in_query(query: &[u8], domain: &str) -> Option<Self> {
        let name = Packet::parse(query).ok()?.questions.first()?.qname.to_string().to_lowercase();
        let labels = name.strip_suffix(&domain.trim_end_matches('.').to_lowercase())?.strip_suffix('.')?;
        Some(Self(labels.split('.').map(String::from).collect()))
    }

    /// The namespace and name of the Service that it lies in.
    pub(super) fn service(&self) -> Option<(&str, &str)> {
        match &self.0[..] {
            [.., name, namespace, kind] if kind == "svc" => Some((namespace, name)),
            _ => None,
        }
    }

    /// `record` is that of [`Self::service`], if it exists.
    pub(super) fn answer(&self, query: &[u8], record: Option<&Record>, domain: &str) -> Option<Bytes> {
        let query = Packet::parse(query).ok()?;
        let kind = query.questions.first()?.qtype;
        let is_asked = |data: &RData<'_>| {
            matches!(data, RData::CNAME(_)) || kind == QTYPE::TYPE(data.type_code()) || kind == QTYPE::ANY
        };
        let all = self.records(record, domain, kind == QTYPE::TYPE(TYPE::SRV));
        let code = if all.is_empty() { RCODE::NameError } else { RCODE::NoError };
        reply(&query, code, all.into_iter().filter(is_asked).collect())
    }

    /// Empty if the name does not exist.
    fn records(&self, record: Option<&Record>, domain: &str, with_ports: bool) -> Vec<RData<'static>> {
        let name = |text: &str| Name::new_unchecked(text).into_owned();
        let address = |address: Ipv4Addr| RData::A(address.into());
        let (within, service) = self.0.split_at(self.0.len().saturating_sub(3));
        let endpoints = match (record, &self.0[..]) {
            (Some(Record::Addresses(endpoints)), _) => endpoints,
            (Some(Record::Alias(other)), [_, _, _]) => return vec![RData::CNAME(CNAME(name(other)))],
            (_, [dashed, _, kind]) if kind == "pod" => {
                return dashed.replace('-', ".").parse().map(address).into_iter().collect();
            }
            _ => return Vec::new(),
        };
        let (within, mut records) = (within.join("."), Vec::new());
        for endpoint in endpoints {
            if within.is_empty() || endpoint.hostname.as_ref() == Some(&within) {
                records.push(address(endpoint.address));
            }
            let labels: Vec<&str> =
                endpoint.hostname.iter().chain(service).map(String::as_str).chain([domain]).collect();
            for (_, port) in
                endpoint.ports.iter().filter(|(label, _)| *label == within || (with_ports && within.is_empty()))
            {
                records.push(RData::SRV(SRV {
                    priority: 0,
                    weight: 100,
                    port: *port,
                    target: name(&labels.join(".")),
                }));
            }
        }
        records
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const DOMAIN: &str = "cluster.local";

    fn query(name: &str, kind: TYPE) -> Vec<u8> {
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
        query.build_bytes_vec().unwrap()
    }

    fn headless() -> Record {
        let pod = |(hostname, last): (&str, u8)| Endpoint {
            address: [10, 0, 0, last].into(),
            hostname: Some(hostname.into()),
            ports: vec![("_db._tcp".into(), 5432)],
        };
        Record::Addresses([("a", 1), ("b", 2)].map(pod).into())
    }

    /// `None` for a name that does not exist.
    fn look_up(name: &str, kind: TYPE, record: Option<&Record>) -> Option<String> {
        let query = query(name, kind);
        let reply = ClusterName::in_query(&query, DOMAIN).unwrap().answer(&query, record, DOMAIN).unwrap();
        let reply = Packet::parse(&reply).unwrap();
        assert_eq!(reply.id(), 7);
        let text = |answer: &ResourceRecord<'_>| match &answer.rdata {
            RData::A(a) => Ipv4Addr::from_bits(a.address).to_string(),
            RData::SRV(srv) => format!("{}:{}", srv.target, srv.port),
            RData::CNAME(other) => other.0.to_string(),
            other => panic!("{other:?}"),
        };
        (reply.rcode() == RCODE::NoError).then(|| reply.answers.iter().map(text).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_headless_service_names_its_pods_and_their_ports() {
        let find = |name: &str, kind| look_up(&format!("{name}.NS.svc.Cluster.local"), kind, Some(&headless()));
        assert_eq!(find("s", TYPE::A).unwrap(), "10.0.0.1 10.0.0.2");
        assert_eq!(find("b.s", TYPE::A).unwrap(), "10.0.0.2");
        assert_eq!(
            find("_db._tcp.s", TYPE::SRV).unwrap(),
            "a.s.ns.svc.cluster.local:5432 b.s.ns.svc.cluster.local:5432"
        );
        assert_eq!([find("s", TYPE::AAAA), find("c.s", TYPE::A)], [Some(String::new()), None]);
    }

    #[test]
    fn other_names_are_aliases_addresses_absent_or_not_ours() {
        let alias = Record::Alias("example.com".into());
        assert_eq!(look_up("s.ns.svc.cluster.local", TYPE::A, Some(&alias)).unwrap(), "example.com");
        assert_eq!(look_up("10-1-2-3.ns.pod.cluster.local", TYPE::A, None).unwrap(), "10.1.2.3");
        assert_eq!(
            ["s.ns.svc.cluster.local", "s.cluster.local"].map(|name| look_up(name, TYPE::A, None)),
            [None, None]
        );
        assert!(ClusterName::in_query(&query("mycluster.local", TYPE::A), DOMAIN).is_none());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_damaged_query_panics(damage: Vec<(prop::sample::Index, u8)>, length: prop::sample::Index) {
            let mut query = query("a.s.ns.svc.cluster.local", TYPE::SRV);
            let size = query.len();
            damage.iter().take(3).for_each(|(at, byte)| query[at.index(size)] = *byte);
            for query in [&query[..], &query[..length.index(size)]] {
                failure(query);
                ClusterName::in_query(query, DOMAIN).map(|name| name.answer(query, Some(&headless()), DOMAIN));
            }
        }
    }
}
