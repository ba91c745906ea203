#!/bin/bash
# A fake SQL Server for the tests: see sqlserver.py. Usage: sqlserver.sh install | start DIR | stop DIR
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

VERSION=2.1.3
PARSER_VERSION=4.6.1
VENV=$TOOLS/pysqlbridge-$VERSION-sqlfluff-$PARSER_VERSION

case ${1:-} in
install) ensure_python_packages "$VENV" "pysqlbridge==$VERSION" "sqlfluff==$PARSER_VERSION" ;;
start)
    dir=$(realpath -m "$2")
    mkdir -p "$dir"
    if ! is_process_running "$dir" "$dir/certificate.pem"; then
        [ -f "$dir/port" ] || find_free_port >"$dir/port"
        setsid "$VENV/bin/python" "$ROOT/scripts/servers/sqlserver.py" "$(cat "$dir/port")" "$dir/certificate.pem" \
            </dev/null >>"$dir/server.log" 2>&1 &
        echo $! >"$dir/pid"
    fi
    wait_for_server "the TDS server" "$dir" is_port_open "$(cat "$dir/port")"
    echo "ROWCAST_TEST_TDS=sqlserver://rowcast:rowcast-tds@127.0.0.1:$(cat "$dir/port")/pysqlbridge"
    echo "ROWCAST_TEST_TDS_CERTIFICATE=$dir/certificate.pem"
    ;;
stop)
    dir=$(realpath -m "$2")
    stop_process "$dir" "$dir/certificate.pem"
    ;;
*) exit_with_error "usage: $0 install | start DIR | stop DIR" ;;
esac
