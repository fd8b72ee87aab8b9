"""How long and how much the service keeps."""

EXPIRY_DAYS = 14  # A decision takes a reward for this long.
KEEP_DAYS = 30  # The log is pruned to this age, unless the operator chooses another.
MAX_WORKLOADS = 100_000
