"""What has been measured for a workload, and what follows from it, whichever policy chose the actions."""
