"""The flags and configs of other trainers."""
