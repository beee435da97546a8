name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Rust
        run: |
          rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
          rustup default 1.95
      # Ubuntu keeps ordinary users from user namespaces, which the tests of Slurm jobs need.
      - name: Allow user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # As root, since CI skips no test.
      - name: Run every check
        run: sudo env "PATH=$PATH" "RUSTUP_HOME=$HOME/.rustup" .ci/run
      - name: Show the ends of the nodes' logs
        if: failure()
        run: sudo find target/tmp/e2e -maxdepth 1 -name '*.log' -exec tail -n 20 {} +
