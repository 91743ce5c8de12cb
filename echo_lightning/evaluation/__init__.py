"""Metrics, baselines, confidence intervals, plots and reports, computed from prediction rows."""
