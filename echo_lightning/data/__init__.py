"""The data pipeline, from a dataset directory to batches.

Each dataset lists `Study` records. Validation, sampling and loading are common to all datasets.
"""
