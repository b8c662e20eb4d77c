"""Move tensors between the host and a device with few copies and waits, and stage small ones."""
