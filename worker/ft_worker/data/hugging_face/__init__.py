"""Gives Hugging Face's `IterableDataset` a state that is complete and quick to load. Only a reader's calls get it."""

# The start of the keys that are added to Hugging Face's own state.
PREFIX = "ft_"
