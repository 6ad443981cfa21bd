"""What outlives a process: the database, the files by content hash, the registry and the executables."""
