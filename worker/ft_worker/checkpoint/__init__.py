"""Checkpoints on disk. `manifest`, `folder` and `lock` do not import torch."""
