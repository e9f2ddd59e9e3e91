"""Scores of codes, decoded clouds and segmentations. They can judge any model."""
