"""`specfleet ARGUMENTS`, started in two steps: `python on_cue.py ARGUMENTS`.

It does the slow imports, prints a line, and runs the command once it has read one. So a fleet that
waits for it does not write many thousand tokens meanwhile. The cue `later` makes a worker one of a
release with other numerics. At its exit it prints the file of each of our modules that it loaded.
"""

import atexit
import runpy
import sys
from importlib import import_module

_PACKAGES = ("common", "orchestrator", "workers")  # as the first release named them
_TOKENIZER = ["transformers.models.auto.tokenization_auto", "llguidance"]
_MODEL = [*_TOKENIZER, "transformers.models.llama.modeling_llama"]
_SLOW_IMPORTS = {
    "gateway": ["fastapi", "uvicorn"],
    "orchestrator": _TOKENIZER,
    "draft": _MODEL,
    "target": _MODEL,
}


def print_our_files():
    for name, module in list(sys.modules.items()):
        if name.startswith("specfleet") or name.partition(".")[0] in _PACKAGES:
            print(module.__file__)


if __name__ == "__main__":
    if sys.argv[1] == "orchestrator":
        sys.modules["torch"] = None  # as it would itself, or transformers imports that
    for name in ("specfleet.cli", *_SLOW_IMPORTS[sys.argv[1]]):
        import_module(name)
    print("imported", flush=True)
    if input() == "later":
        import_module("specfleet_workers.service").NUMERICS += 1
    atexit.register(print_our_files)
    runpy.run_module("specfleet", run_name="__main__")
