"""The ways to run a task's rows: the model as it is, fixed-shape programs, or a pipeline."""
