"""How the nodes of a job find each other, decide together, and notice that one is lost."""
