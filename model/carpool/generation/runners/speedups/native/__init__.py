"""CPU kernels in C++, compiled for this machine at first load. All of it is optional."""
