#!/bin/sh
# Puts SeaweedFS, a real S3 server, at <folder>/bin/weed: from conda-forge, or the one on PATH.
set -eu
for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
        rm -rf "$1"
        exec "$tool" create --quiet --yes --prefix "$1" --override-channels --channel conda-forge seaweedfs=4.18
    fi
done
if ! weed=$(command -v weed); then
    echo "The tests need SeaweedFS. Install micromamba or conda, or put SeaweedFS's weed on PATH." >&2
    exit 1
fi
mkdir -p "$1/bin"
ln -sf "$weed" "$1/bin/weed"
