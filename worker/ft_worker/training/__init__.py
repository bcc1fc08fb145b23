"""`Run`: the training loop's boundaries, and what happens at them."""
