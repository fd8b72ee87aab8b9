"""Clusters to learn on without GPUs: a latency model, measured tables, and a job that runs on them."""
