#!/bin/bash
# A temporary PostgreSQL for the tests. Usage: postgres.sh install | start DIR [PRIMARY_URL] | stop DIR
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

# PostgreSQL cannot run as root.
run_server_tool() {
    local tool
    tool=$(find /usr/lib/postgresql -path "*/bin/$1" | sort -V | tail -1)
    shift
    if [ "$(id -u)" = 0 ]; then (cd / && runuser -u postgres -- "$tool" "$@"); else "$tool" "$@"; fi
}

# If $1 is the URL of a primary, creates a standby of that primary.
initialize_server() {
    mkdir -p "$dir/data"
    if [ "$(id -u)" = 0 ]; then
        chown postgres "$dir/data"
        # Temporary directories have mode 700, but the server needs search permission on this path.
        chmod o+x "$dir"
        runuser -u postgres -- test -x "$dir" || chmod o+x "$(dirname "$dir")"
    fi
    echo rowcast >"$dir/password"
    chmod 644 "$dir/password"
    if [ -n "$1" ]; then
        chmod 700 "$dir/data"
        run_server_tool pg_basebackup -D "$dir/data" -d "$1" --write-recovery-conf --checkpoint fast --no-sync >&2
    else
        run_server_tool initdb -D "$dir/data" -U postgres --pwfile "$dir/password" -A scram-sha-256 \
            -E UTF8 --locale C --no-sync >&2
    fi
    find_free_port >"$dir/port"
    cat >>"$dir/data/postgresql.conf" <<SETTINGS
listen_addresses = '127.0.0.1'
port = $(cat "$dir/port")
unix_socket_directories = ''
max_connections = 400
max_prepared_transactions = 10
timezone = 'UTC'
fsync = off
SETTINGS
}

is_running() {
    run_server_tool pg_ctl -D "$dir/data" status >/dev/null 2>&1
}

case ${1:-} in
install) ensure_packages postgresql pgbouncer ;;
start)
    dir=$(realpath -m "$2")
    [ -f "$dir/port" ] || initialize_server "${3:-}"
    is_running || run_server_tool pg_ctl -D "$dir/data" -l "$dir/data/server.log" -w -t 120 start >&2
    echo "ROWCAST_TEST_POSTGRES=postgres://postgres:rowcast@127.0.0.1:$(cat "$dir/port")/postgres"
    ;;
stop)
    dir=$(realpath -m "$2")
    if is_running; then run_server_tool pg_ctl -D "$dir/data" -m fast -w -t 120 stop >&2; fi
    ;;
*) exit_with_error "usage: $0 install | start DIR [PRIMARY_URL] | stop DIR" ;;
esac
