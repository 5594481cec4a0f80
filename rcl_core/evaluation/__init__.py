"""Evaluation of frozen features, fine-tuned classifiers and snapshots, and the classifier that `predict` applies."""
