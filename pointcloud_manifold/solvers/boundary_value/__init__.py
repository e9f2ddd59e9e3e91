"""Geodesics between two given points."""
