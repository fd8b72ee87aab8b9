"""A simulated job, what disturbs it, and the ways in which it reaches a policy."""
