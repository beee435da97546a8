//! Classifies and describes failed requests.

/// The HTTP status of a refusal.
pub(crate) fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// Whether the failure is the API server's or the network's, as opposed to a refusal of this one request.
pub(crate) fn is_outage(error: &kube::Error) -> bool {
    status_code(error).is_none_or(|code| code == 429 || code >= 500)
}

/// Whether the API server's 401 is among the causes.
pub(crate) fn is_unauthorized(error: &(dyn std::error::Error + 'static)) -> bool {
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    causes.any(|cause| cause.downcast_ref::<Box<kube::core::Status>>().is_some_and(|status| status.code == 401))
}

/// One line: the API server's own message, or the deepest cause.
pub(crate) fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let deepest = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    let status = deepest.downcast_ref::<Box<kube::core::Status>>();
    status.map_or_else(|| deepest.to_string(), |status| status.message.clone())
}

/// An error that keeps `source`, and prints as `message` alone. The message must name the cause.
pub(crate) fn describe_as(message: String, source: impl std::error::Error + Send + Sync + 'static) -> anyhow::Error {
    outrigger_contract::Error::retry(message).with_source(source).into()
}
