"""Networks, layers and losses that several papers use. Nothing here depends on Lightning."""
