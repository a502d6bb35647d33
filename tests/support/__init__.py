"""What the tests share: small models and data, a plain training loop, and real launches."""
