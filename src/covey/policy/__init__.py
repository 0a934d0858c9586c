"""From observations to actions: networks with their connectors, which agents each plays, and `Policy`."""
