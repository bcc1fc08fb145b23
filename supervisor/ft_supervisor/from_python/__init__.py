"""`ft_supervisor.launch`, which turns a call of a function into a script, and runs the ordinary launcher on that."""
