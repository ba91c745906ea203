#!/bin/bash
# Two temporary vsftpd servers on one directory, plain and over TLS. Usage: ftp.sh install | start DIR | stop DIR
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=scripts/servers/daemon.bash
. "$(dirname "$0")/daemon.bash"

create_certificates() {
    local certificate_command=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30)
    "${certificate_command[@]}" -subj /CN=rowcast-test-ca -keyout "$dir/ca.key" -out "$dir/ca.pem"
    "${certificate_command[@]}" -subj /CN=rowcast-test -keyout "$dir/server.key" -out "$dir/server.pem" \
        -CA "$dir/ca.pem" -CAkey "$dir/ca.key" -addext basicConstraints=CA:FALSE \
        -addext subjectAltName=IP:127.0.0.1,IP:127.0.0.2
}

# write_config NAME FIRST_DATA_PORT: reads additional settings from standard input.
# Local accounts require root, so the anonymous account is configured with a password.
write_config() {
    local port data_port=$2
    port=$(find_free_port)
    echo "$data_port $((data_port + 99))" >"$dir/$1.data-ports"
    cat - >"$dir/$1.conf" <(cat <<SETTINGS
listen=YES
listen_address=127.0.0.1
listen_port=$port
pasv_min_port=$data_port
pasv_max_port=$((data_port + 99))
run_as_launching_user=YES
seccomp_sandbox=NO
anonymous_enable=YES
secure_email_list_enable=YES
email_password_file=$dir/password
delay_failed_login=0
max_per_ip=0
anon_root=$dir/files
anon_umask=022
anon_world_readable_only=NO
write_enable=YES
anon_upload_enable=YES
anon_mkdir_write_enable=YES
anon_other_write_enable=YES
SETTINGS
    )
    echo "$port" >"$dir/$1.port"
}

initialize_server() {
    local data_port
    data_port=$(find_free_port)
    prepare_directory "$dir"
    create_certificates 2>"$dir/openssl.log" || exit_with_error "$(cat "$dir/openssl.log")"
    write_config ftp "$data_port" </dev/null
    write_config ftps $((data_port + 100)) <<SETTINGS
ssl_enable=YES
allow_anon_ssl=YES
force_anon_logins_ssl=YES
force_anon_data_ssl=YES
require_ssl_reuse=YES
ssl_ciphers=HIGH
rsa_cert_file=$dir/server.pem
rsa_private_key_file=$dir/server.key
SETTINGS
}

case ${1:-} in
install) ensure_packages vsftpd openssl util-linux ;;
start)
    dir=$(realpath -m "$2")
    [ -f "$dir/ftps.port" ] || initialize_server
    for name in ftp ftps; do start_daemon "$dir" "$name" vsftpd "$dir/$name.conf"; done
    echo "ROWCAST_TEST_FTP=$dir"
    ;;
stop) for name in ftp ftps; do stop_daemon "$(realpath -m "$2")" "$name"; done ;;
*) exit_with_error "usage: $0 install | start DIR | stop DIR" ;;
esac
