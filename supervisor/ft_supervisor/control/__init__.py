"""Status, save, stop and inject. `client` and `actions` run in `ftctl`, and the rest in the launcher."""
