"""Runs attempts until the job ends, as the agent of torch elastic does. `job` has the loop."""
