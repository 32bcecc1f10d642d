"""Find near-duplicates among MinHash signatures: bands propose, and signatures confirm."""
