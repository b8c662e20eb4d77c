"""Execute a plan on a device, inside ordinary autograd."""
