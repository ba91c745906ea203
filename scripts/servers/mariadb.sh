#!/bin/bash
# A temporary MariaDB for the tests. Usage: mariadb.sh install | start DIR [OPTION...] | stop DIR
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

initialize_server() {
    mkdir -p "$dir"
    mariadb-install-db --no-defaults --user="$(id -un)" --datadir="$dir/data" --skip-test-db \
        --innodb-log-file-size=16M >"$dir/install.log" 2>&1 ||
        exit_with_error "could not initialize the database: see $dir/install.log"
    cat >"$dir/init.sql" <<SQL
CREATE USER IF NOT EXISTS 'rowcast'@'127.0.0.1' IDENTIFIED BY 'rowcast';
GRANT ALL ON *.* TO 'rowcast'@'127.0.0.1' WITH GRANT OPTION;
SQL
    find_free_port >"$dir/port"
}

is_ready() {
    mariadb --no-defaults -h 127.0.0.1 -P "$(cat "$dir/port")" -u rowcast -prowcast -e 'SELECT 1' >/dev/null 2>&1
}

case ${1:-} in
install) ensure_packages mariadb-server ;;
start)
    dir=$(realpath -m "$2")
    [ -f "$dir/port" ] || initialize_server
    if ! is_process_running "$dir" "--datadir=$dir/data"; then
        # A test enables TLS by putting these two files in the data directory.
        tls=()
        [ ! -f "$dir/data/server.crt" ] || tls=(--ssl-cert="$dir/data/server.crt" --ssl-key="$dir/data/server.key")
        setsid mariadbd --no-defaults --user="$(id -un)" --datadir="$dir/data" --pid-file="$dir/pid" \
            --socket="$dir/socket" --bind-address=127.0.0.1 --port="$(cat "$dir/port")" --skip-name-resolve \
            --init-file="$dir/init.sql" --character-set-server=utf8mb4 --default-time-zone=+00:00 --max-connections=400 \
            --innodb-log-file-size=16M --innodb-flush-log-at-trx-commit=0 "${tls[@]}" "${@:3}" \
            </dev/null >>"$dir/server.log" 2>&1 &
    fi
    wait_until "MariaDB responds (see $dir/server.log)" is_ready
    echo "ROWCAST_TEST_MARIADB=mysql://rowcast:rowcast@127.0.0.1:$(cat "$dir/port")/mysql"
    ;;
stop)
    dir=$(realpath -m "$2")
    stop_process "$dir" "--datadir=$dir/data"
    ;;
*) exit_with_error "usage: $0 install | start DIR [OPTION...] | stop DIR" ;;
esac
