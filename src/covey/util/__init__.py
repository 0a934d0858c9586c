"""What any program needs: files, options, seeds and the like. It knows nothing of envs."""
