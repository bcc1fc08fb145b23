"""What a rank says of itself with no help from its script: steps, forward passes, collectives and stacks."""
