"""Several processes: the group of a data-parallel run, child processes, and the ways to launch workers."""
