"""`make gpu-check`. It needs only torch, transformers and Triton, so it uses unittest."""
