#!/usr/bin/env bash
# Type-checks, lints and checks the formatting of the status page. With --fix, it formats the files first.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$0")/lib.sh"

NODE_MAJOR=26
TYPESCRIPT=7.1.2
BIOME=2.6.13
tools_directory=$TOOLS/page-$TYPESCRIPT-$BIOME
page_directory=$ROOT/src/admin/page

if [ ! -x "$tools_directory/node_modules/.bin/biome" ] || [ ! -x "$tools_directory/node_modules/.bin/tsc" ]; then
    [ "$(node -p 'parseInt(process.versions.node)' 2>/dev/null || echo 0)" -ge "$NODE_MAJOR" ] ||
        exit_with_error "the page's linters need Node.js $NODE_MAJOR; get it from https://nodejs.org"
    mkdir -p "$tools_directory"
    npm install --prefix "$tools_directory" --ignore-scripts --no-audit --no-fund --silent \
        "typescript@$TYPESCRIPT" "@biomejs/biome@$BIOME"
fi
PATH=$tools_directory/node_modules/.bin:$PATH

cd "$page_directory"
[ "${1:-}" != --fix ] || biome check --write .
biome check --error-on-warnings .
tsc --project .
