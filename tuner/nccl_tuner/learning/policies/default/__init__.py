"""The default policy: a gradient bandit whose actor follows a critic. `docs/algorithm.md` derives it."""
