#!/usr/bin/env bash
# Prometheus's promtool, which validates the metrics and the alert rules. It needs no server process.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../lib.sh"

case ${1:-} in
install) command -v promtool >/dev/null || ensure_packages prometheus ;;
start) echo "ROWCAST_TEST_PROMTOOL=$(command -v promtool)" ;;
stop) ;;
*) exit_with_error "usage: $0 install | start DIR | stop DIR" ;;
esac
