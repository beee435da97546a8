//! The rights that a node needs for its flags, each asked for just as the node will use it.
//!
//! The Node authorizer allows a read only for the node's own name or with a selector for its own pods.

use std::fmt;

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{FieldSelectorAttributes, ResourceAttributes, SelfSubjectAccessReview};
use kube::api::PostParams;
use kube::{Api, Client};

use super::{Report, Session};
use crate::cli::backends::BackendName;
use crate::client;
use crate::node::NodeOptions;

#[derive(Clone, Copy, Default, PartialEq)]
enum Need {
    #[default]
    Vital,
    Minor,
    /// Vital. The Node authorizer grants it only for an object that one of the node's pods names.
    ForPods,
}

#[derive(Clone, Default)]
pub(super) struct Right<'a> {
    /// With a space between them.
    verbs: &'a str,
    /// As `RESOURCE[.GROUP][/SUBRESOURCE]`.
    resource: &'a str,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
    selector: Option<String>,
    need: Need,
    /// Goes on from "needed".
    purpose: &'a str,
    other_way: Option<&'a str>,
}

impl<'a> Right<'a> {
    pub(super) fn to(verbs: &'a str, resource: &'a str, purpose: &'a str) -> Self {
        Self { verbs, resource, purpose, ..Self::default() }
    }

    pub(super) fn named(self, name: &'a str) -> Self {
        Self { name: Some(name), ..self }
    }

    fn within(self, namespace: impl Into<Option<&'a str>>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    fn need(self, need: Need) -> Self {
        Self { need, ..self }
    }

    /// The verbs that the client's user lacks.
    pub(super) async fn missing(&self, client: &Client) -> kube::Result<Vec<&'a str>> {
        let (resource, subresource) = self.resource.split_once('/').unwrap_or((self.resource, ""));
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        let selector =
            self.selector.clone().map(|raw| FieldSelectorAttributes { raw_selector: Some(raw), requirements: None });
        let attributes = ResourceAttributes {
            group: Some(group.into()),
            resource: Some(resource.into()),
            subresource: Some(subresource.into()),
            namespace: self.namespace.map(Into::into),
            name: self.name.map(Into::into),
            field_selector: selector,
            ..ResourceAttributes::default()
        };
        let (api, params) = (Api::all(client.clone()), PostParams::default());
        let lacks = async |verb: &'a str| {
            let mut review = SelfSubjectAccessReview::default();
            review.spec.resource_attributes =
                Some(ResourceAttributes { verb: Some(verb.into()), ..attributes.clone() });
            let status = client::in_time(api.create(&params, &review)).await?.status;
            Ok::<_, kube::Error>((!status.is_some_and(|status| status.allowed)).then_some(verb))
        };
        Ok(try_join_all(self.verbs.split(' ').map(lacks)).await?.into_iter().flatten().collect())
    }
}

/// What the verbs apply to.
impl fmt::Display for Right<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.resource)?;
        let parts = [("named", self.name), ("with", self.selector.as_deref()), ("in", self.namespace)];
        parts.into_iter().try_for_each(|(word, part)| part.map_or(Ok(()), |part| write!(out, " {word} {part}")))
    }
}

/// `names` are those of the nodes that are asked about.
fn needed<'a>(options: &'a NodeOptions, backend: BackendName, names: &[&'a str]) -> Vec<Right<'a>> {
    const LEASES: &str = "leases.coordination.k8s.io";
    let namespace = options.namespace.as_deref();
    let only = options.nodes.is_none().then_some(options.nodename.as_str());
    let mut rights = vec![
        Right::to("create", "nodes", "to register"),
        Right { name: only, ..Right::to("list watch", "nodes", "to follow the Node") },
        Right::to("create", LEASES, "to stay Ready").within("kube-node-lease"),
    ];
    for name in names {
        rights.extend([
            Right::to("get patch", "nodes", "to register").named(name),
            Right::to("patch", "nodes/status", "to stay Ready").named(name),
            Right::to("patch", LEASES, "to stay Ready").named(name).within("kube-node-lease"),
        ]);
    }
    let selector = only.map(|name| format!("spec.nodeName={name}"));
    rights.extend([
        Right::to("get", "services", "to tell this cluster from others").named("kubernetes").within("default"),
        Right { selector, ..Right::to("list watch", "pods", "to learn of pods").within(namespace) },
        Right::to("patch", "pods/status", "to report on pods").within(namespace),
        Right::to("delete", "pods", "to finish deletions").within(namespace),
        Right::to("create patch", "events", "for pods' events").within(namespace).need(Need::Minor),
        Right::to("create", "subjectaccessreviews.authorization.k8s.io", "for kubectl logs and exec"),
        Right::to("create", "tokenreviews.authentication.k8s.io", "for callers such as metrics-server")
            .need(Need::Minor),
    ]);
    if options.serving.client_ca_file().is_none() {
        let right = Right::to("list watch", "configmaps", "for kubectl logs and exec").within("kube-system");
        rights.push(Right {
            other_way: Some("pass --client-ca-file"),
            ..right.named("extension-apiserver-authentication")
        });
    }
    if options.serving.rotate_server_certificates {
        let requests = "certificatesigningrequests.certificates.k8s.io";
        rights.push(Right::to("create list watch", requests, "for --rotate-server-certificates"));
    }
    if let Some(owner) = &options.node_owner {
        rights.push(Right::to("get", "clusterroles.rbac.authorization.k8s.io", "for --node-owner").named(owner));
    }
    if backend != BackendName::Mock {
        let for_pods = |verbs, resource| Right::to(verbs, resource, "for pods that use them").need(Need::ForPods);
        rights.extend([
            Right::to("list watch", "services", "for pods' variables"),
            for_pods("list watch", "secrets").within(namespace),
            for_pods("list watch", "configmaps").within(namespace),
            for_pods("create", "serviceaccounts/token").within(namespace),
            for_pods("get", "persistentvolumeclaims").within(namespace),
            for_pods("get", "persistentvolumes"),
        ]);
    }
    if options.provision_volumes {
        rights.extend([
            Right::to("list watch", "persistentvolumeclaims", "for --provision-volumes"),
            Right::to("get list watch create delete", "persistentvolumes", "for --provision-volumes"),
            Right::to("get", "storageclasses.storage.k8s.io", "for --provision-volumes"),
        ]);
    }
    rights
}

pub(super) async fn check(session: &Session, options: &NodeOptions, backend: BackendName, report: &Report) {
    let members = options.members().unwrap_or_default();
    // The two ends of a fleet stand for all of it.
    let mut names: Vec<_> = members.first().into_iter().chain(members.last()).map(|(name, _)| name.as_str()).collect();
    names.dedup();
    let identity = session.user.strip_prefix("system:node:");
    if let Some(own) = identity.filter(|own| names.iter().any(|name| name != own)) {
        let remedy = if options.nodes.is_some() {
            "a fleet needs a ClusterRole".into()
        } else {
            format!("pass --nodename {own}")
        };
        return report.fail("right", format!("{} may act for node {own} alone: {remedy}", session.user));
    }
    let mut left_to_the_authorizer = Vec::new();
    for right in needed(options, backend, &names) {
        match right.missing(&session.client).await {
            Err(error) => {
                return report.skip("right", format!("the API server does not tell: {}", client::explain(&error)));
            }
            Ok(missing) if missing.is_empty() => {
                report.ok("right", format!("{} {right}", right.verbs.replace(' ', ", ")))
            }
            Ok(_) if right.need == Need::ForPods && identity.is_some() => left_to_the_authorizer.push(right.resource),
            Ok(missing) => {
                let or = right.other_way.map(|way| format!(", or {way}")).unwrap_or_default();
                let (verbs, purpose, user) = (missing.join(", "), right.purpose, &session.user);
                let problem = format!("{verbs} {right} is needed {purpose}: grant it to {user} with RBAC{or}");
                if right.need == Need::Minor { report.warn("right", problem) } else { report.fail("right", problem) }
            }
        }
    }
    if !left_to_the_authorizer.is_empty() {
        let resources = left_to_the_authorizer.join(", ");
        report.skip("right", format!("{resources}: the Node authorizer grants each once a pod of the node names it"));
    }
}
