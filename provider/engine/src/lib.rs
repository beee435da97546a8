//! A pod's life, as on a kubelet, for any container runtime.
