"""Data order and position: the sampler, and loaders that resume in mid-epoch."""
