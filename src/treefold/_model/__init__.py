"""What the user holds: `autobatch`, its results, `collate` and the sampler."""
