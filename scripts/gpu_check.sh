#!/usr/bin/env bash
# Checks this checkout on a machine with an NVIDIA GPU. It needs no network.
#
#   scripts/gpu_check.sh OUTPUT_FOLDER [tests] [mpi] [checksums] [conformance] [sanitizer] [benchmarks] [models] [opencl]
#
# With no stage named, all run. Each writes OUTPUT_FOLDER/STAGE.log, and summary.txt lists the outcomes.
# The checkout is installed into a temporary folder, so the Python environment stays as it is.
#
#   PYTHON         an interpreter with setuptools, NumPy, ml_dtypes, CuPy, pytest, pytest-xdist and hypothesis;
#                  the tests compare with CuPy's own operations, so they need cuBLAS and the toolkit's headers,
#                  the mpi stage also needs mpi4py and an mpiexec, the opencl stage PyOpenCL, and the models stage
#                  PyTorch and JAX built for CUDA
#   STAGE_SECONDS  the time limit of each stage (600)
#   WORKERS        the number of test processes (the cores, up to 8)
set -uo pipefail

all_stages=(tests mpi checksums conformance sanitizer benchmarks models opencl)
usage() {
    echo "usage: $0 OUTPUT_FOLDER [STAGE...], where a stage is one of: ${all_stages[*]}" >&2
    exit 2
}
(($#)) || usage
stages=("${@:2}")
((${#stages[@]})) || stages=("${all_stages[@]}")
for stage in "${stages[@]}"; do
    [[ " ${all_stages[*]} " == *" $stage "* ]] || usage
done

mkdir -p -- "$1" && output=$(cd -- "$1" && pwd) && scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
python=$(command -v "${PYTHON:-python3}") || { echo "${PYTHON:-python3} is not found" >&2; exit 2; }
[[ $python == /* ]] || python=$PWD/$python
cd -- "$(dirname -- "$0")/.." || exit 2

seconds=${STAGE_SECONDS:-600}
workers=${WORKERS:-$(($(nproc) < 8 ? $(nproc) : 8))}
export PYTHONPATH=$scratch/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 TERCET_TEST_CUDA=real
failed=0
: >"$output/summary.txt"

note() {
    printf '%-24s %s\n' "$1" "$2" | tee -a "$output/summary.txt"
}

begin() {
    log=$output/$1.log
    deadline=$((SECONDS + seconds))
    : >"$log"
}

# step NAME COMMAND...: runs the command within what is left of the stage's time.
step() {
    local name=$1 started=$SECONDS status=124
    shift
    echo "== $*" >>"$log"
    if ((deadline > SECONDS)); then
        timeout --kill-after=10 $((deadline - SECONDS)) "$@" >>"$log" 2>&1
        status=$?
    fi
    case $status in
    0) note "$name" "passed in $((SECONDS - started)) s"; return 0 ;;
    124) note "$name" "FAILED: out of time after $((SECONDS - started)) s" ;;
    *) note "$name" "FAILED with status $status after $((SECONDS - started)) s" ;;
    esac
    tail -n 25 "$log"
    failed=1
    return 1
}

finish() {
    printf '\nSummary; the logs are in %s\n' "$output"
    cat "$output/summary.txt"
    exit "$failed"
}

# run_tests NAME BACK_END [ARGUMENT...]: the tests whose name or device mentions the back end, which must not be missing.
# The slow ones are among them.
run_tests() {
    step "$1" env TERCET_REQUIRE="$2,cupy,nvrtc${also_required:-}" "$python" -m pytest -n "$workers" -k "$2" -m "" \
        -ra --tb=short --durations=10 -p no:cacheprovider -p no:benchmark "${@:3}"
}

# can_import STAGE MODULE: notes the stage as skipped if not.
can_import() {
    "$python" -c "import $2" >>"$log" 2>&1 && return
    note "$1" "skipped: $2 cannot be imported"
    return 1
}

stage_tests() {
    run_tests tests cuda --ignore tests/mpi
}

stage_mpi() {
    can_import mpi mpi4py || return
    also_required=,mpi4py,mpiexec run_tests mpi cuda tests/mpi
}

stage_checksums() {
    # Only an exact device is held to the checksums.
    step "exact device" "$python" -c "import tercet; assert tercet.get_device('cuda').info.exact" || return
    step checksums "$python" -m tercet demo --device cuda
}

stage_conformance() {
    # The quick form first, so that there is a table even if the full one runs out of time.
    step conformance "$python" -m tercet conformance --device cuda
    step "conformance --full" "$python" -m tercet conformance --device cuda --full
}

stage_sanitizer() {
    local tool PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
    for tool in memcheck racecheck initcheck synccheck; do
        # The padding keeps an overrun from landing in the next allocation.
        local options=(--tool "$tool" --error-exitcode 1)
        [[ $tool == memcheck ]] && options+=(--padding 4096)
        step "sanitizer $tool" compute-sanitizer "${options[@]}" "$python" -m scripts.sanitizer_workload
    done
}

stage_benchmarks() {
    step benchmarks "$python" -m benchmarks --device cuda adam precision pytorch rows matrix functions loops \
        reproducible checkpoint scale mpi
}

# Users' models, beside JAX and torch.compile with CUDA graphs, which takes most of the time.
stage_models() {
    local suite
    for suite in steps inference training first; do
        step "models $suite" "$python" -m benchmarks --device cuda --rounds 5 "$suite"
    done
}

stage_opencl() {
    can_import opencl pyopencl || return
    # Containers often have NVIDIA's OpenCL driver without the file that registers it.
    if [[ -z ${OCL_ICD_VENDORS:-} ]] && ! grep -qis nvidia /etc/OpenCL/vendors/*.icd; then
        mkdir -p "$scratch/vendors" && echo libnvidia-opencl.so.1 >"$scratch/vendors/nvidia.icd"
        local -x OCL_ICD_VENDORS=$scratch/vendors
    fi
    step "opencl device" "$python" -c \
        "import tercet; print(found := repr(tercet.get_device('opencl:0'))); assert 'NVIDIA' in found" || return
    run_tests "opencl tests" opencl-gpu
    step "opencl checksums" "$python" -m tercet demo --device opencl:0
    step "opencl conformance" "$python" -m tercet conformance --device opencl:0
    step "opencl benchmarks" "$python" -m benchmarks --device opencl:0
}

begin setup
nvidia-smi >>"$log" 2>&1
# From a copy, because a build folder left in the checkout would bring deleted files back.
mkdir "$scratch/source" && tar -c --exclude='./.*' --exclude=./build --exclude='*.egg-info' . | tar -xC "$scratch/source"
step install "$python" -m pip install --no-build-isolation --no-deps --no-index --target "$scratch/site" \
    "$scratch/source" || finish
step device "$python" -c "import tercet; print(tercet.__file__, repr(tercet.get_device('cuda')))" || finish
for stage in "${stages[@]}"; do
    begin "$stage"
    "stage_$stage"
done
finish
