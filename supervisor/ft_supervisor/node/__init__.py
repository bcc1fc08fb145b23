"""The state of this node: what it keeps for the whole job, and the attempt under way."""
