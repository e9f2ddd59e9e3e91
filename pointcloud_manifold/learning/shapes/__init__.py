"""The steps of a shape study: sampling specimens, finding their template, and its components."""
