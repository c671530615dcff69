#!/bin/sh
# Installs the committed source outside the checkout, once from its crate and once from its git URL,
# and has each binary build and then reuse a real plan. `make check-install` prepares and runs it.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR="$root/target/install"

cd "$root"
cargo package --locked --no-verify --quiet
cd "$work"
mkdir crate
tar -C crate --strip-components=1 -xzf "$CARGO_TARGET_DIR"/package/triton-provisioner-*.crate
cargo install --locked --quiet --root from-crate --path crate
rm -r crate
cargo install --locked --quiet --root from-git --git "file://$root" triton-provisioner

for prefix in from-crate from-git; do
    for expected in MISS HIT_EXACT; do
        PATH=$root/.tools/rtx/bin:$PATH "$prefix/bin/triton-provision" --runtime tensorrt-rtx --model embedder \
            --onnx "$root/.tools/models/minilm/onnx/model.onnx" --dim sequence_length=1:128:256 \
            --triton-repo "$prefix/repo" --cache-dir "$prefix/cache" >markers 2>log || { cat log; exit 1; }
        grep "^ENGINE_CACHE: $expected " markers
        test -s "$prefix/repo/embedder/1/model.plan"
    done
    echo "$prefix works"
done
