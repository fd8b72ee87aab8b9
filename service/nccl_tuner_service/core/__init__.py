"""What the service does, in terms of records and policies. Nothing here knows HTTP or SQL."""
