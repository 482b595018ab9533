"""What the machine offers: devices, cores, memory, a cache folder and child processes."""
