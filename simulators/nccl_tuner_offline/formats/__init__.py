"""Reads what people bring: measurements, traces of jobs, the service's log and exported tables."""
