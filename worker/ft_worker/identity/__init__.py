"""What a training is known by, so that saved state goes only to the training that made it."""
