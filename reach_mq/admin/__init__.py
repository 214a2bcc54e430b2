"""What operators look at and change. The command line and the gateway both use it."""
