"""Code that all models share: the base module, callbacks, optimizers and checkpoints."""
