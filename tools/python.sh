#!/bin/bash
# Prints the path of a Python that has PyTorch and the packages named. That is python3 if it has them
# all, and else .venv, which uses python3's packages and gets those that are missing.
set -euo pipefail
venv=$(cd "$(dirname "$0")/.." && pwd)/.venv

missing() {
  "$1" - torch "${@:2}" <<'PYTHON'
import sys
from importlib.metadata import distributions

print(*(name for name in sys.argv[1:] if not list(distributions(name=name))))
PYTHON
}

python=python3
[ -x "$venv/bin/python" ] && python=$venv/bin/python
packages=$(missing "$python" "$@")
if [ -n "$packages" ]; then
  if [ "$python" = python3 ]; then
    python=$venv/bin/python
    python3 -m venv "$venv" >&2
    # Unlike --system-site-packages, this also works when python3 is itself in an environment.
    python3 -c 'import site; print(*site.getsitepackages(), site.getusersitepackages(), sep="\n")' \
      >"$("$python" -c 'import site; print(site.getsitepackages()[0])')/inherited.pth"
  fi
  "$python" -m pip install -q $packages >&2
fi
command -v "$python"
