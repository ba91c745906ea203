#!/usr/bin/env bash
# Runs every linter, and fails if any of them fails.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
cd "$ROOT"

ACTIONLINT=1.7.12
CARGO_DENY=0.19.0

ensure_build_tools
ensure_packages shellcheck

failed_linters=()
run_linter() {
    echo "== $1"
    "${@:2}" || failed_linters+=("$1")
}

# run_conda_tool NAME VERSION ARGUMENT...: a subshell, so that a failed installation fails only this linter.
run_conda_tool() (
    ensure_conda_packages "$TOOLS/$1-$2" "$1=$2" && "$TOOLS/$1-$2/bin/$1" "${@:3}"
)

# Cargo's lint `unused_dependencies` does not cover [dev-dependencies].
check_dev_dependencies() {
    local name status=0
    while read -r name; do
        grep -rqE --include='*.rs' "\b${name//-/_}::" benches src tests || {
            echo "unused dev-dependency: $name" >&2
            status=1
        }
    done < <(sed -n '/^\[dev-dependencies\]/,/^\[/s/^\([a-z0-9_-]*\) = .*/\1/p' Cargo.toml)
    return "$status"
}

mapfile -t scripts < <(grep -rlE '^(#!.*[/ ](ba)?sh|# shellcheck shell=.*)$' --exclude='*.rs' --exclude='*.md' \
    ./*.sh .ci packaging scripts tests 2>/dev/null)

run_linter rustfmt cargo fmt --check
# Unlike `-D warnings`, this also denies Cargo's own warnings, such as an unused dependency.
run_linter clippy env CARGO_BUILD_WARNINGS=deny cargo clippy --locked --all-targets --all-features
# The tests enable every feature, so nothing else compiles what ./start.sh builds.
run_linter "clippy, default features" env CARGO_BUILD_WARNINGS=deny cargo clippy --locked --all-targets
run_linter dev-dependencies check_dev_dependencies
run_linter cargo-deny run_conda_tool cargo-deny "$CARGO_DENY" --locked check --deny warnings bans licenses sources
run_linter actionlint run_conda_tool actionlint "$ACTIONLINT" .github/workflows/*.yml
run_linter shellcheck shellcheck --external-sources "${scripts[@]}"
run_linter page scripts/lint-page.sh

mapfile -t python_files < <(find scripts tests -name '*.py')
if [ ${#python_files[@]} != 0 ]; then
    venv=$TOOLS/python-linters
    ensure_python_packages "$venv" ruff mypy
    run_linter ruff "$venv/bin/ruff" check --no-cache "${python_files[@]}"
    run_linter mypy "$venv/bin/mypy" --strict --ignore-missing-imports --cache-dir /dev/null "${python_files[@]}"
fi

[ ${#failed_linters[@]} = 0 ] || exit_with_error "these linters failed: ${failed_linters[*]}"
echo "all linters passed"
