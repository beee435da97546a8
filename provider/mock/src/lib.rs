//! An Outrigger backend that runs nothing.
