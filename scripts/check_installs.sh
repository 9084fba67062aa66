#!/usr/bin/env bash
# Installs the last commit as users would, outside the checkout, and uses each install.
#
#   binder   binder/environment.yml and postBuild: the newest Python, ipykernel and torch
#   oldest   from a git URL, on the oldest Python, with each dependency at its lower bound
#   wheel    from a wheel, run with no network, charts included
#
# It needs micromamba, and for `wheel` a Linux that lets this user make a network namespace.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
dev_python=$(command -v python)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export NBLAUNCH_HOME=$work/home TMPDIR=$work

git clone --quiet "$root" "$work/clone"
mkdir "$work/outside"
cp -r "$work"/clone/{notebooks,scripts,tests,pyproject.toml} "$work/outside"
cd "$work/outside"

quickstart=(scripts/run_notebook.py notebooks/quickstart.ipynb)
core_tests() {
    "$1" -m pip install --quiet pytest pytest-timeout pytest-xdist hypothesis nbconvert
    "$1" -m pytest -q -n 2 -k "not cold and not notebook_launcher and not papermill" \
        tests/notebook tests/client/test_launching.py tests/views/test_showing.py
}

binder() {
    micromamba create --yes --quiet --prefix "$work/binder" --file "$work/clone/binder/environment.yml"
    (cd "$work/clone" && micromamba run --prefix "$work/binder" bash binder/postBuild)
    "$work/binder/bin/python" "${quickstart[@]}"
    core_tests "$work/binder/bin/python"
}

oldest() {
    micromamba create --yes --quiet --prefix "$work/oldest" -c conda-forge python=3.10 pytorch-cpu pip
    grep -oE '"[a-z0-9-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' |
        grep -v '^hatchling' >"$work/bounds.txt"
    "$work/oldest/bin/python" -m pip install --quiet --constraint "$work/bounds.txt" \
        "nblaunch[demo] @ git+file://$work/clone"
    "$work/oldest/bin/python" "${quickstart[@]}"
    core_tests "$work/oldest/bin/python"
}

wheel() {
    "$dev_python" -m build --outdir "$work/dist" "$work/clone" >/dev/null
    "$dev_python" -m venv "$work/wheel"
    bash scripts/install_torch.sh "$work/wheel/bin/python"
    "$work/wheel/bin/python" -m pip install --quiet "$(echo "$work"/dist/*.whl)[demo]" \
        notebook nbconvert playwright pytest pytest-timeout
    ls "$work"/wheel/lib/*/site-packages/nblaunch/{py.typed,views/static/*LICENSE*}
    offline() { unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"; }
    offline "$work/wheel/bin/python" "${quickstart[@]}"
    offline "$work/wheel/bin/python" -m pytest -q tests/views/test_browser.py -k watched
}

(($#)) || set -- binder oldest wheel
for check; do
    echo "== $check"
    "$check"
done
