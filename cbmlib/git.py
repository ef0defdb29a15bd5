"""What git has committed in a clone, which is what can be replaced without losing anything."""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path


def has_history(root: Path) -> bool:
    """Say whether `root` is a clone with a commit, and git is there to read it."""
    return bool(_git(root, "rev-parse", "--verify", "HEAD"))


def head(root: Path) -> str:
    """Name the commit that is checked out, with "-dirty" if files differ from it, or nothing."""
    return _git(root, "describe", "--always", "--dirty", "--exclude=*").decode().strip()


def committed(root: Path, name: str, commit: str = "HEAD") -> bytes:
    """Return the file `name` as it was committed, or no bytes if it was not."""
    return _git(root, "cat-file", "blob", f"{commit}:{name}")


def committed_versions(root: Path, name: str) -> Iterator[bytes]:
    """Yield each version of the file `name` that was ever committed, the newest first."""
    for commit in _git(root, "rev-list", "HEAD", "--", name).decode().split():
        yield committed(root, name, commit)


def _git(root: Path, *arguments: str) -> bytes:
    """Return what the git command prints, or no bytes if it fails."""
    if not shutil.which("git") or not (root / ".git").exists():
        return b""
    process = subprocess.run(["git", *arguments], cwd=root, capture_output=True)
    return b"" if process.returncode else process.stdout
