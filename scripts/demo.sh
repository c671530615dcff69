#!/bin/sh
# A miss, two hits and a forced build of MiniLM, with real TensorRT-RTX plans. `make demo` prepares and runs it.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
PATH=$root/target/release:$root/.tools/rtx/bin:$PATH
scratch=$root/.tools/demo
rm -rf "$scratch"
mkdir -p "$scratch"
cd "$scratch"
cp -r "$root/examples/triton-repo" .
ln -s "$root/.tools/models/minilm/onnx/model.onnx" minilm.onnx

request="--onnx minilm.onnx --model embedder --dim sequence_length=1:128:256"
step() {
    printf '\n# %s\n$ triton-provision %s ... %s\n' "$1" "$request" "$2"
    # shellcheck disable=SC2086
    triton-provision $request --triton-repo triton-repo --cache-dir engines --runtime tensorrt-rtx $2
}
step "A cold start builds." "--batch 8"
step "A restart reuses the plan." "--batch 8"
step "A smaller batch reuses it too, and takes the ensemble along." "--batch 4 --update-ensembles"
step "A forced build takes its place." "--batch 8 --update-ensembles --force"
printf '\n$ triton-provision cache list\n'
triton-provision cache list --cache-dir engines

cat <<END

These are real plans, in $scratch, but from TensorRT-RTX, which builds without a GPU.
Stock Triton cannot load them: it needs standard TensorRT. In a Triton container, on a GPU, run:

  triton-provision $request \\
    --triton-repo /models --cache-dir /opt/storage/engines --batch 8 \\
    -- tritonserver --model-repository=/models
END
