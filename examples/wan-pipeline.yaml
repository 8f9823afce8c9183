# Wan 2.2 has two denoisers. The first sees the noisiest steps, so it keeps more bits.
version: 1
transformer: mxfp8
transformer_2:
  method: mxfp4_dualscale
  num_bf16_fallback_layers: 1
text_encoder: int8
vae: null
