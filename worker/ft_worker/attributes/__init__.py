"""State that no `state_dict` has: the plain attributes of modules, callbacks, hooks and the objects that they hold."""
