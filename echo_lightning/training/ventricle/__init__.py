"""Code shared by the models that segment the left ventricle and measure EF from their masks."""
