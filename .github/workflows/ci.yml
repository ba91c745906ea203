# actionlint checks this workflow, but it has never run on GitHub.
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

env:
  ROWCAST_TOOLS: /opt/rowcast-tools

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      # The scripts install Debian's packages. Ubuntu has Chromium only as a snap.
      image: rust:1.100-bookworm
      # --privileged: the tests create user namespaces, mount a tmpfs and use ptrace.
      # --init: orphaned daemons must be reaped. --shm-size: Chromium and PostgreSQL exceed the default.
      options: --privileged --init --shm-size 2g
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: rustup toolchain install
      - uses: Swatinem/rust-cache@v2
        with:
          cache-on-failure: true
      - uses: actions/cache@v6
        with:
          path: ${{ env.ROWCAST_TOOLS }}
          key: tools-${{ hashFiles('scripts/lint*.sh', 'scripts/servers/*.sh') }}
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: .ci/run

  smoke:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container:
      image: rust:1.100-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: rustup toolchain install
      - uses: Swatinem/rust-cache@v2
      - run: scripts/smoke.sh
