"""Storing less for the backward pass, by computing it again."""
