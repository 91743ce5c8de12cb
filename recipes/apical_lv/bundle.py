"""Write the bundled segmenter: python -m recipes.apical_lv.bundle BEST_CHECKPOINT."""

import argparse
from typing import Any

from echo_lightning import weights
from echo_lightning.training import checkpoint

# A Lightning checkpoint's other entries are only for resuming, and some contain paths.
INFERENCE_KEYS = ("epoch", "global_step", "pytorch-lightning_version", "hyper_parameters")


def strip_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint with float16 weights, its license and no training state."""
    state_dict = {
        name: tensor.half() if tensor.is_floating_point() else tensor
        for name, tensor in content["state_dict"].items()
    }
    metadata = content[checkpoint.METADATA_KEY] | {"license": weights.APICAL_LV_LICENSE}
    stripped = {key: content[key] for key in INFERENCE_KEYS}
    return stripped | {"state_dict": state_dict, checkpoint.METADATA_KEY: metadata}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint_path", help="best.ckpt of a unet/apical-lv run")
    content = checkpoint.read_checkpoint(parser.parse_args().checkpoint_path)
    output_path = weights.CHECKPOINT_PATHS[weights.APICAL_LV]
    checkpoint.write_checkpoint(strip_checkpoint(content), output_path)


if __name__ == "__main__":
    main()
