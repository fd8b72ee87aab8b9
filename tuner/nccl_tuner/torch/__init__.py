"""Live tuning of a PyTorch job. `docs/integration.md` explains how the ranks stay in agreement."""

from nccl_tuner.torch.training import Hook

__all__ = ["Hook"]
