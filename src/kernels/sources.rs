//! The WGSL files, built into the binary.

macro_rules! shaders {
    ($($path:literal)*) => {
        /// The text of `shaders/{path}.wgsl`.
        pub fn library(path: &str) -> Option<&'static str> {
            match path {
                $($path => Some(include_str!(concat!("../../shaders/", $path, ".wgsl"))),)*
                _ => None,
            }
        }
    };
}

shaders! {
    "accept" "attend" "attend_combine" "attend_cooperative" "attend_short" "candidates" "choose_adapters"
    "convolve_block" "convolve_heads" "copy" "copy_within" "embed" "finish" "index_place" "index_score" "index_select"
    "judge" "logprobs" "mamba_convolve" "mamba_gate" "mamba_overlap" "mamba_scan" "mamba_step" "merge" "mix" "noise"
    "place_heads" "place_latent" "prepare" "product_batch" "product_cooperative" "product_few" "product_many"
    "product_several" "route_linear" "route_mlp" "sample_pick" "sample_scan" "sandwich" "sort_choices" "splice"
    "split_queries" "spread" "unfold_heads" "walk" "formats/bf16" "formats/f16" "formats/f32" "formats/fp8"
    "formats/nvfp4" "formats/q4" "formats/q8" "lib/attention" "lib/bytes" "lib/cache" "lib/choices" "lib/encoding"
    "lib/epilogue" "lib/fragments" "lib/grid" "lib/index" "lib/inputs" "lib/law" "lib/loads" "lib/mamba" "lib/maths"
    "lib/mixture" "lib/pack" "lib/placement" "lib/race" "lib/random" "lib/ranking" "lib/reduce" "lib/rotation"
    "lib/shares" "lib/step" "lib/weights"
}
