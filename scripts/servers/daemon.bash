# shellcheck shell=bash
# Shared functions of the FTP and SFTP scripts. The servers run unprivileged where possible, each with a random password.

# prepare_directory DIR: creates a password file and the served directory DIR/files.
prepare_directory() {
    mkdir -p "$1/files"
    (umask 077 && od -An -N12 -tx1 /dev/urandom | tr -d ' ' >"$1/password")
}

get_server_uid() {
    if [ "$(id -u)" = 0 ]; then id -u nobody; else id -u; fi
}

get_server_gid() {
    if [ "$(id -u)" = 0 ]; then id -g nobody; else id -g; fi
}

# start_daemon DIR NAME COMMAND...: runs the command unless the port in DIR/NAME.port is already open.
start_daemon() {
    local dir=$1 name=$2 port user_prefix=()
    shift 2
    port=$(cat "$dir/$name.port")
    is_port_open "$port" && return
    if [ "$(id -u)" = 0 ]; then
        chown -R "$(get_server_uid):$(get_server_gid)" "$dir"
        user_prefix=(setpriv --reuid "$(get_server_uid)" --regid "$(get_server_gid)" --clear-groups)
        "${user_prefix[@]}" test -x "$dir" || chmod o+x "$(dirname "$dir")"
    fi
    # shellcheck disable=SC2016 # The inner shell writes its own pid, which becomes the server's pid and group id.
    setsid -f "${user_prefix[@]}" sh -c 'echo $$ >"$0" && exec "$@"' "$dir/$name.pid" "$@" \
        </dev/null >"$dir/$name.log" 2>&1
    wait_until "$name listens; see $dir/$name.log" is_port_open "$port"
}

is_port_closed() {
    ! is_port_open "$1"
}

# stop_daemon DIR NAME
stop_daemon() {
    local pid
    pid=$(cat "$1/$2.pid" 2>/dev/null) || return 0
    # The pid may have been reused by another process.
    if grep -qsF "$1/" "/proc/$pid/cmdline"; then
        kill -- "-$pid"
        wait_until "$2 stops" is_port_closed "$(cat "$1/$2.port")"
    fi
    rm -f "$1/$2.pid"
}
