# A Stable Diffusion 1.5 pipeline, one engine for each part, in the layout that diffusers exports.
# Export `timestep` and `conditioning_scale` with the shape [1]: Triton cannot serve a rank-0 input.
repository: triton-repo
resources: ["${MODELS:-stable-diffusion-v1-5}"]

presets:
  latents:
    params: { height: 512, width: 512 }
    shapes: { latent_sample: "N,4,{height / 8},{width / 8}" }
  controlnet:
    extends: sd15-unet
    shapes: { controlnet_cond: "2N,3,{height},{width}" }

defaults:
  batch: 2 # images; the UNet and the ControlNet take twice as many, for guidance
  preset_params:
    height: "512:512:768"
    width: "512:512:768"
    tokens: "75:75:150"

models:
  unet:
    find: unet/model.onnx
    preset: sd15-unet
  controlnet:
    find: controlnet/model.onnx
    preset: controlnet
  vae_encoder:
    find: vae_encoder/model.onnx
    preset: image
    precision: fp32 # the VAE's activations can overflow FP16
  vae_decoder:
    find: vae_decoder/model.onnx
    preset: latents
    precision: fp32
  safety_checker:
    find: safety_checker/model.onnx
    shapes: { clip_input: "N,3,224,224" }
