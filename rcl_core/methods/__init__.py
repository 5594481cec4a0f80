"""The training methods. `base.Method` is their interface, and `builtin_methods.yaml` registers them by name."""
