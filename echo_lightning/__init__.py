"""Published ultrasound models on PyTorch Lightning."""

__version__ = "0.2.0"
