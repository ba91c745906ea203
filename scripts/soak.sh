#!/usr/bin/env bash
# Runs the soak tests at full length: 200 kills each, which takes about half an hour. An argument selects tests by name.
#   ROWCAST_SOAK_KILLS  the number of kills per test
#   ROWCAST_SOAK_SEED   the seed of an earlier run, to reproduce its fault sequence
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
cd "$ROOT"

ensure_build_tools
scripts/servers/postgres.sh install
export ROWCAST_SOAK_KILLS=${ROWCAST_SOAK_KILLS:-200} ROWCAST_SOAK_SEED=${ROWCAST_SOAK_SEED:-$RANDOM}
echo "seed $ROWCAST_SOAK_SEED"
cargo test --locked --all-features --test it "soak::${1:-}" -- --show-output
