# shellcheck shell=bash
# Builds what web/ needs beside its sources. Source setup.sh first.

KATEX=katex@0.19.6

# The program must have the version of the crate, which Cargo.toml pins.
need_wasm_bindgen() {
    local version
    version=$(sed -n 's/^wasm-bindgen = { version = "=\([0-9.]*\)".*/\1/p' "$ROOT/Cargo.toml")
    PATH=$TOOLS/wasm-bindgen/bin:$PATH
    [[ $(wasm-bindgen --version 2>/dev/null) == "wasm-bindgen $version" ]] && return
    say "Installing with cargo, in $TOOLS/wasm-bindgen: wasm-bindgen-cli $version"
    # Unoptimised, it builds in a third of the time and still runs in seconds.
    aside env -u CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG=false cargo install wasm-bindgen-cli --version "$version" \
        --bin wasm-bindgen --no-default-features --debug --root "$TOOLS/wasm-bindgen"
}

# bind MODULE FOLDER NAME OPTION...: writes NAME.js and NAME_bg.wasm.
# shellcheck disable=SC2154 # `need_targets` sets it.
bind() {
    aside wasm-bindgen --target web --no-typescript --remove-name-section --out-dir "$ROOT/$2" --out-name "$3" \
        "${@:4}" "$cross_target/$WASM/web/$1.wasm"
}

# shellcheck disable=SC2154 # `need_targets` sets it.
build_wasm() {
    need_program cc build-essential
    need_targets "$WASM"
    need_wasm_bindgen
    local options=(--locked --manifest-path "$ROOT/Cargo.toml" --profile web --target "$WASM")
    # Every browser with WebGPU has SIMD, which the quantiser gains from.
    aside "${cross_cargo[@]}" rustc "${options[@]}" --lib --crate-type cdylib --no-default-features --features web \
        -- -C target-feature=+simd128
    aside "${cross_cargo[@]}" build "${options[@]}" --package warpweft-wasm
    bind warpweft web/package/src bindings
    bind grammar web/package/src grammar-module --experimental-reset-state-function
    bind pdf web/page pdf-module
    cp "$ROOT"/LICENSE-* "$ROOT/web/package/"
}

# The page typesets formulas with KaTeX, which it serves itself.
need_katex() {
    local folder=$ROOT/web/page/katex work
    [[ -f $folder/$KATEX ]] && return
    work=$(mktemp -d)
    aside npm pack --loglevel error --pack-destination "$work" "$KATEX"
    tar -C "$work" -xf "$work"/*.tgz
    rm -rf "$folder" && mkdir -p "$folder/fonts"
    cp "$work"/package/{LICENSE,dist/katex.min.js,dist/katex.min.css} "$folder"
    cp "$work"/package/dist/fonts/*.woff2 "$folder/fonts"
    touch "$folder/$KATEX"
    rm -rf "$work"
}

build_site() {
    build_wasm
    need_node
    need_katex
    node "$ROOT/scripts/lib/list-site-files.js" "$ROOT/web"
}
