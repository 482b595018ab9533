"""The side that holds tensors: it takes a plan, runs the model and picks tokens."""
