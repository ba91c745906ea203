# shellcheck shell=bash
# Temporary servers on loopback, which run until the calling script exits. Source this file after lib.sh.

servers=()
start_pids=()

stop_servers() {
    local name stop_pids=()
    trap '' INT TERM HUP
    # A server that is still starting cannot be stopped yet.
    [ ${#start_pids[@]} = 0 ] || wait "${start_pids[@]}" 2>/dev/null || true
    for name in "${servers[@]}"; do
        "$ROOT/scripts/servers/$name.sh" stop "$server_root/$name" >/dev/null &
        stop_pids+=($!)
    done
    wait "${stop_pids[@]}" || true
    rm -rf "$server_root"
}

# start_servers NAME...: installs and starts scripts/servers/NAME.sh, and exports each one's ROWCAST_TEST_ variables.
start_servers() {
    local name index variable value
    servers=("$@")
    # Sequentially, because apt takes a lock.
    for name in "$@"; do
        "$ROOT/scripts/servers/$name.sh" install ||
            exit_with_error "scripts/servers/$name.sh could not install its dependencies"
    done

    server_root=$(mktemp -d -t rowcast-servers.XXXXXX)
    # Under root, some servers run as dedicated users.
    chmod 755 "$server_root"
    trap stop_servers EXIT
    trap 'exit 130' INT TERM HUP
    for name in "$@"; do
        mkdir "$server_root/$name"
        "$ROOT/scripts/servers/$name.sh" start "$server_root/$name" \
            >"$server_root/$name.env" 2>"$server_root/$name.err" &
        start_pids+=($!)
    done

    for index in "${!servers[@]}"; do
        name=${servers[index]}
        if ! wait "${start_pids[index]}"; then
            cat "$server_root/$name.err" >&2
            exit_with_error "scripts/servers/$name.sh could not start its server"
        fi
        while IFS='=' read -r variable value; do
            # A variable that is already set takes precedence, so that the tests can use an external server.
            [[ $variable != ROWCAST_TEST_* || -v $variable ]] || export "$variable=$value"
        done <"$server_root/$name.env"
    done
}
