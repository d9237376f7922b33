"""What a device does with one matrix product."""
