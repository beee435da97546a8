//! Errors as users read them.

/// The error and its causes, joined by colons. Use it in place of anyhow's `{:#}`.
///
/// It stops at a contract `Error`, whose message already names its cause.
pub(crate) fn error_chain(error: &anyhow::Error) -> String {
    let mut messages = Vec::new();
    for cause in error.chain() {
        messages.push(cause.to_string());
        if cause.is::<outrigger_contract::Error>() {
            break;
        }
    }
    messages.join(": ")
}

pub(crate) fn one_line(text: &str) -> String {
    text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use std::io;

    use outrigger_contract::Error;

    use super::*;

    #[test]
    fn each_cause_is_printed_once() {
        let plain = anyhow::Error::new(io::Error::other("disk full")).context("cannot write").context("pod p");
        assert_eq!(error_chain(&plain), "pod p: cannot write: disk full");
        let complete = Error::retry("cannot write: disk full").with_source(io::Error::other("disk full"));
        assert_eq!(error_chain(&anyhow::Error::new(complete).context("pod p")), "pod p: cannot write: disk full");
    }
}
