#!/usr/bin/env bash
# Tests a built wheel with the oldest or the newest libraries that setup.cfg allows.
#
#   scripts/check_versions.sh oldest|newest PYTHON [FOLDER [PYTEST_ARGUMENT...]]
#
# The environment is made in FOLDER, by default a temporary one that is removed. It needs a C compiler and PoCL.
# PyTorch and CuPy are left out, so their tests skip.
set -euo pipefail

if [[ $# -lt 2 || ! $1 =~ ^(oldest|newest)$ ]]; then
    echo "usage: $0 oldest|newest PYTHON [FOLDER [PYTEST_ARGUMENT...]]" >&2
    exit 2
fi
end=$1 python=$2 root=$(cd "$(dirname "$0")/.." && pwd)
if [[ $# -ge 3 ]]; then
    mkdir -p "$3"
    folder=$(cd "$3" && pwd)
else
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
fi
shift $(($# < 3 ? $# : 3))
unset PYTHONPATH

"$python" -m venv "$folder/venv"
export PATH=$folder/venv/bin:$PATH

# From a copy, because building writes beside the source.
project=$(mktemp -d "$folder/project.XXXXXX")
git -C "$root" ls-files -z | tar -C "$root" --null -T - -cf - | tar -C "$project" -xf -
cd "$project"
pip=(python -m pip --quiet --disable-pip-version-check)
"${pip[@]}" wheel --no-deps --wheel-dir dist .

libraries=(numpy ml_dtypes pyopencl mpi4py)
if [[ $end == oldest ]]; then
    for place in "${!libraries[@]}"; do
        libraries[place]+="==$(sed -nE "s/^ +${libraries[place]}>=([0-9.]+)$/\1/p" setup.cfg)"
    done
fi
"${pip[@]}" install --upgrade "${libraries[@]}" hypothesis mpich pytest safetensors dist/tercet-*.whl
# pip keeps a wheel of the same version from an earlier run.
"${pip[@]}" install --force-reinstall --no-deps dist/tercet-*.whl
python --version
python -m pip freeze | grep -iE '^(numpy|ml.dtypes|pyopencl|mpi4py|mpich)=='

export TERCET_REQUIRE=cpu,numpy,pocl,pyopencl,mpi4py,mpiexec
if [[ $# -gt 0 ]]; then
    python -m pytest -q "$@"
    exit
fi

status=0
check() {
    echo "+ $*"
    "$@" || status=1
}
for device in cpu numpy; do
    check tercet demo --device $device
done
check tercet conformance --device cpu --device numpy
check tercet conformance --device opencl --only protocol/
check python -m pytest -q -k 'not (pocl or rusticl or cuda or torch or finetune)' \
    tests/project/test_{docs,public_surface}.py tests/cli/test_{convert,inspect,main,predict,resume}.py \
    tests/formats/test_{models,npz,released_files}.py tests/matrix/test_exchange.py tests/train/test_session.py \
    tests/optim/test_{foreign_arrays,steady_steps}.py tests/mpi/test_optimizers.py
check python -m pytest -q -k 'pocl and not gpu and not torch' tests/matrix/test_exchange.py tests/devices/test_protocol.py
exit $status
