//! The size limits of termination messages.

use outrigger_contract::Exit;

const MESSAGE_BYTES_PER_CONTAINER: usize = 4096;
const MESSAGE_BYTES_PER_POD: usize = 12 * 1024;

/// Truncates a termination message to its share of the pod's limit, for a pod with that many `containers`.
pub(super) fn limit_message(exit: &mut Exit, containers: usize) {
    let message = &exit.message;
    // As on a kubelet: the end of the file is read, and the start of that is kept.
    let tail = &message[message.ceil_char_boundary(message.len().saturating_sub(MESSAGE_BYTES_PER_CONTAINER))..];
    let kept = &tail[..tail.floor_char_boundary(MESSAGE_BYTES_PER_POD / containers.max(1))];
    if kept.len() < message.len() {
        exit.message = kept.into();
    }
}
