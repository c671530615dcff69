# The built-in presets. A manifest's own `presets` are written the same way.
#
# `params` are what users state, with their defaults. An axis is N, 2N, a range, or an expression
# in braces over the parameters, which is worked out for their min, opt and max in turn.
# A shape is skipped for an input that the model lacks, and `*` is every input not named.

text-encoder:
  params: { tokens: "1:128:512" }
  shapes: { "*": "N,{tokens}" }
text-encoder-static:
  extends: text-encoder
  params: { tokens: 128 }

image:
  params: { channels: 3, height: "224:224:1024", width: "224:224:1024" }
  shapes: { "*": "N,{channels},{height},{width}" }
image-static:
  extends: image
  params: { height: 224, width: 224 }

# Stable Diffusion UNets as diffusers exports them. Latents are an eighth of the pixels, every 75
# prompt tokens take 77 positions, and classifier-free guidance doubles the batch.
sd15-unet:
  params: { height: "512:512:768", width: "512:512:768", tokens: "75:75:150", context: 768 }
  shapes:
    sample: "2N,4,{height / 8},{width / 8}"
    encoder_hidden_states: "2N,{(tokens + 74) // 75 * 77},{context}"
sd15-unet-static:
  extends: sd15-unet
  params: { height: 512, width: 512, tokens: 75 }

sd21-unet:
  extends: sd15-unet
  params: { height: "512:768:1024", width: "512:768:1024", context: 1024 }
sd21-unet-static:
  extends: sd21-unet
  params: { height: 768, width: 768, tokens: 75 }

sdxl-unet:
  extends: sd15-unet
  params: { height: "768:1024:1344", width: "768:1024:1344", context: 2048 }
  shapes:
    text_embeds: "2N,1280"
    time_ids: "2N,6"
sdxl-unet-static:
  extends: sdxl-unet
  params: { height: 1024, width: 1024, tokens: 75 }
