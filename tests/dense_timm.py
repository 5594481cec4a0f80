"""A reference MoCo v3 step with BatchNorm: unmodified timm models, called once per group, and one autograd graph."""

from collections import defaultdict
from functools import partial
from itertools import pairwise

import timm
import torch
from timm.layers import DropPath

from rcl_core.data.rng import StepRng
from rcl_core.data.samplers import sample_shuffled_indices
from rcl_core.data.transforms.views import create_view_pair
from tests.dense import compute_info_nce
from tests.gradients import STEP, LossAndGradient


def copy_timm_model(backbone, config):
    model_args = {"drop_path_rate": config.drop_path} if config.drop_path else {}
    model = timm.create_model(config.architecture, num_classes=0, **model_args)
    model.load_state_dict(backbone.get_timm_model().state_dict())
    return model.train(config.norm_statistics != "frozen")


def encode_window(model, views, config, rng, role):
    """Return the features of each of `views`, (2, N, 3, H, W), and the buffers that a first step must leave."""
    window = views.shape[1]
    group_size = config.norm_group_size or window
    boundaries = [*range(0, window - group_size + 1, group_size), window]
    drop_paths = [module for module in model.modules() if isinstance(module, DropPath)]
    drop_samples = rng.sample_uniform(f"{role} drop path", 2 * len(drop_paths)).reshape(window, 2, len(drop_paths))
    buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
    statistics = defaultdict(float)

    def record_input(name, _layer, inputs):
        variance, mean = torch.var_mean(inputs[0].detach(), dim=(0, 2, 3))
        weight = len(inputs[0]) / (2 * window)
        statistics[f"{name}.running_mean"] += weight * mean
        statistics[f"{name}.running_var"] += weight * variance
        statistics[f"{name}.num_batches_tracked"] = torch.tensor(1)

    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d) and layer.training:
            layer.register_forward_pre_hook(partial(record_input, name))

    def encode_group(view_index, start, stop):
        for layer, samples in zip(drop_paths, drop_samples[start:stop, view_index].T, strict=True):
            rate = layer.drop_prob if role == "student" else 0
            scales = views.new_tensor((samples >= rate) / (1 - rate))
            layer.forward = partial(torch.mul, scales[:, None, None, None])
        return model(views[view_index, start:stop].contiguous(memory_format=torch.channels_last))

    features = [torch.cat([encode_group(index, *group) for group in pairwise(boundaries)]) for index in (0, 1)]
    return features, buffers | statistics


def compute_mocov3_step(trainer, images):
    """Return the gradient of the window of STEP, and the backbones' buffers by their keys in the method."""
    method = trainer.method
    settings = trainer.settings
    config = settings.model
    rng = StepRng(settings.seed, STEP, range(settings.train.window))
    indices = sample_shuffled_indices(settings.seed, STEP, settings.train.window, len(images))
    views = create_view_pair(images, indices, config.image_size, settings.augment, rng, trainer.context.device)
    views = method.backbone.normalize(views)

    student = copy_timm_model(method.backbone, config)
    student_features, student_buffers = encode_window(student, views, config, rng, "student")
    q1, q2 = (method.predictor(method.projector(view)) for view in student_features)
    with torch.no_grad():
        teacher = copy_timm_model(method.teacher_backbone, config)
        teacher_features, teacher_buffers = encode_window(teacher, views, config, rng, "teacher")
        k1, k2 = map(method.teacher_projector, teacher_features)
    temperature = settings.objective.temperature
    loss = compute_info_nce(q1, k2, temperature) + compute_info_nce(q2, k1, temperature)

    parameters = [*student.parameters(), *method.projector.parameters(), *method.predictor.parameters()]
    gradient = torch.cat([tensor.flatten() for tensor in torch.autograd.grad(loss, parameters)])
    buffers = {f"backbone.model.{key}": buffer for key, buffer in student_buffers.items()}
    buffers |= {f"teacher_backbone.model.{key}": buffer for key, buffer in teacher_buffers.items()}
    return LossAndGradient(loss.item(), gradient), buffers
