"""Put batches on the device ahead of the training loop."""
