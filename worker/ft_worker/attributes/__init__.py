"""State that no `state_dict` has: the plain attributes of modules, callbacks, data modules and Trainers."""
