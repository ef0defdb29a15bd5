"""Compare what two commits compute on this machine, and list each result that moved.

Today's probes run against both commits' code. A result may differ between processors, so no hash
is committed.
"""

import argparse
import hashlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROBES = Path(__file__).with_name("probes.py")
SECTIONS = ("training", "defaults", "backbones", "answers", "measures", "commands", "studies")
Hashes = dict[str, str]  # by the name of a result


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.fingerprint", description=__doc__)
    parser.add_argument("before", nargs="?", default="HEAD", help="a commit; HEAD by default")
    parser.add_argument("after", nargs="?", help="a commit; the working tree by default")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    options = parser.parse_args()

    before = hashes_at(options.before, options.only)
    after = hashes_at(options.after, options.only) if options.after else probe(ROOT, options.only)
    differences = compare(before, after)
    for difference in differences:
        print(difference)
    print(f"{len(differences)} of {len(before | after)} results differ.")
    sys.exit(1 if differences else 0)


def compare(before: Hashes, after: Hashes) -> list[str]:
    """Describe each result that moved. One that failed counts too, even if it failed twice."""
    differences = []
    for name in before | after:
        old = before.get(name, "absent")
        new = after.get(name, "absent")
        if old != new or new.startswith("failed"):
            differences.append(f"{name}: {old} -> {new}")
    return differences


def hashes_at(commit: str, sections: list[str]) -> Hashes:
    """Probe a commit's library. The hashes are kept for as long as the probes stay the same."""
    tree = git("rev-parse", f"{commit}:cbmlib").decode().strip()
    version = hashlib.sha256(PROBES.read_bytes() + surroundings()).hexdigest()[:12]
    folder = Path(os.environ.get("CBMLIB_OUT", ROOT / "outputs"), "fingerprint")
    files = {section: folder / f"{tree}-{version}-{section}.json" for section in sections}
    if missing := [section for section, file in files.items() if not file.exists()]:
        with tempfile.TemporaryDirectory() as checkout:
            archive = git("archive", commit, "cbmlib")
            subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
            hashes = probe(Path(checkout), missing)
        folder.mkdir(parents=True, exist_ok=True)
        for section in missing:
            of_section = {name: hashes[name] for name in hashes if name.startswith(section)}
            files[section].write_text(json.dumps(of_section))
    stored = [json.loads(file.read_text()) for file in files.values()]
    return {name: value for hashes in stored for name, value in hashes.items()}


def probe(checkout: Path, sections: list[str]) -> Hashes:
    """Run the probes on the library in `checkout`, with one thread and an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        variables = {
            "PYTHONPATH": str(checkout),
            "CBMLIB_CACHE": f"{scratch}/cache",
            "CBMLIB_OUT": f"{scratch}/outputs",
            "CBMLIB_JOBS": "1",
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, "-P", str(PROBES), str(checkout), *sections]
        subprocess.run(command, cwd=scratch, env=os.environ | variables, check=True)
        return json.loads(Path(scratch, "hashes.json").read_text())


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout


def surroundings() -> bytes:
    """Name the machine and the installed packages, on which a hash depends too."""
    packages = sorted(f"{package.name} {package.version}" for package in metadata.distributions())
    return repr((platform.node(), sys.version, packages)).encode()


if __name__ == "__main__":
    main()
