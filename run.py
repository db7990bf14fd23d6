"""Set up a private environment and run the demo or the tests. It needs only Python.

python run.py demo [options]
python run.py test [pytest options]
"""

import ctypes.util
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BIN_NAME = "Scripts" if os.name == "nt" else "bin"
ENVIRONMENT = ROOT / ".venv"
TOOLS = ROOT / ".tools"  # holds uv, which must exist before `ENVIRONMENT` does
BIN = ENVIRONMENT / BIN_NAME

# highdicom requires this codec but imports it only for JPEG-LS data. Its wheels lag behind Python.
OPTIONAL_CODEC = "pyjpegls"

# Debian's and Ubuntu's packages, by the library that each provides.
QT_PACKAGES = {
    "EGL": "libegl1",
    "GL": "libgl1",
    "GLX_mesa": "libgl1-mesa-dri",
    "dbus-1": "libdbus-1-3",
    "fontconfig": "libfontconfig1",
    "glib-2.0": "libglib2.0-0",
    "xkbcommon-x11": "libxkbcommon-x11-0",
    "xcb-cursor": "libxcb-cursor0",
    "xcb-icccm": "libxcb-icccm4",
    "xcb-keysyms": "libxcb-keysyms1",
    "xcb-shape": "libxcb-shape0",
}


def print_status(message: str) -> None:
    print(message, flush=True)


def run_command(*command: object) -> None:
    """Run `command`, and exit with its status if it fails."""
    if status := subprocess.call([str(part) for part in command], cwd=ROOT):
        sys.exit(status)


def try_command(*command: object) -> bool:
    """Run `command` without output, and return whether it succeeded."""
    return subprocess.run([str(part) for part in command], cwd=ROOT, capture_output=True).returncode == 0


def install_uv() -> Path:
    """Return the path of uv, which is installed into `TOOLS` on first use."""
    if not shutil.which("uv", path=TOOLS / BIN_NAME):
        print_status("Installing uv into .tools")
        venv.create(TOOLS, clear=True, symlinks=os.name != "nt", with_pip=True)
        run_command(TOOLS / BIN_NAME / "python", "-m", "pip", "install", "--quiet", "uv")
    return TOOLS / BIN_NAME / "uv"


def get_environment_version() -> str:
    """Return the Python version of `ENVIRONMENT`, such as "3.14", or "" if it has no interpreter."""
    if not shutil.which("python", path=BIN):
        return ""
    script = "import sysconfig; print(sysconfig.get_python_version())"
    return subprocess.run([BIN / "python", "-c", script], capture_output=True, text=True).stdout.strip()


def create_environment(uv: Path) -> bool:
    """Create `ENVIRONMENT` if necessary, and return whether it has the version in `.python-version`."""
    required_version = (ROOT / ".python-version").read_text().strip()
    if get_environment_version() == required_version:
        return True
    print_status(f"Creating .venv with Python {required_version}, which uv downloads if it is not installed")
    if try_command(uv, "venv", "--clear", "--python", required_version, ENVIRONMENT):
        return True
    running_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    print_status(
        f"Python {required_version} was not found and could not be downloaded. "
        f"Continuing with Python {running_version}, for which some libraries may need a compiler."
    )
    if get_environment_version() != running_version:
        run_command(uv, "venv", "--clear", "--python", sys.executable, ENVIRONMENT)
    return False


def install_python_packages(extra: str) -> None:
    """Install the project with `extra` into `ENVIRONMENT`, from wheels alone on the required Python."""
    uv = install_uv()
    install = [uv, "pip", "install", "--python", ENVIRONMENT]
    wheels_only = ["--only-binary", ":all:"]
    options = wheels_only if create_environment(uv) else []
    excludes_path = TOOLS / "excludes.txt"
    excludes_path.write_text(OPTIONAL_CODEC)
    print_status("Installing the libraries. The first run downloads several GB, and takes some minutes.")
    run_command(*install, *options, "--excludes", excludes_path, "--editable", f".[{extra}]")
    if not try_command(*install, *wheels_only, OPTIONAL_CODEC):
        print_status(f"Skipping {OPTIONAL_CODEC}, which has no wheel for this Python. See docs/files.md.")


def install_system_packages(needs_xvfb: bool) -> None:
    missing = [package for library, package in QT_PACKAGES.items() if not ctypes.util.find_library(library)]
    if needs_xvfb and not (shutil.which("xvfb-run") and shutil.which("xauth")):
        missing += ["xvfb", "xauth"]
    if missing and not shutil.which("apt-get"):
        print_status(f"Qt may need your system's equivalents of: {' '.join(missing)}")
    elif missing:
        print_status(f"Installing what Qt needs: {' '.join(missing)}")
        apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
        run_command(*apt, "update", "-qq")
        run_command(*apt, "install", "-y", "-qq", "--no-install-recommends", *missing)


def main() -> None:
    task, *options = sys.argv[1:] or [""]
    if task not in ("demo", "test"):
        sys.exit(__doc__)
    is_linux = sys.platform == "linux"
    install_python_packages("all" if task == "demo" else "test")
    if is_linux and (task == "test" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        install_system_packages(needs_xvfb=task == "test")
    if task == "demo":
        print_status("Starting the demo")
        run_command(BIN / "napari-deform", "demo", *options)
        return
    # Without cached bytecode, every process that a test starts would compile PyTorch's modules again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    run_command(BIN / "ruff", "check")
    run_command(BIN / "ruff", "format", "--check")
    run_command(BIN / "mypy", "--num-workers=2")
    run_command(BIN / "lint-imports")
    xvfb = ["xvfb-run", "-a", "-s", "-screen 0 1600x1000x24"] if is_linux else []
    run_command(*xvfb, BIN / "python", "-m", "pytest", "--numprocesses=2", "--dist=loadfile", *options)


if __name__ == "__main__":
    main()
