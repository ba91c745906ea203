#!/usr/bin/env bash
# ChromeDriver, through which the tests open the status page in Chromium.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/../lib.sh"

dir=${2:-}

is_running() {
    [ -f "$dir/pid" ] && grep -qsa -- "--port=$(cat "$dir/port")" "/proc/$(cat "$dir/pid")/cmdline"
}

case ${1:-} in
install)
    ensure_packages chromium chromium-driver fonts-dejavu-core
    ;;
start)
    mkdir -p "$dir"
    [ -f "$dir/port" ] || find_free_port >"$dir/port"
    port=$(cat "$dir/port")
    if ! is_running; then
        # Use a new session, so that `stop` also terminates any browser that a killed test orphaned.
        # shellcheck disable=SC2016
        setsid bash -c 'echo $$ >"$1/pid" && exec chromedriver --port="$2"' - "$dir" "$port" \
            </dev/null >"$dir/log" 2>&1 &
    fi
    wait_until "ChromeDriver listens" is_port_open "$port"
    echo "ROWCAST_TEST_WEBDRIVER_PORT=$port"
    echo "ROWCAST_TEST_CHROMIUM=$(command -v chromium)"
    ;;
stop)
    if is_running; then kill -- "-$(cat "$dir/pid")"; fi
    rm -f "$dir/pid"
    ;;
*)
    exit_with_error "usage: $0 install | start DIR | stop DIR"
    ;;
esac
