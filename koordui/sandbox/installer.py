"""A script: ``installer.py SPEC PREFIX`` installs one conda-forge package with its dependencies."""

import asyncio
import os
import sys

import rattler


async def install(spec: str, prefix: str) -> None:
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install(*sys.argv[1:]))
    except Exception as error:  # rattler's errors share no narrower base.
        sys.exit(str(error))
    # Skip interpreter shutdown, which races with the threads of rattler's runtime.
    os._exit(0)
