# The fields of registry.MethodSpec, by method name.
# At the paper's scale ("full") a baseline has its authors' heads, batch size and learning rate.
# At "small" scale it is matched to RCL.
# DVC retrains a method only for the `optional_settings` listed here. tests/test_method_interface.py checks each list.

rcl:
  method_class: rcl_core.methods.rcl:Rcl
  label: RCL
  color: "#d55e00"
  optional_settings:
    - model.head_hidden
    - model.head_out
    - augment.jitter
    - augment.solarise
    - augment.grayscale
    - objective.temperature
    - objective.momentum
    - objective.attention_block

mocov3:
  method_class: rcl_core.methods.mocov3:MocoV3
  label: MoCo v3
  color: "#0173b2"
  optional_settings:
    - model.head_hidden
    - model.head_out
    - augment.jitter
    - augment.solarise
    - augment.grayscale
    - objective.temperature
    - objective.momentum

simclr:
  method_class: rcl_core.methods.simclr:SimClr
  label: SimCLR (control)
  color: "#029e73"
  optional_settings:
    - model.head_hidden
    - model.head_out
    - augment.jitter
    - augment.solarise
    - augment.grayscale
    - objective.temperature

byol:
  method_class: rcl_core.methods.byol:Byol
  label: BYOL
  color: "#ca9161"
  optional_settings:
    - model.head_hidden
    - model.head_out
    - augment.jitter
    - augment.solarise
    - augment.grayscale
    - objective.momentum
  preset_defaults:
    full: {model.head_out: 256, train.window: 4096}

dino:
  method_class: rcl_core.methods.dino:Dino
  label: DINO
  color: "#cc78bc"
  optional_settings:
    - model.head_hidden
    - model.head_out
    - augment.jitter
    - augment.solarise
    - augment.grayscale
    - objective.momentum
    - objective.prototypes
    - objective.teacher_temperature
    - objective.local_crops
  defaults: &distillation {augment.mask: 0, train.weight_decay: 0.04, train.last_weight_decay: 0.4, train.clip: 3}
  preset_defaults:
    small: &small_distillation {objective.prototypes: 1024, objective.local_crops: 4}
    full: &full_distillation
      model.head_hidden: 2048
      model.head_out: 256
      objective.momentum: 0.996
      train.window: 1024
      train.lr: 5.0e-4

dinov2:
  method_class: rcl_core.methods.dinov2:DinoV2
  label: DINOv2
  needs_patch_tokens: true
  color: "#6a3d9a"
  optional_settings:
    - model.head_hidden
    - model.head_out
    - augment.jitter
    - augment.solarise
    - augment.grayscale
    - objective.momentum
    - objective.prototypes
    - objective.teacher_temperature
    - objective.local_crops
    - objective.koleo
  defaults: *distillation
  preset_defaults:
    small:
      <<: *small_distillation
      objective.koleo: 0.01  # at 0.1 it dominates the distillation loss in a short run
    full:
      <<: *full_distillation
      objective.momentum: 0.992
      objective.teacher_temperature: 0.07
      train.lr: 1.0e-3
      train.max_lr: 4.0e-3

mae:
  method_class: rcl_core.methods.mae:Mae
  label: MAE
  needs_patch_tokens: true
  color: "#56b4e9"
  optional_settings: [model.decoder_width, model.decoder_depth]
  extra_ood_scores: [MOODv1, MOODv2]
  defaults: {augment.mask: 0.75}
  preset_defaults:
    full: {augment.crop_area: 0.2, train.window: 4096}

rcl_plus:
  method_class: rcl_core.methods.rcl_plus:RclPlus
  label: RCL+
  color: "#8c1d40"
  optional_settings: [augment.jitter, augment.solarise, augment.grayscale, objective.temperature]
  defaults: {objective.temperature: 0.1, memory.replay: 0.25}

finetune:
  method_class: rcl_core.methods.finetune:FineTune
  label: Fine-tuning
  kind: finetuning
  follow_up_methods: [crt, lws]
  optional_settings: &finetune_settings [augment.rand_augment, augment.erase, augment.mix, train.layer_decay]
  defaults: &finetune
    <<: &supervised {augment.mask: 0, augment.crop_area: 0.08}
    model.drop_path: 0.1
    train.window: 1024
    train.epochs: 100
    train.lr: 5.0e-4
    train.layer_decay: 0.65
  preset_defaults: &finetune_by_preset
    small: &small_finetune
      <<: &small_supervised {augment.crop_area: 0.6, train.window: 128}
      train.lr: 4.0e-3
    vit_l:
      model.drop_path: 0.2
      train.epochs: 50
      train.lr: 1.0e-3
      train.max_lr: 8.0e-3
      train.warmup: 0.1
      train.layer_decay: 0.75

bal_bce:
  method_class: rcl_core.methods.finetune:BalancedBce
  label: Bal-BCE
  kind: finetuning
  corrects_long_tail: true
  optional_settings: *finetune_settings
  defaults: {<<: *finetune, train.window: 2048, train.lr: 1.0e-3, train.max_lr: 8.0e-3, train.layer_decay: 0.75}
  preset_defaults: *finetune_by_preset

linear:
  method_class: rcl_core.methods.frozen_backbone:LinearProbeMethod
  label: Linear probe
  kind: finetuning
  accuracy_metric: lars_probe_top1
  optional_settings: []
  defaults:
    <<: *supervised
    train.window: 8192
    train.epochs: 90
    train.lr: 0.1
    train.max_lr: 100
    train.warmup: 0.1111111111111111  # 10 of 90 epochs
    train.weight_decay: 0
  preset_defaults:
    small: {<<: *small_supervised, train.lr: 50}
    vit_l: {train.window: 1024, train.epochs: 50, train.warmup: 0.2}

vit:
  method_class: rcl_core.methods.finetune:FineTune
  label: ViT from scratch
  color: "#4d4d4d"
  kind: scratch
  follow_up_methods: [crt, lws]
  optional_settings: *finetune_settings
  defaults: {<<: *finetune, train.epochs: 300, train.lr: 2.5e-4, train.layer_decay: 1}
  preset_defaults:
    small: {<<: *small_finetune, train.epochs: 100}

deit3:
  method_class: rcl_core.methods.deit3:Deit3
  label: DeiT III from scratch
  color: "#4d4d4d"
  kind: scratch
  optional_settings: [augment.mix, train.layer_decay]
  defaults:
    <<: *supervised
    model.layer_scale: 1.0e-4
    model.drop_path: 0.05
    train.window: 2048
    train.lr: 5.0e-4
    train.max_lr: 4.0e-3
    train.warmup: 0.00625  # 5 of 800 epochs
  preset_defaults:
    small: {<<: *small_supervised, train.lr: 2.4e-2, train.warmup: 0.05}
    vit_b: {model.drop_path: 0.2, train.max_lr: 3.0e-3}

crt:
  method_class: rcl_core.methods.frozen_backbone:Crt
  label: cRT
  kind: second_stage
  corrects_long_tail: true
  optional_settings: [augment.jitter]
  defaults: &second_stage
    <<: *supervised
    train.window: 512
    train.epochs: 10
    train.lr: 0.1
    train.max_lr: 100
    train.warmup: 0
    train.weight_decay: 5.0e-4
  preset_defaults:
    small: *small_supervised

lws:
  method_class: rcl_core.methods.frozen_backbone:Lws
  label: LWS
  kind: second_stage
  corrects_long_tail: true
  optional_settings: [augment.jitter]
  defaults: {<<: *second_stage, train.epochs: 5}
  preset_defaults:
    small: *small_supervised
