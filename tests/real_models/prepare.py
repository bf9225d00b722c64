"""Install llama.cpp and make 8-bit SmolLM2 files for it. What is already there is kept.

Everything goes under TIERWISE_CACHE (default ~/.cache/tierwise). Needs micromamba.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from tests.real_models.llama import LLAMA, SERVER, get_model_path
from tests.support.programs import CACHE

SIZES = ("135M", "360M", "1.7B")
CONVERTER = Path(__file__).with_name("convert.py")
CONVERTER_REQUIREMENTS = ("gguf", "huggingface-hub")


def run_command(*command):
    completed = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if completed.returncode:
        sys.exit(
            f"{Path(command[0]).name} failed:\n{completed.stdout[-2000:]}{completed.stderr[-2000:]}"
        )


def install_llama():
    if not shutil.which("micromamba"):
        sys.exit("micromamba is needed to install llama.cpp, and is not on the PATH")
    run_command("micromamba", "create", "-y", "-p", LLAMA, "-c", "conda-forge", "llama.cpp=*=cpu*")


def build_models(sizes):
    # Inside the cache, so that a finished file arrives by rename and a partial one never does.
    with tempfile.TemporaryDirectory(dir=CACHE) as directory:
        scratch = Path(directory)
        venv.create(scratch / "venv", with_pip=True)
        python = scratch / "venv" / "bin" / "python"
        run_command(python, "-m", "pip", "install", "--no-compile", *CONVERTER_REQUIREMENTS)
        for size in sizes:
            exact, quantised = scratch / "exact.gguf", scratch / "quantised.gguf"
            run_command(python, CONVERTER, f"HuggingFaceTB/SmolLM2-{size}-Instruct", exact)
            run_command(SERVER.with_name("llama-quantize"), exact, quantised, "Q8_0")
            get_model_path(size).parent.mkdir(exist_ok=True)
            quantised.rename(get_model_path(size))


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.real_models.prepare", description=__doc__
    )
    parser.add_argument("sizes", nargs="*", default=SIZES[:2], help="default: 135M 360M")
    sizes = parser.parse_args().sizes
    if unknown := set(sizes) - set(SIZES):
        parser.error(f"no such size: {', '.join(unknown)}; choose from {', '.join(SIZES)}")
    CACHE.mkdir(parents=True, exist_ok=True)
    if not SERVER.exists():
        install_llama()
    if missing := [size for size in sizes if not get_model_path(size).exists()]:
        build_models(missing)
    print(SERVER, *map(get_model_path, sizes), sep="\n")


if __name__ == "__main__":
    main()
