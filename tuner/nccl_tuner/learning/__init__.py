"""What is learned from measurements, and the policies that act on it. It needs numpy, so no job imports it."""
