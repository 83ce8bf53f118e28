# shellcheck shell=bash
# Builds the part of web/package that is written in Rust. Source setup.sh first.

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

# shellcheck disable=SC2154 # `need_targets` sets them.
build_wasm() {
    need_program cc build-essential
    need_targets "$WASM"
    need_wasm_bindgen
    # Every browser with WebGPU has SIMD, which the quantiser gains from.
    aside "${cross_cargo[@]}" rustc --locked --manifest-path "$ROOT/Cargo.toml" --lib --crate-type cdylib \
        --profile web --no-default-features --features web --target "$WASM" -- -C target-feature=+simd128
    aside wasm-bindgen --target web --no-typescript --remove-name-section --out-name bindings \
        --out-dir "$ROOT/web/package/src" "$cross_target/$WASM/web/warpweft.wasm"
    cp "$ROOT"/LICENSE-* "$ROOT/web/package/"
}
