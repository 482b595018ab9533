"""The two ways to run a tensor task: the model as it is, or programs of fixed shapes."""
