//! kwok's flags for the Nodes that the mock takes over.

use ipnet::Ipv4Net;

#[derive(clap::Args, Clone, Debug, Default)]
pub(crate) struct AdoptionOptions {
    /// Makes the mock serve every Node that no other program holds.
    #[arg(long)]
    pub(crate) manage_all_nodes: bool,
    /// Makes the mock serve the Nodes whose annotations match, such as kwok.x-k8s.io/node=fake.
    #[arg(long, value_name = "SELECTOR")]
    pub(crate) manage_nodes_with_annotation_selector: Option<String>,
    /// Makes the mock serve the Nodes whose labels match. With the flag above, both must.
    #[arg(long, value_name = "SELECTOR")]
    pub(crate) manage_nodes_with_label_selector: Option<String>,
    /// Makes the mock serve the Node of this name.
    #[arg(long, value_name = "NAME")]
    pub(crate) manage_single_node: Option<String>,
    /// Where mock pods' addresses come from until it is full [default: 240.0.0.0/5]
    #[arg(long, value_name = "RANGE")]
    pub(crate) cidr: Option<Ipv4Net>,
}

impl AdoptionOptions {
    /// The flags that narrow the Nodes down, with their values. As in kwok, an empty one counts as not given.
    pub(crate) fn filters(&self) -> [(&'static str, &str); 3] {
        [
            ("--manage-nodes-with-annotation-selector", &self.manage_nodes_with_annotation_selector),
            ("--manage-nodes-with-label-selector", &self.manage_nodes_with_label_selector),
            ("--manage-single-node", &self.manage_single_node),
        ]
        .map(|(flag, value)| (flag, value.as_deref().unwrap_or_default().trim()))
    }

    /// For any backend but the mock.
    pub(crate) fn refuse(&self) -> anyhow::Result<()> {
        self.given().first().map_or(Ok(()), |flag| anyhow::bail!("{flag} needs --provider mock"))
    }

    /// Those that were given, as words for a command line.
    pub(crate) fn given(&self) -> Vec<String> {
        let filters = self.filters().into_iter().filter(|(_, value)| !value.is_empty());
        let mut words: Vec<_> = filters.map(|(flag, value)| format!("{flag}={value}")).collect();
        words.extend(self.manage_all_nodes.then(|| "--manage-all-nodes".into()));
        words.extend(self.cidr.map(|range| format!("--cidr={range}")));
        words
    }
}
