// TEMPORARY
pub fn tune(name: &str, default: u32) -> u32 {
    std::env::var(format!("WW_{name}")).ok().and_then(|value| value.parse().ok()).unwrap_or(default)
}
pub fn shader(path: &str) -> Option<&'static str> {
    let text = std::fs::read_to_string(format!("{}/{path}.wgsl", std::env::var("WW_SHADERS").ok()?)).ok()?;
    Some(text.leak())
}
