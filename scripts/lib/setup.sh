# shellcheck shell=bash
# What the scripts share: each `need_…` installs one thing if it is missing, and says so on stderr.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
TOOLS=${WARPWEFT_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/warpweft/tools}
TARGET=${CARGO_TARGET_DIR:-$ROOT/target}
[[ $TOOLS == /* ]] || TOOLS=$PWD/$TOOLS
[[ $TARGET == /* ]] || TARGET=$PWD/$TARGET
export CARGO_TARGET_DIR=$TARGET
# shellcheck disable=SC2034 # The callers use it.
WASM=wasm32-unknown-unknown
# conda-forge has no standard libraries of other targets for Rust 1.95.
CONDA_RUST=1.96.0

say() { printf '%s\n' "$*" >&2; }

fail() {
    say "error: $*"
    exit 1
}

have() { command -v "$1" >/dev/null; }

# check COMMAND...: runs it, and goes on if it fails.
failed=()
check() {
    say "== $*"
    "$@" || failed+=("$*")
}

report_failures() { ((${#failed[@]} == 0)) || fail "these checks failed:$(printf '\n  %s' "${failed[@]}")"; }

# Installers get neither stdin nor stdout, which carry the prompt and the reply.
aside() { "$@" </dev/null >&2; }

# apt_install PACKAGE...
apt_install() {
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    have apt-get || fail "install these with your system's package manager, then try again: $*"
    if ((EUID != 0)); then
        have sudo || fail "run this as root, then try again: apt-get install $*"
        as_root=(sudo "${as_root[@]}")
    fi
    say "Installing with apt: $*"
    aside "${as_root[@]}" apt-get update -qq
    aside "${as_root[@]}" apt-get install -qq --no-install-recommends "$@"
}

# conda_install FOLDER PACKAGE...: makes $TOOLS/FOLDER, unless it has these packages.
conda_install() {
    local prefix=$TOOLS/$1 package
    shift
    for package; do
        # `name=1.2` is recorded as `name-1.2-BUILD.json`.
        compgen -G "$prefix/conda-meta/${package/=/-}-*.json" >/dev/null && continue
        say "Installing with micromamba, in $prefix: $*"
        aside micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
        return
    done
}

# need_program PROGRAM APT_PACKAGE
need_program() { have "$1" || apt_install "$2"; }

# build_with CARGO_COMMAND...: Cargo itself refuses a Rust that is too old.
build_with() {
    have cargo || fail "Rust is not installed; get it with rustup"
    need_program cc build-essential
    aside cargo "$@" --locked --manifest-path "$ROOT/Cargo.toml"
}

# need_targets TARGET...: sets `cross_cargo` to a command that has their standard libraries, and `cross_target` to the
# folder that it builds in.
# shellcheck disable=SC2034 # The callers use them.
need_targets() {
    local target missing=()
    have cargo || fail "Rust is not installed; get it with rustup"
    cross_cargo=(cargo)
    cross_target=$TARGET
    for target; do
        [[ -d $(rustc --print target-libdir --target "$target") ]] || missing+=("$target")
    done
    ((${#missing[@]})) || return 0
    if have rustup && [[ ! -d $TOOLS/rust ]]; then
        say "Installing with rustup: ${missing[*]}"
        aside rustup target add "${missing[@]}" && return
    fi
    have micromamba || fail "install Rust's standard library for ${missing[*]}"
    local packages=("rust=$CONDA_RUST")
    for target; do packages+=("rust-std-$target=$CONDA_RUST"); done
    conda_install rust "${packages[@]}"
    cross_target=$TARGET/cross
    cross_cargo=(env "PATH=$TOOLS/rust/bin:$PATH" "CARGO_TARGET_DIR=$cross_target" cargo)
}

# What the `mpi` feature needs to build, and `mpirun`.
need_mpi() {
    have mpicc && have mpirun && [[ $(PATH=$PATH:/sbin:/usr/sbin ldconfig -p) == *libclang* ]] && return
    apt_install libopenmpi-dev openmpi-bin libclang-dev
}

# For the desktop app's test of Devanagari, Tamil and Chinese text.
need_fonts() {
    local language
    for language in hi ta zh; do
        [[ -n $(fc-list ":lang=$language" 2>/dev/null) ]] && continue
        apt_install fontconfig fonts-noto-core fonts-noto-cjk
        return
    done
}

# Every test is built with the same features, since another set would compile wgpu a second time.
TEST_FEATURES=(--features "desktop,mpi")

build_program() {
    build_with build --release --bin warpweft
    WARPWEFT=$TARGET/release/warpweft
}

# This builds the programs too.
build_tests() {
    need_mpi
    build_with test --no-run "${TEST_FEATURES[@]}"
    WARPWEFT=$TARGET/debug/warpweft
}

cargo_test() { cargo test --locked "${TEST_FEATURES[@]}" "$@"; }

have_adapter() { "$WARPWEFT" devices &>/dev/null; }

have_gpu() { [[ $("$WARPWEFT" devices --json 2>/dev/null) == *'"software":false'* ]]; }

# On Linux with no GPU, provides Mesa's lavapipe, unless the caller chose a driver. Call it once the programs are built.
need_adapter() {
    [[ $(uname) == Linux ]] || return 0
    have_adapter || need_vulkan_loader
    have_gpu && return
    [[ ${VK_DRIVER_FILES:-}${VK_ICD_FILENAMES:-} ]] && have_adapter && return

    say "No GPU was found, so a software driver (lavapipe) stands in. It runs on the CPU and is slow."
    if have micromamba; then
        # Even if the system has one: most distributions' lack cooperative matrices, so those kernels would go untested.
        conda_install mesa mesa-lavapipe
        VK_DRIVER_FILES=$TOOLS/mesa/share/vulkan/icd.d/lvp_icd.$(uname -m).json
        export VK_DRIVER_FILES
    elif ! have_adapter; then
        apt_install mesa-vulkan-drivers
    fi
    have_adapter || fail "lavapipe is installed but gives no adapter; check the VK_* and WGPU_* variables"
}

need_vulkan_loader() {
    [[ $(PATH=$PATH:/sbin:/usr/sbin ldconfig -p) == *libvulkan.so.1* ]] && return
    if have micromamba; then
        conda_install vulkan-loader libvulkan-loader
        # On its own, so that the libraries beside it do not shadow the system's.
        mkdir -p "$TOOLS/lib"
        ln -sf "$TOOLS/vulkan-loader/lib/libvulkan.so.1" "$TOOLS/lib/"
        export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$TOOLS/lib
    else
        apt_install libvulkan1
    fi
}

need_node() {
    have npm && return
    have micromamba || fail "install Node.js 20.19 or later, with npm"
    conda_install node nodejs
    PATH=$TOOLS/node/bin:$PATH
}

# Installs the packages of tests/package-lock.json beside it, where Node.js looks for them.
need_node_packages() {
    local folder=$ROOT/tests
    need_node
    [[ $folder/node_modules/.package-lock.json -nt $folder/package-lock.json ]] && return
    say "Installing with npm, in $folder/node_modules: the packages of package.json"
    aside npm ci --prefix "$folder" --ignore-scripts
}

# need_python_packages FOLDER PACKAGE...: puts $TOOLS/FOLDER, a virtual environment with these packages, on PATH.
need_python_packages() {
    local folder=$TOOLS/$1
    shift
    if [[ $(cat "$folder/installed" 2>/dev/null) != "$*" ]]; then
        need_program python3 python3
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
        say "Installing with pip, in $folder: $*"
        python3 -m venv --clear "$folder"
        aside "$folder/bin/pip" install --quiet "$@"
        echo "$*" >"$folder/installed"
    fi
    PATH=$folder/bin:$PATH
}
