"""The script's live objects: taking their state, describing and serializing it, and loading it back."""
