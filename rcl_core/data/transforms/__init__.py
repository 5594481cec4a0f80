"""Batched data augmentation on the training device.

`parameters` samples the random parameters on the host, `crop`, `orientation` and `color` apply them, and `views`
composes these steps.
`rand_augment` and `mixup` are the augmentations of supervised training.
"""
