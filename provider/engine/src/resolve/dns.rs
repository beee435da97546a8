//! A pod's `/etc/resolv.conf`.

use std::collections::{BTreeMap, HashSet};

use outrigger_contract::k8s::Pod;
use outrigger_contract::{Event, NodeFacts};

use super::{namespace, on_host_network, spec, text};

/// What resolvers accept. A kubelet drops the rest.
const MAX_NAMESERVERS: usize = 3;
const MAX_SEARCH_DOMAINS: usize = 32;
const MAX_DOMAIN_LENGTH: usize = 253;
const MAX_SEARCH_LINE_LENGTH: usize = 2048;

#[derive(Default)]
struct Resolver {
    servers: Vec<String>,
    searches: Vec<String>,
    /// A flag's value is empty.
    options: BTreeMap<String, String>,
}

/// The file, and the warnings about what was left out of it.
pub(crate) fn resolv_conf(pod: &Pod, node: &NodeFacts) -> (String, Vec<Event>) {
    let mut resolver = compose(pod, node);
    let warnings = resolver.apply_limits();
    (resolver.render(), warnings)
}

fn compose(pod: &Pod, node: &NodeFacts) -> Resolver {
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
    resolver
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

    /// Drops duplicates and whatever exceeds a limit. Returns the kubelet's warnings about the limits.
    fn apply_limits(&mut self) -> Vec<Event> {
        [&mut self.servers, &mut self.searches].into_iter().for_each(drop_duplicates);
        let (servers, searches, mut line_length) = (self.servers.len(), self.searches.len(), 0);
        self.servers.truncate(MAX_NAMESERVERS);
        self.searches.truncate(MAX_SEARCH_DOMAINS);
        self.searches.retain(|domain| domain.len() <= MAX_DOMAIN_LENGTH);
        self.searches.retain(|domain| {
            line_length += domain.len() + 1;
            line_length <= MAX_SEARCH_LINE_LENGTH + 1
        });
        let lines = [
            (servers, &self.servers, "Nameserver", "nameservers", "nameserver"),
            (searches, &self.searches, "Search Line", "search paths", "search"),
        ];
        let cut = lines.into_iter().filter(|(before, kept, ..)| kept.len() < *before);
        cut.map(|(_, kept, title, items, keyword)| {
            let kept = kept.join(" ");
            let message = format!(
                "{title} limits were exceeded, some {items} have been omitted, the applied {keyword} line is: {kept}"
            );
            Event::warning("DNSConfigForming", message)
        })
        .collect()
    }

    fn render(&self) -> String {
        let searches: String = self.searches.iter().map(|domain| format!(" {domain}")).collect();
        let options = self.options.iter().map(|(name, value)| match value.as_str() {
            "" => format!(" {name}"),
            value => format!(" {name}:{value}"),
        });
        let line = |keyword, words: String| if words.is_empty() { words } else { format!("{keyword}{words}\n") };
        let mut file = line("search", searches);
        file.extend(self.servers.iter().map(|server| format!("nameserver {server}\n")));
        file + &line("options", options.collect())
    }
}

fn drop_duplicates(words: &mut Vec<String>) {
    let mut seen = HashSet::new();
    words.retain(|word| seen.insert(word.clone()));
}
