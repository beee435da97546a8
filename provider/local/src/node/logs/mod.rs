//! Reading and following a container's log.

pub(crate) mod line;
mod reader;
mod watch;

pub(crate) use reader::read;
