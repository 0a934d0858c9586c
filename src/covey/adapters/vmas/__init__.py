"""The bridge: a VMAS scenario's own hooks, over covey's kernels. Importing it does not import `vmas`."""
