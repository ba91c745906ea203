#!/usr/bin/env bash
# scripts/build-deb.sh [DIR]: builds the .deb in DIR (default: dist/), and prints its path.
# ROWCAST_BIN names a binary to use instead of building one.
set -euo pipefail
# shellcheck source=packaging/lib.sh
. "$(dirname "$0")/../packaging/lib.sh"
ensure_packages dpkg-dev

package_root=$temp_directory/debian/rowcast
install -D -m 755 "$binary" "$package_root/usr/bin/rowcast"
install -D -m 644 -t "$package_root/lib/systemd/system" "$ROOT/packaging/rowcast.service"
install -D -m 755 -t "$package_root/DEBIAN" "$ROOT"/packaging/debian/{postinst,prerm,postrm}
install_share "$package_root/usr/share"
install_manual "$package_root/usr/share/doc/rowcast"
install -m 644 -t "$package_root/usr/share/doc/rowcast" "$ROOT/packaging/debian/copyright"
install_samples "$package_root/usr/share/rowcast"
rm -r "$package_root/usr/share/rowcast/demo"

# dpkg-shlibdeps requires a source package's debian/control in the working directory.
printf 'Source: rowcast\n\nPackage: rowcast\nArchitecture: any\n' >"$temp_directory/debian/control"
libraries=$(cd "$temp_directory" && dpkg-shlibdeps -O debian/rowcast/usr/bin/rowcast)
architecture=$(dpkg --print-architecture)
# In Debian's version ordering, a pre-release sorts before its release only with a tilde.
version=${version/-/\~}
sed -e "s;@VERSION@;$version;" -e "s;@ARCHITECTURE@;$architecture;" -e "s;@LIBRARIES@;${libraries#shlibs:Depends=};" \
    -e "s;@MAINTAINER@;${DEBFULLNAME:-rowcast} <${DEBEMAIL:-root@localhost}>;" \
    -e "s;@SIZE@;$(du -sk "$package_root" | cut -f1);" \
    "$ROOT/packaging/debian/control" >"$package_root/DEBIAN/control"
(cd "$package_root" && find lib usr -type f -exec md5sum {} + | sort -k2 >DEBIAN/md5sums)

package=$output_directory/rowcast_${version}_$architecture.deb
dpkg-deb --root-owner-group --build "$package_root" "$package" >&2
echo "$package"
