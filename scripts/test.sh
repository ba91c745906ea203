#!/usr/bin/env bash
# Runs the tests against temporary servers on loopback. Arguments are passed to `cargo test`:
#   scripts/test.sh                     all tests
#   scripts/test.sh --test it reload    the tests whose name contains "reload"
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/servers.sh
. "$ROOT/scripts/servers.sh"
cd "$ROOT"

ensure_build_tools
ensure_packages dpkg-dev fakeroot ieee-data libfaketime man-db procps sqlite3 strace systemd tzdata util-linux

# Most tests are bound by I/O or timers, so use more threads than cores.
export RUST_TEST_THREADS=${RUST_TEST_THREADS:-$((3 * $(nproc)))}

mapfile -t server_names < <(basename -s .sh scripts/servers/*.sh)
if scripts/servers/mysql.sh available; then
    start_servers "${server_names[@]}"
    cargo test --locked --all-features --no-fail-fast "$@"
else
    mapfile -t server_names < <(printf '%s\n' "${server_names[@]}" | grep -vx mysql)
    start_servers "${server_names[@]}"
    [[ " $* " == *" -- "* ]] || set -- "$@" --
    cargo test --locked --all-features --no-fail-fast "$@" --skip ::mysql
    echo "NOT RUN: the tests on Oracle's MySQL. Debian has none; install micromamba, or set ROWCAST_TEST_MYSQL." >&2
fi
