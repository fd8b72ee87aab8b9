"""Live tuning of a PyTorch job. `docs/integration.md` explains how the ranks stay in agreement."""

from tuner.hook.training import Hook

__all__ = ["Hook"]
