"""Writing to a disk that may fill up, from a process that may be killed."""
