#!/bin/bash
# A temporary OpenStack Keystone on SQLite for the tests. Usage: keystone.sh install | start DIR | stop DIR
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"

VERSION=30.0.0
SERVER=waitress==3.0.2
VENV=$TOOLS/keystone-$VERSION
PASSWORD=keystone-admin

run_keystone_manage() {
    "$VENV/bin/keystone-manage" --config-file "$dir/keystone.conf" "$@" >>"$dir/install.log" 2>&1 ||
        exit_with_error "keystone-manage $1 failed: see $dir/install.log"
}

initialize_server() {
    mkdir -p "$dir"
    cat >"$dir/keystone.conf" <<CONF
[database]
connection = sqlite:///$dir/keystone.db
sqlite_synchronous = false
[identity]
password_hash_rounds = 4
[fernet_tokens]
key_repository = $dir/keys
[fernet_receipts]
key_repository = $dir/keys
CONF
    run_keystone_manage db_sync
    run_keystone_manage fernet_setup --keystone-user "$(id -un)" --keystone-group "$(id -gn)"
    run_keystone_manage bootstrap --bootstrap-password "$PASSWORD"
    find_free_port >"$dir/port"
}

case ${1:-} in
install) ensure_python_packages "$VENV" --no-compile "keystone==$VERSION" "$SERVER" ;;
start)
    dir=$(realpath -m "$2")
    [ -f "$dir/port" ] || initialize_server
    if ! is_process_running "$dir" "--ident=$dir"; then
        # Keystone parses sys.argv, so the waitress arguments are removed from it. SQLite needs only one thread.
        OS_KEYSTONE_CONFIG_DIR=$dir setsid "$VENV/bin/python" -c \
            'import sys, waitress.runner; arguments, sys.argv = sys.argv, sys.argv[:1]; waitress.runner.run(arguments)' \
            --ident="$dir" --threads=1 --listen="127.0.0.1:$(cat "$dir/port")" keystone.wsgi.api:application \
            </dev/null >>"$dir/server.log" 2>&1 &
        echo $! >"$dir/pid"
    fi
    wait_for_server "Keystone" "$dir" is_port_open "$(cat "$dir/port")"
    echo "ROWCAST_TEST_KEYSTONE=http://admin:$PASSWORD@127.0.0.1:$(cat "$dir/port")"
    ;;
stop)
    dir=$(realpath -m "$2")
    stop_process "$dir" "--ident=$dir"
    ;;
*) exit_with_error "usage: $0 install | start DIR | stop DIR" ;;
esac
