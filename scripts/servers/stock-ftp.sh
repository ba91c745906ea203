#!/bin/bash
# Temporary Pure-FTPd and ProFTPD servers on one directory, with Debian's default settings apart from the address, the
# account and the file locations. Usage: stock-ftp.sh install | start DIR | stop DIR
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=scripts/servers/daemon.bash
. "$(dirname "$0")/daemon.bash"

package_root=$TOOLS/stock-ftp

# The packages conflict with each other and with vsftpd, so they are unpacked and only their libraries are installed.
install_servers() {
    local libraries archive
    if [ ! -f "$package_root/unpacked" ]; then
        mkdir -p "$package_root"
        run_as_root apt-get update -qq >&2
        (cd "$package_root" && apt-get download -qq pure-ftpd pure-ftpd-common proftpd-core >&2)
        for archive in "$package_root"/*.deb; do dpkg-deb --extract "$archive" "$package_root"; done
        touch "$package_root/unpacked"
    fi
    mapfile -t libraries < <(
        for archive in "$package_root"/{pure-ftpd,proftpd-core}_*.deb; do dpkg-deb --field "$archive" Depends; done |
            tr ',' '\n' | awk '$1 ~ /^(lib|zlib)/ { print $1 }' | sort -u
    )
    ensure_packages openssl util-linux "${libraries[@]}"
}

create_configuration() {
    local account port
    prepare_directory "$dir"
    # The servers' user may have no access to $TOOLS.
    cp "$package_root"/usr/sbin/{proftpd,pure-ftpd} "$dir"
    account="rowcast:$(openssl passwd -6 -in "$dir/password"):$(get_server_uid):$(get_server_gid)::$dir/files"
    (umask 077 && echo "$account:/bin/sh" >"$dir/passwd" && echo "rowcast:x:$(get_server_gid):" >"$dir/group")
    echo "$account/./::::::::::::" >"$dir/pureftpd.passwd"
    "$package_root/usr/bin/pure-pw" mkdb "$dir/pureftpd.pdb" -f "$dir/pureftpd.passwd"
    port=$(find_free_port)
    grep -vE '^\s*(Include|Port|User|Group|UseIPv6|TransferLog|SystemLog|ControlsLog)\s' \
        "$package_root/usr/share/proftpd/templates/proftpd.conf" >"$dir/proftpd.conf"
    cat >>"$dir/proftpd.conf" <<SETTINGS
Port $port
DefaultAddress 127.0.0.1
SocketBindTight on
UseIPv6 off
User $(id -nu "$(get_server_uid)")
Group $(getent group "$(get_server_gid)" | cut -d: -f1)
AuthOrder mod_auth_file.c
AuthUserFile $dir/passwd
AuthGroupFile $dir/group
PidFile $dir/proftpd.own-pid
ScoreboardFile $dir/scoreboard
DelayTable none
TransferLog none
WtmpLog off
SETTINGS
    echo "$port" >"$dir/proftpd.port"
    find_free_port >"$dir/pureftpd.port"
}

# Pure-FTPd rejects every login unless it starts as root. It switches to the account's user after the login.
start_pure_ftpd() {
    local port
    port=$(cat "$dir/pureftpd.port")
    is_port_open "$port" && return
    # shellcheck disable=SC2016 # The inner shell writes its own pid, which becomes the server's.
    run_as_root setsid -f sh -c 'echo $$ >"$0" && exec "$@"' "$dir/pureftpd.pid" "$dir/pure-ftpd" \
        --pidfile "$dir/pureftpd.own-pid" --bind "127.0.0.1,$port" --dontresolve \
        --login "puredb:$dir/pureftpd.pdb" --noanonymous --minuid "$(get_server_uid)" </dev/null >"$dir/pureftpd.log" 2>&1
    wait_until "Pure-FTPd listens" is_port_open "$port"
}

# stop_server NAME EXECUTABLE: both servers overwrite their command lines, by which stop_daemon would identify them.
stop_server() {
    local pid port
    pid=$(cat "$dir/$1.pid" 2>/dev/null) || return 0
    port=$(cat "$dir/$1.port")
    # The pid may have been reused by another process.
    if is_port_open "$port" && grep -qsx "$2" "/proc/$pid/comm"; then
        run_as_root kill "$pid"
        wait_until "$2 stops" is_port_closed "$port"
    fi
    rm -f "$dir/$1.pid"
}

case ${1:-} in
install) install_servers ;;
start)
    dir=$(realpath -m "$2")
    [ -f "$package_root/unpacked" ] || install_servers
    [ -f "$dir/pureftpd.port" ] || create_configuration
    start_daemon "$dir" proftpd "$dir/proftpd" --nodaemon --config "$dir/proftpd.conf"
    start_pure_ftpd
    echo "ROWCAST_TEST_STOCK_FTP=$dir"
    ;;
stop)
    dir=$(realpath -m "$2")
    stop_server proftpd proftpd
    stop_server pureftpd pure-ftpd
    ;;
*) exit_with_error "usage: $0 install | start DIR | stop DIR" ;;
esac
