"""Runs atheris on one of our parsers. Further arguments go to libFuzzer.

python tests/endurance/fuzz.py TARGET FOLDER [-max_total_time=60]

FOLDER keeps the corpus between runs, and any input that fails.
"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["stockade", "h11", "wsproto", "python_multipart"]):
    from fuzz_targets import TARGETS


def main():
    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTARGET is one of: {', '.join(TARGETS)}")
    program, name, folder, *options = sys.argv
    check, seeds = TARGETS[name]
    corpus = Path(folder, name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    usual = ["-max_total_time=60", "-max_len=2048", "-timeout=20", "-seed=1", f"-artifact_prefix={corpus}-"]
    atheris.Setup([program, *usual, *options, str(corpus)], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
