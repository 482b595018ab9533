"""Makes `model.model` resolve here for DJL, even where this folder is itself on `sys.path`."""
