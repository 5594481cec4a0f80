"""Backbones and heads, and the creation, loading and export of timm models."""
