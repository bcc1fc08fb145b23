"""A process beside the launcher for the metrics, the event command and the webhook, so that none can delay it."""
