"""Whether this node is fit to train, and the port that says whether its launcher is alive."""
