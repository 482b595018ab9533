"""A small client for a local port or a SageMaker endpoint."""
