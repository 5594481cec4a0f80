# Where each preset differs from the defaults in config_sections.py, which are the paper's for ViT-S.
# `scale` selects a method's `preset_defaults` in builtin_methods.yaml.

vit_micro: &micro
  <<: &small
    scale: small
    model.head_hidden: 512
    model.head_out: 256
    model.decoder_width: 64
    model.decoder_depth: 2
    train.epochs: 100
  model.image_size: 28
  model.patch: 14
  model.width: 192
  model.depth: 2
  train.lr: 2.0e-3
vit_micro_half: {<<: *micro, model.width: 96, model.heads: 3}

vit_mini: &mini
  <<: *small
  model.image_size: 32
  model.patch: 4
  model.width: 128
  model.depth: 4
  model.heads: 4
  train.lr: 1.0e-3
vit_mini_half: {<<: *mini, model.width: 64, model.heads: 2}
vit_mini_double: {<<: *mini, model.width: 256, model.heads: 8}

# Four convolutions, for a CPU: see docs/backbones.md.
plain16: &plain
  <<: *small
  model.architecture: rcl_plain16
  model.image_size: 32
  train.lr: 4.0e-3
plain32: {<<: *plain, model.architecture: rcl_plain32}
plain64: {<<: *plain, model.architecture: rcl_plain64}

vit_s: {scale: full, train.window: 32000}
vit_b: {scale: full, model.width: 768, model.heads: 12, train.window: 9600}
vit_l: {scale: full, model.width: 1024, model.depth: 24, model.heads: 16, train.window: 2400}

# For model.weights, which supply the shape. The learning rate is low, to preserve what they have learned.
continued:
  scale: small
  model.head_hidden: 1024
  model.head_out: 256
  train.lr: 1.0e-5
  train.epochs: 20
  train.warmup: 0.2
