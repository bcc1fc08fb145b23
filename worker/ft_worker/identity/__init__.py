"""Tells one training from another, so that saved state goes only to the training that made it."""
