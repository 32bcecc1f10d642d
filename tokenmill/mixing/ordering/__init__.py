"""Put the chosen documents in their order."""
