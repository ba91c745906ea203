#!/usr/bin/env bash
# Benchmarks rowcast against comparable tools; docs/performance.md describes the jobs. Arguments select jobs by name.
#   ROWCAST_PEERS       the directory with script_peer.py and mq_bridge_peer.py; without it only rowcast runs
#   ROWCAST_BENCH_RUNS  the number of runs per median (default: 5)
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=scripts/servers.sh
. "$ROOT/scripts/servers.sh"
cd "$ROOT"

ensure_build_tools
ensure_packages sqlite3 time
if [ -n "${ROWCAST_PEERS:-}" ]; then
    ensure_python_packages "$TOOLS/peers" aiohttp uvloop orjson asyncpg mq-bridge==1.2.0
    export ROWCAST_PYTHON=$TOOLS/peers/bin/python
fi
start_servers postgres mariadb sftp

run_benchmarks() {
    cargo bench --locked --bench compare "$@"
}

# Measures the default build, which ./start.sh uses. The `kafka` build runs only the Kafka jobs and `idle`.
if [ $# = 0 ]; then
    run_benchmarks
    run_benchmarks --features kafka -- kafka idle
elif [[ $* == *kafka* ]]; then
    run_benchmarks --features kafka -- "$@"
else
    run_benchmarks -- "$@"
fi
