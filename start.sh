#!/usr/bin/env bash
# Starts rowcast in the background, and returns once it is ready. ./stop.sh stops it.
set -euo pipefail

print_usage() {
    echo "usage: ./start.sh            run conf/application.conf, or \$ROWCAST_CONFIG"
    echo "       ./start.sh -c FILE    run another configuration"
    echo "       ./start.sh --demo     send a sample CSV file and SQLite table to a local API"
}

exit_with_error() {
    echo "error: $*" >&2
    exit 1
}

root=$(dirname "$(readlink -f "$0")")
run_directory=$root/run

# Prints the path $1, shell-quoted and relative to the working directory if it is below it.
format_path() {
    printf %q "${1#"$PWD"/}"
}

# Like format_path, but adds ./ where the shell would otherwise search PATH for the command.
format_command() {
    if [ "${1%/*}" = "$PWD" ]; then printf ./; fi
    format_path "$1"
}

# Each process inherits a lock on its pid file, so a locked file identifies a live process, even if pids are reused.
is_running() {
    [ -e "$run_directory/$1.pid" ] && ! flock --shared --nonblock 8 8<"$run_directory/$1.pid"
}

exit_if_running() {
    if is_running "$1"; then
        echo "$2 is already running (pid $(cat "$run_directory/$1.pid")); ./stop.sh stops it"
        exit 0
    fi
}

install_c_compiler() {
    command -v apt-get >/dev/null || exit_with_error "a C compiler is needed to build rowcast; install gcc or clang"
    # shellcheck disable=SC2016
    bash -ec '. "$0/scripts/lib.sh" && ensure_packages build-essential' "$root"
}

find_binary() {
    if [ -n "${ROWCAST_BIN:-}" ]; then
        rowcast=$ROWCAST_BIN
    elif [ -x "$root/bin/rowcast" ]; then
        rowcast=$root/bin/rowcast
    else
        PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"
        command -v cargo >/dev/null || exit_with_error "Rust is needed to build rowcast; get it from https://rustup.rs"
        # The linker and two C libraries need it.
        command -v cc >/dev/null || install_c_compiler
        local target_directory=${CARGO_TARGET_DIR:-$root/target}
        rowcast=$target_directory/release/rowcast
        [ -x "$rowcast" ] || echo "Building rowcast. The first time takes several minutes."
        cargo build --release --locked --manifest-path "$root/Cargo.toml" --target-dir "$target_directory"
    fi
}

# launch_process NAME ARGUMENT...: runs rowcast in a new session, detached from this terminal, and sets `pid`.
launch_process() {
    local name=$1
    shift
    mkdir -p "$run_directory"
    exec 9>>"$run_directory/$name.pid"
    flock --wait 1 9 || exit_with_error "another ./start.sh has just started it"
    : >"$run_directory/$name.pid"
    : >"$run_directory/$name.out"
    : >"$run_directory/$name.err"
    setsid "$rowcast" "$@" </dev/null >>"$run_directory/$name.out" 2>>"$run_directory/$name.err" &
    pid=$!
    echo "$pid" >&9
    exec 9>&-
}

# wait_until_ready NAME COMMAND...: retries COMMAND until it succeeds. Exits if the last launched process terminates.
wait_until_ready() {
    local name=$1 status=0
    shift
    until "$@"; do
        if ! is_running "$name"; then
            wait "$pid" || status=$?
            cat "$run_directory/$name.err" >&2
            echo "rowcast did not start" >&2
            exit $((status == 0 ? 1 : status))
        fi
        sleep 0.05
    done
}

# start_agent NAME FILE: sets `pid` and `log_file`.
start_agent() {
    "$rowcast" check --offline --config "$2" >/dev/null
    launch_process "$1" run --detached --config "$2"
    wait_until_ready "$1" test -s "$run_directory/$1.out"
    log_file=$(head -n 1 "$run_directory/$1.out")
}

start_main_agent() {
    exit_if_running agent rowcast
    find_binary
    start_agent agent "$1"
    echo "rowcast is running (pid $pid). Its log is $log_file"
    echo "  tail -F $(format_path "$log_file")"
    echo "  $(format_command "$root/stop.sh")"
}

start_demo() {
    local demo_directory=$root/demo events_file=$run_directory/receiver.out deadline
    exit_if_running demo "The demo"
    find_binary
    [ ! -e "$demo_directory" ] || [ -e "$demo_directory/.made-by-start" ] ||
        exit_with_error "$demo_directory was not created by the demo; rename or remove it"
    "$root/stop.sh" receiver >/dev/null
    rm -rf "$demo_directory"
    mkdir -p "$demo_directory/inbox"
    touch "$demo_directory/.made-by-start"
    cp "$root/conf/demo/signups.csv" "$demo_directory/inbox/"
    "$rowcast" demo-orders "$demo_directory/shop.db" 3 >/dev/null

    trap '"$root/stop.sh" demo receiver >/dev/null' EXIT
    launch_process receiver receive --listen 127.0.0.1:0
    wait_until_ready receiver grep -q '^receiving at .*/event$' "$run_directory/receiver.err"
    sed "s|http://127.0.0.1:8080/event|$(grep -o 'http://.*' "$run_directory/receiver.err")|" \
        "$root/conf/demo/application.conf" >"$demo_directory/application.conf"
    start_agent demo "$demo_directory/application.conf"
    deadline=$((SECONDS + 60))
    until [ "$(wc -l <"$events_file")" -ge 6 ]; do
        [ "$SECONDS" -lt "$deadline" ] || exit_with_error "the demo's events did not arrive; see $log_file"
        sleep 0.05
    done
    trap - EXIT

    cat <<END
rowcast read a CSV file and a SQLite table, and the API received:

$(sed 's/^/  /' "$events_file")

It is still watching. Try:

  cp $(format_path "$root/conf/demo/signups.csv") $(format_path "$demo_directory/inbox/more.csv")    # add a file
  $(format_command "$rowcast") demo-orders $(format_path "$demo_directory/shop.db")    # insert a row
  tail -F $(format_path "$events_file") $(format_path "$log_file")    # the events, and the log
  $(format_command "$rowcast") status -c $(format_path "$demo_directory/application.conf")
  $(format_command "$root/stop.sh")

$(format_path "$demo_directory/application.conf") is the complete configuration.
For your own data, edit $(format_path "$config_file").
END
}

# The tarball contains only the example, so that unpacking a new version does not overwrite the user's file.
config_file=$root/conf/application.conf
[ -e "$config_file" ] || [ ! -e "$config_file.example" ] || cp "$config_file.example" "$config_file"

case "$#:${1:-}" in
    0:) start_main_agent "${ROWCAST_CONFIG:-$config_file}" ;;
    2:-c | 2:--config) start_main_agent "$2" ;;
    1:--demo) start_demo ;;
    1:-h | 1:--help) print_usage ;;
    *)
        print_usage >&2
        exit 2
        ;;
esac
