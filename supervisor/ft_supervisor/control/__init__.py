"""Watching and steering a running job. `desk`, `sampler` and `injector` run in the launcher, and the rest outside."""
