#!/usr/bin/env bash
# Stops the processes of ./start.sh after their in-flight requests complete. Unsent rows are sent after the next start.
set -euo pipefail

run_directory=$(dirname "$(readlink -f "$0")")/run
# The demo's receiver is stopped last, so that it can respond to the remaining requests.
[ $# != 0 ] || set -- agent demo receiver

# has_exited PID_FILE FLOCK_OPTION...: a process holds a lock on its pid file until it exits.
has_exited() {
    [ ! -e "$1" ] || flock --shared "${@:2}" 8 8<"$1"
}

has_stopped_any=
for name in "$@"; do
    case $name in
        agent) label=rowcast ;;
        demo) label="the demo" ;;
        receiver) label="the demo's API" ;;
        *)
            echo "usage: ./stop.sh" >&2
            exit 2
            ;;
    esac
    pid_file=$run_directory/$name.pid
    # The file is briefly empty during startup.
    until has_exited "$pid_file" --nonblock || [ -s "$pid_file" ]; do sleep 0.05; done
    has_exited "$pid_file" --nonblock && continue
    pid=$(cat "$pid_file")
    if ! kill -TERM "$pid" 2>/dev/null && ! has_exited "$pid_file" --nonblock; then
        echo "error: $label (pid $pid) belongs to another user; run this as that user" >&2
        exit 1
    fi
    if ! has_exited "$pid_file" --wait 2; then
        echo "waiting for the requests in flight (\`stopTimeout\`); kill -9 $pid would lose no rows, but resend some"
        has_exited "$pid_file"
    fi
    echo "stopped $label"
    has_stopped_any=yes
done
[ -n "$has_stopped_any" ] || echo "rowcast is not running"
