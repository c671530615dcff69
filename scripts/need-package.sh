#!/bin/sh
# Installs the Debian or Ubuntu packages named, unless they are there already.
set -eu
if ! command -v dpkg >/dev/null; then
    echo "This is not Debian or Ubuntu; going on as if these were installed: $*" >&2
    exit 0
fi
dpkg -s "$@" >/dev/null 2>&1 && exit 0
as_root=$([ "$(id -u)" = 0 ] || echo sudo)
$as_root apt-get update -qq
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
