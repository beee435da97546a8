//! An Outrigger backend that runs OCI containers with no daemon.
