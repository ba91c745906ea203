#!/usr/bin/env bash
# Drives a release binary as a user would: start, deliver a CSV file and a SQLite table, check the status, restart, stop.
#   scripts/smoke.sh           builds the release profile, and tests the result
#   scripts/smoke.sh BINARY    tests BINARY
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

[[ $# -le 1 && ${1:-} != -* ]] || exit_with_error "usage: $0 [BINARY]"
if [ $# = 0 ]; then
    ensure_build_tools
    target_directory=${CARGO_TARGET_DIR:-$ROOT/target}
    cargo build --release --locked --manifest-path "$ROOT/Cargo.toml" --target-dir "$target_directory"
    set -- "$target_directory/release/rowcast"
fi
[[ -f $1 && -x $1 ]] || exit_with_error "$1 is not an executable file"
ROWCAST_BIN=$(realpath "$1")
export ROWCAST_BIN
unset ROWCAST_CONFIG
export no_proxy=127.0.0.1 NO_PROXY=127.0.0.1
# A release must ignore this variable. A build with the feature `failpoints` is killed at its first commit, and fails.
export ROWCAST_FAILPOINT=local_store.before_commit:1
grep -rqF "\"${ROWCAST_FAILPOINT%:*}\"" "$ROOT/src" || exit_with_error "$ROWCAST_FAILPOINT names no failpoint in src"
ensure_packages sqlite3

# The scripts keep their pid files beside themselves, so copies cannot stop an agent that runs from the repository.
work_directory=$(mktemp -d)
cp "$ROOT/start.sh" "$ROOT/stop.sh" "$work_directory"
cd "$work_directory"

clean_up() {
    local exit_code=$?
    ./stop.sh >/dev/null || true
    [ -z "${receiver_pid:-}" ] || kill "$receiver_pid" || true
    [ "$exit_code" = 0 ] || tail -n 20 logs/application.log run/agent.err receiver.err >&2 || true
    rm -rf "$work_directory"
}
trap clean_up EXIT

has_received_rows() {
    [ "$(wc -l <received.jsonl)" -ge "$1" ]
}

# assert_received_rows ROW...: waits for as many rows as given, and compares them regardless of order.
assert_received_rows() {
    wait_until "the API has received $# rows" has_received_rows $#
    diff <(printf '%s\n' "$@" | sort) <(sort received.jsonl) >&2 ||
        exit_with_error "the received rows (>) differ from the expected rows (<)"
}

# assert_status EXIT_CODE TEXT
assert_status() {
    local output exit_code=0
    output=$("$ROWCAST_BIN" status 2>&1) || exit_code=$?
    [[ $exit_code = "$1" && $output = *"$2"* ]] ||
        exit_with_error "expected \`status\` to exit with $1 and print \"$2\"; it exited with $exit_code: $output"
}

insert_order() {
    sqlite3 -cmd '.timeout 60000' shop.db "INSERT INTO orders (item) VALUES ('$1')"
}

touch received.jsonl receiver.err
"$ROWCAST_BIN" receive --listen 127.0.0.1:0 >received.jsonl 2>receiver.err &
receiver_pid=$!
wait_until "the API listens" grep -q '^receiving at .*/event$' receiver.err

mkdir conf inbox
printf 'user,city\nann,İzmir\nbob,"Oslo, NO"\n' >inbox/signups.csv
sqlite3 shop.db 'CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT)'
insert_order tea
cat >conf/application.conf <<END
target { type = http, url = "$(grep -o 'http://.*' receiver.err)" }
listeners = [
  { name = signups, inputPath = inbox, archivePath = archive }
  {
    name = orders, interval = 100 ms, connection.url = "jdbc:sqlite:shop.db"
    query = "SELECT * FROM orders", sliderType = numericColumn, sliderColumn = id, start = beginning
  }
]
END

"$ROWCAST_BIN" check >/dev/null
./start.sh >/dev/null
expected_rows=('{"user":"ann","city":"İzmir"}' '{"user":"bob","city":"Oslo, NO"}' '{"id":1,"item":"tea"}')
assert_received_rows "${expected_rows[@]}"
wait_until "signups.csv is archived" test -e archive/signups.csv
insert_order milk
expected_rows+=('{"id":2,"item":"milk"}')
assert_received_rows "${expected_rows[@]}"
assert_status 0 "running (pid $(cat run/agent.pid))"
./stop.sh >/dev/null
assert_status 1 "not running"

# A restart sends only the row that was inserted while the agent was stopped.
insert_order rice
expected_rows+=('{"id":3,"item":"rice"}')
./start.sh >/dev/null
wait_until "the API has received the new row" grep -q rice received.jsonl
./stop.sh >/dev/null
assert_received_rows "${expected_rows[@]}"

echo "the smoke test passed: $("$ROWCAST_BIN" --version)"
