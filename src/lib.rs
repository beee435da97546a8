//! A virtual kubelet.
