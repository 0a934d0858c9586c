"""The contract between environments and trainers. It imports only `covey.util`."""
