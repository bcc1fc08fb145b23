"""The nodes of a job: how they find each other, decide together, and notice that one is lost."""
