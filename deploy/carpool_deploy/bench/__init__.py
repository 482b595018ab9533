"""`carpool bench`: the same workloads in process, beside transformers, and over HTTP."""
