#!/bin/bash
# A temporary OpenSSH that serves only SFTP. Usage: sftp.sh install | start DIR | stop DIR
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=scripts/servers/daemon.bash
. "$(dirname "$0")/daemon.bash"

initialize_server() {
    local port
    port=$(find_free_port)
    prepare_directory "$dir"
    ssh-keygen -q -t ed25519 -N '' -f "$dir/host_ed25519"
    ssh-keygen -q -t rsa -b 2048 -N '' -f "$dir/host_rsa"
    ssh-keygen -q -t ed25519 -N '' -f "$dir/key"
    ssh-keygen -q -t rsa -b 2048 -a 2 -N 'open sesame' -f "$dir/locked_key"
    cat "$dir/key.pub" "$dir/locked_key.pub" >"$dir/authorized_keys"
    # RSA is not the client's preferred key type, so the tests verify that it negotiates the type in known_hosts.
    echo "[127.0.0.1]:$port $(cut -d' ' -f1,2 "$dir/host_rsa.pub")" >"$dir/known_hosts"
    # nss_wrapper gives the server an account with a password, without modifying the system's accounts.
    echo "rowcast:$(openssl passwd -6 -in "$dir/password"):$(get_server_uid):$(get_server_gid)::$dir/files:/bin/sh" \
        >"$dir/passwd"
    echo "rowcast:x:$(get_server_gid):" >"$dir/group"
    cat >"$dir/sshd_config" <<SETTINGS
ListenAddress 127.0.0.1:$port
HostKey $dir/host_ed25519
HostKey $dir/host_rsa
AuthorizedKeysFile $dir/authorized_keys
PidFile none
StrictModes no
UsePAM no
MaxStartups 200
DisableForwarding yes
Subsystem sftp internal-sftp
ForceCommand internal-sftp
SETTINGS
    # Newer versions block an address after failed logins, which the tests cause deliberately.
    if sshd -G -f "$dir/sshd_config" 2>/dev/null | grep -i '^persourcepenalties' >/dev/null; then
        echo "PerSourcePenalties no" >>"$dir/sshd_config"
    fi
    echo "$port" >"$dir/sshd.port"
}

case ${1:-} in
install) ensure_packages openssh-server openssl libnss-wrapper util-linux ;;
start)
    dir=$(realpath -m "$2")
    [ -f "$dir/sshd.port" ] || initialize_server
    start_daemon "$dir" sshd env LD_PRELOAD=libnss_wrapper.so NSS_WRAPPER_PASSWD="$dir/passwd" \
        NSS_WRAPPER_GROUP="$dir/group" "$(command -v sshd)" -D -e -f "$dir/sshd_config"
    echo "ROWCAST_TEST_SFTP=$dir"
    ;;
stop) stop_daemon "$(realpath -m "$2")" sshd ;;
*) exit_with_error "usage: $0 install | start DIR | stop DIR" ;;
esac
