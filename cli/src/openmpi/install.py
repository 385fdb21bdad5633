"""Installs conda-forge packages in STAGED, ready to be renamed to PREFIX.

Usage: install.py DOWNLOADS STAGED PREFIX SPEC...
"""

import asyncio
import os
import re
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve

SYSTEM_COMPILERS = {"C": "cc", "C++": "c++", "Fortran": "gfortran"}


def use_system_compilers(staged: Path) -> None:
    """The packaged compiler wrappers call conda's compilers, which are not installed."""
    for wrapper in (staged / "share/openmpi").glob("mpi*-wrapper-data.txt"):
        text = wrapper.read_text()
        language = re.search(r"(?m)^language=(.*)$", text)
        if language and not wrapper.is_symlink():
            wrapper.write_text(re.sub(r"(?m)^compiler=.*$", f"compiler={SYSTEM_COMPILERS[language[1]]}", text))


async def install_packages(downloads: Path, staged: Path, prefix: Path, specs: list[str]) -> None:
    gateway = Gateway(cache_dir=downloads / "index", show_progress=True)
    records = await solve(["conda-forge"], specs, gateway, virtual_packages=VirtualPackage.detect())
    print(f"{len(records)} packages, {sum(record.size or 0 for record in records) / 1e6:.0f} MB", flush=True)
    await install(records, staged, downloads / "packages", execute_link_scripts=False, alternative_target_prefix=prefix)
    use_system_compilers(staged)


def main() -> None:
    downloads, staged, prefix = map(Path, sys.argv[1:4])
    try:
        asyncio.run(install_packages(downloads, staged, prefix, sys.argv[4:]))
    except Exception as error:  # noqa: BLE001 (rattler's errors share no base class)
        sys.exit(str(error))
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)


if __name__ == "__main__":
    main()
