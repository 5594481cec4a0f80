# Figure 1, two streams and the ablations that the paper lacks, once each.
root: ../../..
params_file: profiles/cifar100-lt/ablations/params.yaml
work: runs/cifar100-lt-ablations
reports: reports/cifar100-lt/results/ablations

data:
  kind: cifar100
  name: CIFAR-100-LT
  path: datasets
  samples: 0
  credit: The images and labels are from CIFAR-100 (Krizhevsky, Nair and Hinton, 2009).

methods: [rcl, rcl+narrow, rcl+wide, rcl+blocks, rcl+coarse, mocov3, mocov3+fast_teacher, mocov3+slow_teacher, mocov3+coarse]
balanced_methods: [mocov3]
streams: [sudden, gradual]
stream_methods: [rcl+coarse, mocov3+coarse]
recipes: []
from_scratch: []
sizes: []
seeds: [0]

preset: vit_mini
model: {depth: 2}
train: {epochs: 30}
per_method:
  rcl:
    train: {lr: 1.0e-3}
  mocov3:
    objective: {temperature: 0.1}
    train: {lr: 1.0e-3}
variants:
  narrow: {train.window: 64}
  wide: {train.window: 1024}
  blocks: {objective.attention_block: 32}
  fast_teacher: {objective.momentum: 0.9}
  slow_teacher: {objective.momentum: 0.999}
  coarse: {model.patch: 8, train.epochs: 20}  # a stream run is evaluated at 21 snapshots, so it is kept small
