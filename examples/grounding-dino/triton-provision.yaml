# Grounding DINO, as a drop-in for a setup script that takes --batch:
#
#   export TRITON_PROVISION_MANIFEST=/path/to/this/file TRITON_REPO=/path/to/triton-repo
#   triton-provision --batch 8
#
# The model is sought under $RESOURCES and plans are kept in $ENGINE_CACHE_DIR, which default to
# $STORAGE/resources and $STORAGE/engines.
update_ensembles: true
models:
  gdino_trt:
    find: mgdino_mask_head_pruned_dynamic_batch.onnx
    label: gdino-onnx
    precision: fp16
    config: edit
    link_onnx: true
    shapes:
      inputs: "N,3,544,960"
      input_ids: "N,256"
      attention_mask: "N,256"
      position_ids: "N,256"
      token_type_ids: "N,256"
      text_token_mask: "N,256,256"
