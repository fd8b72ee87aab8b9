"""The database, which is the truth. Memory is only a cache of it."""
