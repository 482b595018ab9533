"""Takes a plan, runs the model and samples tokens."""
