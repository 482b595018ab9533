"""CPU kernels in C++, compiled for this machine at the first load."""
