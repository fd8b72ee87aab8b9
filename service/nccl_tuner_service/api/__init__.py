"""HTTP. Routes only translate between it and the core."""
