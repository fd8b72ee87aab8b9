"""Clusters to learn on without GPUs: NCCL's cost model, fitted curves and measured tables."""
