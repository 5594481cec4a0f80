"""Loaders that turn a public benchmark or a user's images into training, validation and test sets."""
