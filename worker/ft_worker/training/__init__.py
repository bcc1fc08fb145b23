"""`Run`, and the `Session` beneath it and the adapters: resuming, saving at boundaries, and stopping."""
