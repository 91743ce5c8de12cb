"""HTML reports, and the figures that only they use."""
