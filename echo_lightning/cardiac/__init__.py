"""Cardiac geometry on NumPy arrays: contours, volumes, beats, calipers and wall motion."""
