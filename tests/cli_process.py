"""Running the CLI in a new interpreter, to observe which modules it imports."""

import json
import subprocess
import sys

SCRIPT = """
import json, sys
from echo_lightning.cli import main
try:
    sys.exit(main(sys.argv[1:]))
finally:
    print(json.dumps(list(sys.modules)), file=sys.stderr)
"""
SLOW_PACKAGES = {"torch", "lightning", "timm", "scipy", "matplotlib", "sklearn", "cv2"}


def run_cli(*arguments: object) -> tuple[subprocess.CompletedProcess, set[str]]:
    """Run a command, and return its result and the names in `sys.modules` at its exit."""
    command = [sys.executable, "-c", SCRIPT, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    *error_lines, module_line = result.stderr.splitlines(keepends=True)
    result.stderr = "".join(error_lines)
    return result, set(json.loads(module_line))
