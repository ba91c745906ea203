# shellcheck shell=bash
# Shared shell functions. Source it; do not run it.

export PATH="$PATH:/usr/sbin:/sbin"
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# The cache directory for tools that Debian does not package.
TOOLS=${ROWCAST_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/rowcast-tools}
export ROOT TOOLS

exit_with_error() {
    echo "error: $*" >&2
    exit 1
}

run_as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Installs each of the named Debian packages that is missing.
ensure_packages() {
    local package missing_packages=()
    command -v dpkg-query >/dev/null ||
        exit_with_error "these scripts install with apt; on this system, use a Debian container"
    for package in "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing_packages+=("$package")
    done
    [ ${#missing_packages[@]} = 0 ] && return
    echo "installing ${missing_packages[*]}" >&2
    run_as_root apt-get update -qq >&2
    run_as_root env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y -qq \
        --no-install-recommends "${missing_packages[@]}" >&2
}

# ensure_python_packages DIR PIP_ARGUMENT...: creates a virtual environment in DIR, unless it exists.
ensure_python_packages() {
    local venv=$1
    shift
    [ -f "$venv/installed" ] && return
    python3 -c 'import ensurepip' 2>/dev/null || ensure_packages python3-venv
    echo "installing $(basename "$venv")" >&2
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check "$@" >&2
    touch "$venv/installed"
}

find_conda() {
    command -v micromamba || command -v mamba || command -v conda
}

# ensure_conda_packages DIR PACKAGE...: creates a conda-forge environment in DIR, unless it exists.
ensure_conda_packages() {
    local prefix=$1 conda
    shift
    [ -f "$prefix/installed" ] && return
    conda=$(find_conda) || exit_with_error "$* must be installed from conda-forge: install micromamba, mamba or conda"
    echo "installing $*" >&2
    rm -rf "$prefix"
    "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2 &&
        touch "$prefix/installed"
}

is_port_open() {
    (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null
}

# Prints an unused TCP port below the ephemeral port range.
find_free_port() {
    local port
    while port=$((10000 + RANDOM % 22000)); grep -qs ":$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6; do :; done
    echo "$port"
}

# wait_until DESCRIPTION COMMAND...: retries COMMAND until it succeeds, with a timeout of 120 seconds.
wait_until() {
    local description=$1 deadline=$((SECONDS + 120))
    shift
    until "$@"; do
        [ "$SECONDS" -lt "$deadline" ] || exit_with_error "timed out waiting until $description"
        sleep 0.1
    done
}

# wait_for_server NAME DIR COMMAND...: waits until the command succeeds, unless the process in DIR/pid exits first.
wait_for_server() {
    wait_until "$1 responds (see $2/server.log)" probe_server "$@"
}

probe_server() {
    kill -0 "$(cat "$2/pid")" 2>/dev/null || exit_with_error "$1 exited: see $2/server.log"
    "${@:3}"
}

# is_process_running DIR TEXT: the pid in DIR/pid may have been reused, so its command line must contain TEXT.
is_process_running() {
    [ -f "$1/pid" ] && grep -qsF -- "$2" "/proc/$(cat "$1/pid")/cmdline"
}

is_process_stopped() {
    ! is_process_running "$@"
}

# stop_process DIR TEXT
stop_process() {
    if is_process_running "$@"; then kill "$(cat "$1/pid")"; fi
    wait_until "the server in $1 has stopped" is_process_stopped "$@"
}

# Checks for Rust, and installs the build dependencies of the C libraries, including librdkafka for the `kafka` feature.
ensure_build_tools() {
    PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"
    command -v cargo >/dev/null || exit_with_error "Rust is not installed; get it from https://rustup.rs"
    ensure_packages build-essential libcurl4-openssl-dev libssl-dev pkg-config zlib1g-dev
}
