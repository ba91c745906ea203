#!/usr/bin/env bash
# scripts/build-tarball.sh [DIR]: builds the tarball in DIR (default: dist/), and prints its path.
# ROWCAST_BIN names a binary to use instead of building one.
set -euo pipefail
# shellcheck source=packaging/lib.sh
. "$(dirname "$0")/../packaging/lib.sh"

package_root=$temp_directory/rowcast
install -D -m 755 "$binary" "$package_root/bin/rowcast"
install -m 755 -t "$package_root" "$ROOT/start.sh" "$ROOT/stop.sh"
install -m 644 -t "$package_root" "$ROOT"/LICENSE-{APACHE,MIT}
install -D -m 644 -t "$package_root/share/systemd" "$ROOT/packaging/rowcast.service"
install_share "$package_root/share"
install_manual "$package_root"
install_samples "$package_root/conf"
# start.sh copies the example on first use, so that unpacking a new version does not overwrite the user's file.
mv "$package_root/conf/application.conf" "$package_root/conf/application.conf.example"

package=$output_directory/rowcast-$version-linux-$(uname -m).tar.gz
tar --create --gzip --sort=name --owner=0 --group=0 --numeric-owner --file "$package" -C "$temp_directory" rowcast
echo "$package"
