# Sentence embeddings with all-MiniLM-L6-v2: the ensemble `embed` runs the TensorRT model `embedder`,
# then the Python model `pool`. Fetch the model first:
#
#   hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx --local-dir minilm
repository: triton-repo
update_ensembles: true
models:
  embedder:
    onnx: ${MINILM:-minilm/onnx/model.onnx}
    batch: 8
    dims: { sequence_length: "1:128:256" }
