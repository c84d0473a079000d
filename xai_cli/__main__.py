"""The `xai` program."""

import gc
import sys

from xai_cli.cli import app


def main() -> None:
    # Full collections walk all that torch's import made, again and again, and once more at exit.
    gc.set_threshold(2000, 10, 1000)
    try:
        app(prog_name="xai")
    finally:
        if "triton" not in sys.modules:  # timm brings it in, and at exit it lists what was frozen as leaks
            gc.freeze()


if __name__ == "__main__":
    main()
