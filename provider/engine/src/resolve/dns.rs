//! A pod's `/etc/resolv.conf`.

use std::collections::{BTreeMap, HashSet};

use outrigger_contract::NodeFacts;
use outrigger_contract::k8s::Pod;

use super::{namespace, on_host_network, spec, text};

/// What resolvers accept. A kubelet drops the rest.
const MOST_SERVERS: usize = 3;
const MOST_SEARCHES: usize = 32;
const LONGEST_DOMAIN: usize = 253;
const LONGEST_SEARCH_LINE: usize = 2048;

#[derive(Default)]
struct Resolver {
    servers: Vec<String>,
    searches: Vec<String>,
    /// A flag's value is empty.
    options: BTreeMap<String, String>,
}

pub(super) fn resolv_conf(pod: &Pod, node: &NodeFacts) -> String {
    let policy = text(&spec(pod).dns_policy);
    let mut resolver = if policy == "None" { Resolver::default() } else { Resolver::parse(&node.resolv_conf) };
    let cluster_first = match policy {
        "None" | "Default" => false,
        "ClusterFirstWithHostNet" => true,
        _ => !on_host_network(pod),
    };
    if cluster_first && !node.cluster_dns.is_empty() {
        resolver.servers = node.cluster_dns.iter().map(ToString::to_string).collect();
        resolver.options = BTreeMap::from([("ndots".into(), "5".into())]);
        let domain = &node.cluster_domain;
        if !domain.is_empty() {
            let own = [format!("{}.svc.{domain}", namespace(pod)), format!("svc.{domain}"), domain.clone()];
            resolver.searches.splice(..0, own);
        }
    }
    if let Some(config) = &spec(pod).dns_config {
        resolver.servers.extend(config.nameservers.iter().flatten().cloned());
        resolver.searches.extend(config.searches.iter().flatten().cloned());
        let options = config.options.iter().flatten();
        resolver.options.extend(options.map(|option| (text(&option.name).into(), text(&option.value).into())));
    }
    resolver.render()
}

impl Resolver {
    fn parse(file: &str) -> Self {
        let mut resolver = Self::default();
        for mut words in file.lines().map(str::split_whitespace) {
            match words.next() {
                Some("nameserver") => resolver.servers.extend(words.next().map(String::from)),
                Some("search") => {
                    let domains = words.map(|domain| domain.strip_suffix('.').unwrap_or(domain));
                    resolver.searches = domains.filter(|domain| !domain.is_empty()).map(String::from).collect();
                }
                Some("options") => {
                    let options = words.map(|option| option.split_once(':').unwrap_or((option, "")));
                    resolver.options.extend(options.map(|(name, value)| (name.into(), value.into())));
                }
                _ => {}
            }
        }
        resolver
    }

    fn render(&self) -> String {
        let mut line_length = 0;
        let searches = distinct(&self.searches).take(MOST_SEARCHES).filter(|domain| domain.len() <= LONGEST_DOMAIN);
        let searches = searches.take_while(|domain| {
            line_length += domain.len() + 1;
            line_length <= LONGEST_SEARCH_LINE + 1
        });
        let searches: String = searches.map(|domain| format!(" {domain}")).collect();
        let options = self.options.iter().map(|(name, value)| match value.as_str() {
            "" => format!(" {name}"),
            value => format!(" {name}:{value}"),
        });
        let line = |keyword, words: String| if words.is_empty() { words } else { format!("{keyword}{words}\n") };
        let mut file = line("search", searches);
        file.extend(distinct(&self.servers).take(MOST_SERVERS).map(|server| format!("nameserver {server}\n")));
        file + &line("options", options.collect())
    }
}

fn distinct(words: &[String]) -> impl Iterator<Item = &String> {
    let mut seen = HashSet::new();
    words.iter().filter(move |word| seen.insert(*word))
}
