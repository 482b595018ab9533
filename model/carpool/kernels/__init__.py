"""The compute kernels. All are optional, and each has a plain torch counterpart."""
