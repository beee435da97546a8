//! The traits between an Outrigger node and its backends.
