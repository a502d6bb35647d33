"""PUT's two stages: `codec` trains the P-VQVAE, and `completion` the transformer that fills holes with it."""
