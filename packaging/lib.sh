# shellcheck shell=bash
# Shared setup of the packaging scripts. Sets `binary`, `version`, `output_directory` and an empty `temp_directory`.

# shellcheck source=scripts/lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/../scripts/lib.sh"
umask 022

binary=${ROWCAST_BIN:-}
if [ -z "$binary" ]; then
    ensure_build_tools
    cargo build --profile dist --locked --features kafka --manifest-path "$ROOT/Cargo.toml" --target-dir "$ROOT/target"
    binary=$ROOT/target/dist/rowcast
fi
version=$("$binary" --version | cut -d' ' -f2)
output_directory=${1:-$ROOT/dist}
mkdir -p "$output_directory"
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
export version

# install_share DIR: installs the man page and the completions in the layout of /usr/share.
install_share() {
    mkdir -p "$1"/{man/man1,bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
    "$binary" man | gzip -9n >"$1/man/man1/rowcast.1.gz"
    "$binary" completions bash >"$1/bash-completion/completions/rowcast"
    "$binary" completions zsh >"$1/zsh/vendor-completions/_rowcast"
    "$binary" completions fish >"$1/fish/vendor_completions.d/rowcast.fish"
}

# install_manual DIR
install_manual() {
    mkdir -p "$1"
    find "$ROOT" -maxdepth 1 \( -name '*.md' -o -name docs \) -exec cp -R --no-preserve=mode -t "$1" {} +
}

# install_samples DIR: installs the files of conf/, without a checkout's local changes and secrets.
install_samples() {
    mkdir -p "$1"
    if git -C "$ROOT" cat-file -e HEAD:./conf 2>/dev/null; then
        git -C "$ROOT/conf" archive HEAD . | tar -x --no-same-owner --no-same-permissions -C "$1"
    else
        tar -c -C "$ROOT/conf" --exclude secrets.env . | tar -x --no-same-owner --no-same-permissions -C "$1"
    fi
}
