"""Everything that runs on the user's side: the command, the local hosts, the benchmark."""
