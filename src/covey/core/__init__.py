"""The contract between environments and trainers. It imports nothing else of covey."""
