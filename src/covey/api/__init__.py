"""The public functions. They join the simulator to the trainers, which never import each other."""
