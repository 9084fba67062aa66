#!/usr/bin/env bash
# Installs the last commit as users would, outside the checkout, and uses each install.
#
#   newest   binder/environment.yml and postBuild: the newest torch, transformers and Jupyter
#   oldest   from a git URL, on the oldest Python and torch, with each dependency at its lower bound
#   colab    beside Colab's packages, of which the install must change none
#   wheel    from a wheel, run with no network, charts included
#   between  not run by default: the other Pythons, with versions between the oldest and the newest
#
# It needs micromamba, and for `wheel` a Linux that lets this user make a network namespace.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
dev_python=$(command -v python)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export NBLAUNCH_HOME=$work/home TMPDIR=$work
export PIP_COMPILE=false  # it is most of pip's time, and the tests import few of those files

git clone --quiet "$root" "$work/clone"
mkdir "$work/outside"
cp -r "$work"/clone/{README.md,notebooks,scripts,tests,pyproject.toml} "$work/outside"
cd "$work/outside"

quickstart=(scripts/run_notebook.py notebooks/quickstart.ipynb)
conda_env() { micromamba create --yes --quiet --prefix "$work/$1" -c conda-forge "${@:2}" pip; }

# The README's example, the doctor's jobs, the magics, and all that differs between versions.
core_tests() {
    "$1" -m pip install --quiet pytest pytest-timeout pytest-xdist hypothesis nbconvert
    "$1" -m pytest -q -n 2 -k "not notebook_launcher and not papermill and not deepspeed" \
        tests/test_{versions,imports}.py tests/{notebook,compat} tests/views/test_viewer.py \
        tests/{training/test_scheduler,integrations/test_transformers,system/test_text}.py \
        tests/integrations/test_plain_loops.py::test_options_reach_the_cells_variables \
        tests/integrations/test_plain_loops.py::test_a_loop_that_prints_nothing_is_observed_and_has_progress \
        tests/integrations/test_trainer.py::test_the_logs_are_exact_and_have_the_rate_that_was_used \
        "tests/test_docs.py::test_a_pages_python_runs_in_one_kernel_and_its_jobs_succeed[README.md]" \
        tests/selftest/test_doctor.py::test_every_check_passes_on_cpus_and_leaves_nothing \
        tests/client/test_provenance.py::test_a_late_import_or_read_gets_the_file_of_the_launch_under_its_own_path \
        tests/client/test_launching.py::test_a_job_listens_on_loopback_only "${@:2}"
}

newest() {
    micromamba create --yes --quiet --prefix "$work/newest" --file "$work/clone/binder/environment.yml"
    (cd "$work/clone" && micromamba run --prefix "$work/newest" bash binder/postBuild)
    "$work/newest/bin/python" "${quickstart[@]}"
    core_tests "$work/newest/bin/python"
}

oldest() {
    conda_env oldest python=3.10 "pytorch=2.4=cpu*"
    grep -oE '"[a-z0-9-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' |
        grep -v '^hatchling' >"$work/bounds.txt"
    "$work/oldest/bin/python" -m pip install --quiet --constraint "$work/bounds.txt" \
        "nblaunch[demo,transformers] @ git+file://$work/clone"
    "$work/oldest/bin/python" "${quickstart[@]}"
    core_tests "$work/oldest/bin/python"
}

colab() {
    local python=$work/colab/bin/python pins=scripts/colab-constraints.txt
    conda_env colab python=3.13 "pytorch<=2.11=cpu*"
    "$python" -m pip install --quiet --requirement "$pins"
    "$python" -m pip list --format freeze >"$work/before.txt"
    "$python" -m pip install --quiet "$work/clone[transformers]"
    if "$python" -m pip list --format freeze | grep -vxFf - "$work/before.txt"; then
        echo "Installing nblaunch has changed those packages." >&2
        return 1
    fi
    "$python" -m pip install --quiet --constraint "$pins" playwright scikit-learn
    PIP_CONSTRAINT=$pins core_tests "$python" tests/views/test_{browser*,colab,panel}.py \
        "tests/test_notebooks.py::test_a_notebook_runs_and_leaves_no_job_running[09-colab-and-kaggle]"
}

between() {
    local python torch transformers accelerate
    while read -r python torch transformers accelerate; do
        conda_env "$torch" "python=$python" "pytorch=$torch=cpu*"
        "$work/$torch/bin/python" -m pip install --quiet "$work/clone" ipykernel \
            "transformers==$transformers.*" "accelerate==$accelerate.*"
        core_tests "$work/$torch/bin/python" </dev/null
    done <<END
3.11 2.6 4.52 1.7
3.12 2.8 4.57 1.10
3.14 2.10 5.0 1.12
END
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

(($#)) || set -- newest oldest colab wheel  # .ci/run names them too
for check; do
    echo "== $check"
    "$check"
done
