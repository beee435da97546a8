//! End-to-end tests of the built program on real Kubernetes components. See `docs/testing.md`.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a panic fails the test that it is in")]

mod cluster;
#[allow(dead_code, unused_imports)]
mod harness;

fn main() -> std::process::ExitCode {
    let mut tests = Vec::new();
    tests.extend(cluster::tests());
    harness::main(tests)
}
