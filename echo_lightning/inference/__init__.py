"""The steps of `analyze`: discover files, preprocess, predict, check quality, write results."""
