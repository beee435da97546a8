//! The permissions that a node needs for its flags. Each is checked with the name or selector that the node will use.
//!
//! The Node authorizer allows a read only for the node's own name or with a selector for its own pods.

use std::fmt;

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{FieldSelectorAttributes, ResourceAttributes, SelfSubjectAccessReview};
use kube::api::PostParams;
use kube::{Api, Client};

use super::{Connection, Report};
use crate::cli::backends::BackendName;
use crate::cli::commands::node::NodeOptions;
use crate::client;
use crate::node::Fleet;

#[derive(Clone, Copy, Default, PartialEq)]
enum Importance {
    #[default]
    Required,
    Optional,
    /// Required, but the Node authorizer grants it only for an object that one of the node's pods names.
    ForPods,
}

#[derive(Clone, Default)]
pub(super) struct Permission<'a> {
    /// With a space between them.
    verbs: &'a str,
    /// As `RESOURCE[.GROUP][/SUBRESOURCE]`.
    resource: &'a str,
    namespace: Option<&'a str>,
    name: Option<&'a str>,
    selector: Option<String>,
    importance: Importance,
    /// Completes "is needed ..." in the message.
    purpose: &'a str,
    alternative: Option<&'a str>,
}

impl<'a> Permission<'a> {
    pub(super) fn to(verbs: &'a str, resource: &'a str, purpose: &'a str) -> Self {
        Self { verbs, resource, purpose, ..Self::default() }
    }

    pub(super) fn named(self, name: &'a str) -> Self {
        Self { name: Some(name), ..self }
    }

    fn within(self, namespace: impl Into<Option<&'a str>>) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    fn importance(self, importance: Importance) -> Self {
        Self { importance, ..self }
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
            let status = client::with_deadline(api.create(&params, &review)).await?.status;
            Ok::<_, kube::Error>((!status.is_some_and(|status| status.allowed)).then_some(verb))
        };
        Ok(try_join_all(self.verbs.split(' ').map(lacks)).await?.into_iter().flatten().collect())
    }
}

/// What the verbs apply to.
impl fmt::Display for Permission<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.resource)?;
        let parts = [("named", self.name), ("with", self.selector.as_deref()), ("in", self.namespace)];
        parts.into_iter().try_for_each(|(word, part)| part.map_or(Ok(()), |part| write!(out, " {word} {part}")))
    }
}

/// `names` are those of the nodes that are asked about.
fn needed<'a>(options: &'a NodeOptions, fleet: &Fleet, backend: BackendName, names: &[&'a str]) -> Vec<Permission<'a>> {
    const LEASES: &str = "leases.coordination.k8s.io";
    let namespace = options.namespace.as_deref();
    let only = fleet.is_single().then_some(options.nodename.as_str());
    let mut permissions = vec![
        Permission { name: only, ..Permission::to("list watch", "nodes", "to follow the Node") },
        Permission::to("create", LEASES, "to stay Ready").within("kube-node-lease"),
    ];
    permissions.extend(names.first().map(|_| Permission::to("create", "nodes", "to register")));
    if fleet.adopts.is_some() {
        permissions.extend([
            Permission::to("get", "nodes", "to adopt Nodes"),
            Permission::to("patch", "nodes/status", "to adopt Nodes"),
            Permission::to("get patch", LEASES, "to adopt Nodes").within("kube-node-lease"),
        ]);
    }
    for name in names {
        permissions.extend([
            Permission::to("get patch", "nodes", "to register").named(name),
            Permission::to("patch", "nodes/status", "to stay Ready").named(name),
            Permission::to("patch", LEASES, "to stay Ready").named(name).within("kube-node-lease"),
        ]);
    }
    if let Some(name) = names.first().filter(|_| options.leader_elect) {
        permissions.push(Permission::to("get", LEASES, "to elect a leader").named(name).within("kube-node-lease"));
    }
    let selector = only.map(|name| format!("spec.nodeName={name}"));
    permissions.extend([
        Permission::to("get", "services", "to tell this cluster from others").named("kubernetes").within("default"),
        Permission { selector, ..Permission::to("list watch", "pods", "to learn of pods").within(namespace) },
        Permission::to("patch", "pods/status", "to report on pods").within(namespace),
        Permission::to("delete", "pods", "to finish deletions").within(namespace),
        Permission::to("create patch", "events", "for pods' events").within(namespace).importance(Importance::Optional),
        Permission::to("create", "subjectaccessreviews.authorization.k8s.io", "for kubectl logs and exec"),
        Permission::to("create", "tokenreviews.authentication.k8s.io", "for callers such as metrics-server")
            .importance(Importance::Optional),
    ]);
    if options.serving.client_ca_file().is_none() {
        let permission = Permission::to("list watch", "configmaps", "for kubectl logs and exec").within("kube-system");
        permissions.push(Permission {
            alternative: Some("pass --client-ca-file"),
            ..permission.named("extension-apiserver-authentication")
        });
    }
    if options.serving.rotate_server_certificates {
        let requests = "certificatesigningrequests.certificates.k8s.io";
        permissions.push(Permission::to("create list watch", requests, "for --rotate-server-certificates"));
    }
    if let Some(owner) = &options.node_owner {
        permissions
            .push(Permission::to("get", "clusterroles.rbac.authorization.k8s.io", "for --node-owner").named(owner));
    }
    if !backend.is_simulated() {
        let for_pods =
            |verbs, resource| Permission::to(verbs, resource, "for pods that use them").importance(Importance::ForPods);
        permissions.extend([
            Permission::to("list watch", "services", "for pods' variables"),
            for_pods("list watch", "secrets").within(namespace),
            for_pods("list watch", "configmaps").within(namespace),
            for_pods("create", "serviceaccounts/token").within(namespace),
            for_pods("get", "persistentvolumeclaims").within(namespace),
            for_pods("get", "persistentvolumes"),
            Permission::to("get", "runtimeclasses.node.k8s.io", "for pods that name one")
                .importance(Importance::Optional),
        ]);
    }
    if options.provision_volumes {
        permissions.extend([
            Permission::to("list watch", "persistentvolumeclaims", "for --provision-volumes"),
            Permission::to("get list watch create delete", "persistentvolumes", "for --provision-volumes"),
            Permission::to("get", "storageclasses.storage.k8s.io", "for --provision-volumes"),
        ]);
    }
    permissions
}

pub(super) async fn check(
    connection: &Connection,
    options: &NodeOptions,
    fleet: &Fleet,
    backend: BackendName,
    report: &Report,
) {
    let members = &fleet.members;
    // Only the first and last node of a fleet are checked.
    let mut names: Vec<_> =
        members.first().into_iter().chain(members.last()).map(|member| member.name.as_str()).collect();
    names.dedup();
    let identity = connection.user.strip_prefix("system:node:");
    if let Some(own) = identity.filter(|own| fleet.adopts.is_some() || names.iter().any(|name| name != own)) {
        let remedy =
            if fleet.is_single() { format!("pass --nodename {own}") } else { "a fleet needs a ClusterRole".into() };
        return report.fail("right", format!("{} may act for node {own} alone: {remedy}", connection.user));
    }
    let mut left_to_the_authorizer = Vec::new();
    for permission in needed(options, fleet, backend, &names) {
        match permission.missing(&connection.client).await {
            Err(error) => {
                return report.skip("right", format!("the API server does not tell: {}", client::explain(&error)));
            }
            Ok(missing) if missing.is_empty() => {
                report.ok("right", format!("{} {permission}", permission.verbs.replace(' ', ", ")))
            }
            Ok(_) if permission.importance == Importance::ForPods && identity.is_some() => {
                left_to_the_authorizer.push(permission.resource)
            }
            Ok(missing) => {
                let or = permission.alternative.map(|way| format!(", or {way}")).unwrap_or_default();
                let (verbs, purpose, user) = (missing.join(", "), permission.purpose, &connection.user);
                let problem = format!("{verbs} {permission} is needed {purpose}: grant it to {user} with RBAC{or}");
                if permission.importance == Importance::Optional {
                    report.warn("right", problem)
                } else {
                    report.fail("right", problem)
                }
            }
        }
    }
    if !left_to_the_authorizer.is_empty() {
        let resources = left_to_the_authorizer.join(", ");
        report.skip("right", format!("{resources}: the Node authorizer grants each once a pod of the node names it"));
    }
}
