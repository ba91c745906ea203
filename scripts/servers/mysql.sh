#!/bin/bash
# A temporary Oracle MySQL from conda-forge for the tests. Usage: mysql.sh available | install | start DIR | stop DIR
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

VERSION=9.6.0
PREFIX=$TOOLS/mysql-$VERSION

# Sets `options`. The server accepts --no-defaults only as the first option.
set_options() {
    options=(--no-defaults --user="$(id -un)" --datadir="$dir/data" --innodb-redo-log-capacity=16M --innodb-doublewrite=OFF
        --innodb-flush-log-at-trx-commit=0 --skip-log-bin --performance-schema=OFF)
}

initialize_server() {
    mkdir -p "$dir"
    "$PREFIX/bin/mysqld" "${options[@]}" --initialize-insecure >"$dir/install.log" 2>&1 ||
        exit_with_error "could not initialize the database: see $dir/install.log"
    cat >"$dir/init.sql" <<SQL
CREATE USER IF NOT EXISTS 'rowcast'@'127.0.0.1' IDENTIFIED WITH caching_sha2_password BY 'rowcast';
GRANT ALL ON *.* TO 'rowcast'@'127.0.0.1' WITH GRANT OPTION;
SQL
    find_free_port >"$dir/port"
}

# If ROWCAST_TEST_MYSQL names an external server, there is nothing to install or start.
[[ ${1:-} != stop && -v ROWCAST_TEST_MYSQL ]] && exit

case ${1:-} in
available) [ -f "$PREFIX/installed" ] || find_conda >/dev/null ;;
install) ensure_conda_packages "$PREFIX" "mysql-server=$VERSION" ;;
start)
    dir=$(realpath -m "$2")
    set_options
    [ -f "$dir/port" ] || initialize_server
    if ! is_process_running "$dir" "--datadir=$dir/data"; then
        : >"$dir/server.log"
        setsid "$PREFIX/bin/mysqld" "${options[@]}" --socket="$dir/socket" --mysqlx=OFF --bind-address=127.0.0.1 \
            --port="$(cat "$dir/port")" --skip-name-resolve --init-file="$dir/init.sql" --default-time-zone=+00:00 \
            --character-set-server=utf8mb4 --collation-server=utf8mb4_0900_ai_ci --max-connections=400 \
            </dev/null >>"$dir/server.log" 2>&1 &
        echo $! >"$dir/pid"
    fi
    wait_for_server "MySQL" "$dir" grep -qs 'ready for connections' "$dir/server.log"
    echo "ROWCAST_TEST_MYSQL=mysql://rowcast:rowcast@127.0.0.1:$(cat "$dir/port")/mysql"
    ;;
stop)
    dir=$(realpath -m "$2")
    stop_process "$dir" "--datadir=$dir/data"
    ;;
*) exit_with_error "usage: $0 available | install | start DIR | stop DIR" ;;
esac
