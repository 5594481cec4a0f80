"""The versions of the computations that stored results depend on.

DVC reruns a stage when one of these changes, and not when source code does. Increment one whenever a change alters
its numbers; tests/test_golden.py fails until you do. A change to one method increments its `MethodSpec.version`.
"""

TRAINING_VERSION = 1  # sampling, augmentation, the backbone, the step and the schedules
EVALUATION_VERSION = 1  # feature extraction, probes, metrics and projections
