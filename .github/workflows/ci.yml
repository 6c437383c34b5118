# The plain tests on Linux and macOS, and an archive for each. `.ci/run` has the rest, which needs root.
name: ci

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, packages: --workspace }
          # The agent and local mode are for Linux only, and the whole-system tests need them.
          - { os: macos-15, packages: -p testbed -p testbed-protocol -p testbed-snapshot -p xtask }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # Ubuntu denies users the namespaces in which local mode runs its jobs.
      - if: runner.os == 'Linux'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - run: cargo fmt --all --check
      - run: cargo clippy --locked --all-targets ${{ matrix.packages }} -- -D warnings
      - run: cargo test --locked ${{ matrix.packages }}
      - run: cargo xtask dist
      - uses: actions/upload-artifact@v4
        with:
          name: testbed-${{ matrix.os }}
          path: target/dist/*.tar.gz
