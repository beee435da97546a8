//! OCI images pulled and unpacked into a store that processes share.
