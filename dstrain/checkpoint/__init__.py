"""The checkpoint format, atomic saving, and the loading of weights."""
