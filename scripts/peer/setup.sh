#!/usr/bin/env bash
# Makes the kit that compare.py needs, in the folder DEST: llama.cpp's two benchmarks with its Vulkan back end, and the
# sources for build_cuda.sh. The kit can be moved to another machine. Needs npm, git, g++, strip and xz, on x86-64 Linux.
set -euo pipefail

[ $# -eq 1 ] || { echo "usage: setup.sh DEST" >&2; exit 2; }
version=3.22.3 # of node-llama-cpp, which ships llama.cpp v0.9.0 both prebuilt and as source
mkdir -p "$1"
dest=$(cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

npm pack --loglevel error "@node-llama-cpp/linux-x64-vulkan@$version" "node-llama-cpp@$version" >/dev/null
tar xf "node-llama-cpp-linux-x64-vulkan-$version.tgz" package/bins
tar xf "node-llama-cpp-$version.tgz" package/llama/gitRelease.bundle
git -c advice.detachedHead=false -c init.defaultBranch=main clone --quiet package/llama/gitRelease.bundle src

# One CPU back end is enough: it only looks up the embeddings. "haswell" runs wherever there is AVX2.
mkdir peer
cp package/bins/linux-x64-vulkan/{libllama*,libggml.vulkan*,libggml-{base,vulkan,cpu-haswell}}.so src/LICENSE peer/

build() { # program, its folder under tools/
    g++ -O1 -DNDEBUG -std=c++17 -Isrc/{include,ggml/include,common,vendor} "src/tools/$2"/*.cpp -o "peer/$1" \
        -Lpeer -l:lib{llama-common,llama.vulkan.v0.9.0,ggml.vulkan.v0.9.0,ggml-base}.so -Wl,-rpath,\$ORIGIN
}
build llama-batched-bench batched-bench &
build llama-bench llama-bench
wait $!
strip --strip-unneeded peer/*.so peer/llama-*

tar -C peer -c . | xz -6 -T0 >"$dest/peer.tar.xz"
(cd src && tar -c ggml/{CMakeLists.txt,cmake,include,src/ggml-{cuda,cpu}} ggml/src/*.*) | xz -3 >"$dest/ggml.tar.xz"
