# The default study, `quick`. docs/settings.md explains every key.
root: .
params_file: params.yaml
work: runs/quick
reports: reports/quick

data:
  kind: embedded
  name: Fashion-MNIST-LT
  path: data
  shift: [line-drawing, blur, noise, colour]
  ood: [digits]
  credit: >-
    The images and labels are from Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; © Zalando SE, MIT licence).
    The outliers are the UCI handwritten digits (Alpaydin and Kaynak, 1998) that scikit-learn ships.

methods: [rcl, mocov3, simclr]
balanced_methods: [mocov3]
streams: []
stream_methods: []
recipes: [finetune]
from_scratch: [vit]
sizes: [vit_micro_half]
seeds: [0]

preset: vit_micro
# Chosen on the validation set, for all methods alike: docs/pipeline.md.
augment: {crop_area: 0.8, jitter: 0.25, solarise: 0}
train: {epochs: 60}
per_method:
  finetune: &supervised
    train: {epochs: 20}
    augment: {crop_area: 0.8, rand_augment: 0, mix: 0}  # RandAugment and mixing need longer runs
  vit: *supervised
  bal_bce: *supervised
  deit3: *supervised
  linear: *supervised
  crt: &second_stage
    augment: {crop_area: 0.8, jitter: 0.25}
  lws: *second_stage
