"""The encoders and decoders of the two papers."""
