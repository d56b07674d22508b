#!/usr/bin/env bash
# Installs other platforms on this Debian 12 machine with x86-64, and checks Tercet on each.
#
#   scripts/check_platforms.sh [--short | --install] [nvrtc] [intel] [arm] [windows] [old-torch]
#
# With no name it takes all. --short is what CI runs, and --install stops before the checks. It needs micromamba, and
# root for the Debian packages that are missing. Everything else goes into .venv-platforms, which takes about 4 GB.
set -euo pipefail
cd "$(dirname "$0")/.."

all=(nvrtc intel arm windows old-torch) form=full names=()
for word in "$@"; do
    if [[ $word =~ ^--(short|install)$ ]]; then
        form=${word#--}
    elif [[ " ${all[*]} " == *" $word "* ]]; then
        names+=("$word")
    else
        echo "$0: got '$word', expected --short, --install or any of: ${all[*]}" >&2
        exit 2
    fi
done
[[ ${#names[@]} -gt 0 ]] || names=("${all[@]}")
command -v micromamba >/dev/null || { echo "$0: it needs micromamba on the PATH" >&2; exit 1; }

folder=$PWD/.venv-platforms python=$PWD/.venv/bin/python
unset PYTHONPATH PYTHONDONTWRITEBYTECODE CC TERCET_DEVICE TERCET_REQUIRE
export WINEPREFIX=$folder/windows/prefix WINEDEBUG=-all
pytest=(-m pytest -q -p no:cacheprovider)

apt_install() {
    dpkg -s "$@" >/dev/null 2>&1 || { apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends -o Dpkg::Use-Pty=0 "$@" >/dev/null; }
}
conda_install() { micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@" >/dev/null; }
pip_install() { "$python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts "$@"; }
# For a Python that cannot run pip here: the folder of its packages, their platform, and the packages.
pip_install_for() { pip_install --no-compile --only-binary :all: --python-version 3.11 --target "$1" --platform "${@:2}"; }

# One check, with a time limit in minutes. A failure is noted, and the other checks still run.
failures=()
check() {
    local start=$SECONDS verdict=passed
    echo "== $1"
    # Wine cannot use every kind of standard stream, but it can use pipes.
    timeout --kill-after 10 "$2m" env "${@:3}" </dev/null 2>&1 | cat || { verdict=FAILED && failures+=("$1"); }
    echo "== $1: $verdict in $((SECONDS - start)) s"
}

install_nvrtc() {
    apt_install g++
    "$python" -m venv --without-pip "$1"
    # NVRTC 13 comes too, as it does with PyTorch, since CuPy must not take it in place of its own.
    "$python" -m pip --python "$1/bin/python" install --quiet --disable-pip-version-check \
        'cupy-cuda12x>=14' 'nvidia-cuda-nvrtc-cu12==12.9.*' 'nvidia-cuda-nvrtc==13.*' ml_dtypes pytest hypothesis
}
check_nvrtc() {
    local tests=("${pytest[@]}" tests/devices/test_cuda_kernels.py)
    if [[ $form == short ]]; then
        # The tests themselves compile every kernel under NVRTC 13.
        check "NVRTC 12.9" 5 TERCET_REQUIRE=cuda,nvrtc,sm_70 "$1/bin/python" "${tests[@]}" \
            -k 'in_registers and sm_70 or own_release'
    else
        check "NVRTC 12.9" 15 TERCET_REQUIRE=cuda,nvrtc,sm_61,sm_70 "$1/bin/python" "${tests[@]}" \
            tests/devices/test_cuda_signatures.py -k 'nvrtc or signatures'
        check "NVRTC 13" 15 TERCET_REQUIRE=cuda,nvrtc "$python" "${tests[@]}" -k nvrtc
    fi
}

install_intel() { conda_install "$1" intel-opencl-rt; }
check_intel() {
    local runtime=(OCL_ICD_VENDORS="$1/etc/OpenCL/vendors" LD_LIBRARY_PATH="$1/lib" "$python")
    check "Intel's OpenCL: checksums" 5 "${runtime[@]}" scripts/platforms/checksums.py opencl "Intel(R) OpenCL"
    if [[ $form == short ]]; then
        check "Intel's OpenCL: protocol" 3 "${runtime[@]}" -m tercet conformance --device opencl --only protocol/
    else
        check "Intel's OpenCL: conformance" 10 "${runtime[@]}" -m tercet conformance --device opencl
    fi
}

install_arm() {
    apt_install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    conda_install "$1" --platform linux-aarch64 python=3.11
    pip_install_for "$1/lib/python3.11/site-packages" manylinux_2_28_aarch64 numpy ml_dtypes
}
check_arm() {
    local arm=(CC="aarch64-linux-gnu-gcc -mcpu=neoverse-n1" qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu)
    check "Arm: checksums" 6 "${arm[@]}" "$1/bin/python" scripts/platforms/checksums.py cpu linux-aarch64
    [[ $form == short ]] || check "Arm: conformance" 30 "${arm[@]}" "$1/bin/python" -m tercet conformance --device cpu
}

# Makes a Windows program at this path, which runs a cross-compiler's command outside Wine.
bridge() {
    mkdir -p "$(dirname "$1")"
    x86_64-w64-mingw32-gcc -o "$1" -DCOMMAND="$(printf '"%s",' "${@:2}")" scripts/platforms/wine_compiler.c
}
install_windows() {
    apt_install wine wine64 gcc-mingw-w64-x86-64-win32 clang lld dataset-fashion-mnist
    # This MinGW is old, but unlike the others it runs inside Wine, and so meets Windows' paths.
    conda_install "$1/python" --platform win-64 python=3.11 m2w64-gcc
    # Later releases of NumPy call functions that Wine 8 lacks.
    pip_install_for "$1/python/Lib/site-packages" win_amd64 'numpy==2.1.*' ml_dtypes pytest hypothesis colorama
    bridge "$1/gcc/gcc.exe" x86_64-w64-mingw32-gcc
    # As LLVM ships it: for Microsoft's target, with lld beside it, and with no headers or libraries of Windows.
    bridge "$1/clang/clang.exe" clang --target=x86_64-pc-windows-msvc
    touch "$1/clang/lld-link.exe"
    bridge "$1/zig/cc.exe" "$1/zig/ziglang/zig" cc -target x86_64-windows-gnu
    wineboot --init >/dev/null 2>&1
}
check_windows() {
    local wine=(PYTHONPATH="Z:$PYTHONPATH" wine "$1/python/python.exe") native=$1/python/Library/mingw-w64/bin
    local checksums=("${wine[@]}" scripts/platforms/checksums.py cpu win-amd64) compiler
    check "Windows: gcc" 5 WINEPATH="Z:$1/gcc" "${checksums[@]}" "by gcc"
    check "Windows: tests" 5 WINEPATH="Z:$native" TERCET_REQUIRE=cpu "${wine[@]}" "${pytest[@]}" \
        tests/devices/test_{windows,software_fma,signal_handlers}.py tests/formats/test_{open_files,temporaries}.py
    check "Windows: clang" 5 WINEPATH="Z:$1/clang" "${checksums[@]}" "by clang"
    if [[ $form == full ]]; then
        [[ -d $1/zig/ziglang ]] || pip_install --no-compile --target "$1/zig" ziglang
        check "Windows: zig" 10 WINEPATH="Z:$1/zig" "${checksums[@]}" "by cc"
        check "Windows: native gcc" 10 WINEPATH="Z:$native" "${checksums[@]}" "by cc"
        check "Windows: no FMA" 10 WINEPATH="Z:$1/gcc" CC="gcc -march=x86-64" "${checksums[@]}" "x86-64"
        check "Windows: conformance, no FMA" 10 WINEPATH="Z:$1/clang" CC="clang -march=x86-64" "${wine[@]}" \
            -m tercet conformance --device cpu --only products/
        check "Windows: Fashion-MNIST" 10 WINEPATH="Z:$1/gcc" "${wine[@]}" examples/numpy_mlp.py \
            Z:/usr/share/datasets/fashion-mnist --device cpu
        for compiler in gcc clang; do
            check "Windows: conformance, $compiler" 15 WINEPATH="Z:$1/$compiler" "${wine[@]}" \
                -m tercet conformance --device cpu
        done
    fi
}

install_old-torch() {
    conda_install "$1" python=3.11 'pytorch=2.4.*=cpu_generic*' numpy
    "$python" -m pip --python "$1/bin/python" install --quiet --disable-pip-version-check --root-user-action ignore \
        ml_dtypes pytest hypothesis safetensors expecttest
}
check_old-torch() {
    # Left out by name are tests that ask PyTorch itself for later features: versioned DLPack and named parameters.
    local chosen=(-k '(torch or tensor or backward) and not (cuda or torch_both_ways or with_torchs_adam)')
    local files=(tests/optim/test_{foreign_arrays,steady_steps,borrowed_threads}.py tests/formats/test_models.py)
    if [[ $form == short ]]; then
        files+=(-m 'not slow' tests/optim/test_pytorch_{state,steps,options}.py)
    else
        files+=(tests/optim/test_pytorch_*.py tests/formats/test_checkpoint_format.py tests/matrix/test_exchange.py)
    fi
    check "PyTorch 2.4" 10 TERCET_REQUIRE=cpu,torch,expecttest "$1/bin/python" "${pytest[@]}" "${chosen[@]}" "${files[@]}"
}

make --silent setup
mkdir -p "$folder"
for name in "${names[@]}"; do
    # A changed recipe installs anew.
    recipe=$(declare -f "install_$name" bridge && cat scripts/platforms/wine_compiler.c)
    if [[ $recipe != "$(cat "$folder/$name.recipe" 2>/dev/null)" ]]; then
        echo "Installing $name"
        rm -rf "${folder:?}/$name"
        "install_$name" "$folder/$name"
        echo "$recipe" >"$folder/$name.recipe"
    fi
done
[[ $form != install ]] || exit 0

# Each Python imports one installed copy. It is built from a copy of the source, because building writes beside that.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/source"
git ls-files -z --cached --others --exclude-standard | tar --null --ignore-failed-read -T - -cf - |
    tar -C "$scratch/source" -xf -
pip_install --no-deps --no-build-isolation --target "$scratch/installed" "$scratch/source"
export PYTHONPATH=$scratch/installed

for name in "${names[@]}"; do
    "check_$name" "$folder/$name"
done
if [[ ${#failures[@]} -gt 0 ]]; then
    printf 'FAILED: %s\n' "${failures[@]}" >&2
    exit 1
fi
