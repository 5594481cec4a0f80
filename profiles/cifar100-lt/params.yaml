# CIFAR-100-LT at a size that two CPU cores can train. docs/profiles.md says what to download.
root: ../..
params_file: profiles/cifar100-lt/params.yaml
work: runs/cifar100-lt
reports: reports/cifar100-lt

data:
  kind: cifar100
  name: CIFAR-100-LT
  path: datasets
  samples: 0
  head: 500
  ratio: 100
  shift: [line-drawing, blur, noise, colour]
  ood: [cifar10, dtd]
  credit: >-
    The images and labels are from CIFAR-100 (Krizhevsky, Nair and Hinton, 2009). The outliers are from CIFAR-10
    and from DTD (Cimpoi et al., 2014).

methods: [rcl, mocov3, simclr, rcl_plus]
balanced_methods: []
streams: []
stream_methods: []
recipes: [finetune]
from_scratch: []
sizes: []
seeds: [0, 1, 2]
# Their reports are inside this study's results directory, so DVC runs them before this study's report.
indicative: [profiles/cifar100-lt/baselines/params.yaml, profiles/cifar100-lt/ablations/params.yaml]

preset: vit_mini
model: {depth: 2}
train: {epochs: 100}
per_method:
  rcl:
    train: {lr: 1.0e-3}
  mocov3:
    objective: {temperature: 0.1}
    train: {lr: 1.0e-3}
  simclr:
    objective: {temperature: 0.1}
    train: {lr: 1.0e-3}
  rcl_plus:
    train: {lr: 4.0e-3}
  finetune:
    augment: {mix: 0, rand_augment: 0}
    train: {window: 256, epochs: 30, lr: 8.0e-3}
  crt: &second_stage
    train: {window: 256}
  lws: *second_stage
