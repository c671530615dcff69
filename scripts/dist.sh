#!/bin/sh
# Packs a binary into dist/, with its manual pages, completions and docs, after checking the release's limits.
set -eu
binary=$1
most_bytes=15000000
oldest_glibc=2.35

size=$(wc -c <"$binary")
glibc=$(objdump -p "$binary" | sed -n 's/.* GLIBC_\([0-9.]*\)$/\1/p' | sort -V | tail -n 1)
echo "$binary: $size bytes, needs glibc $glibc"
[ "$size" -le $most_bytes ] || { echo "That is over $most_bytes bytes." >&2; exit 1; }
if [ "$(printf '%s\n' "$glibc" $oldest_glibc | sort -V | tail -n 1)" != $oldest_glibc ]; then
    echo "That would not run on glibc $oldest_glibc. Build on Debian 12, Ubuntu 22.04 or older." >&2
    exit 1
fi

name=triton-provision-$("$binary" --version | cut -d' ' -f2)-$(uname -m)-linux
tree=dist/$name
rm -rf "$tree"
install -D -m 755 "$binary" "$tree/bin/triton-provision"
mkdir -p "$tree/share/man/man1" "$tree/share/doc/triton-provision"
"$binary" internal man "$tree/share/man/man1"
cp -r README.md LICENSE docs "$tree/share/doc/triton-provision/"
complete() { "$binary" completions "$1" | install -D -m 644 /dev/stdin "$tree/share/$2"; }
complete bash bash-completion/completions/triton-provision
complete zsh zsh/site-functions/_triton-provision
complete fish fish/vendor_completions.d/triton-provision.fish
tar -C dist --owner=0 --group=0 --sort=name -czf "$tree.tar.gz" "$name"
rm -r "$tree"
echo "$tree.tar.gz"
