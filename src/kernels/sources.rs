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
    "noise" "lib/grid" "lib/random"
}
