//! Which of the GGUF models in a folder or a repository to propose.

use crate::ModelChoice;

/// Proposes one of several GGUF models by their sizes alone: the finest, up to 8 bits, that leaves room for a chat, or
/// else the smallest that fits at all. Without a budget it is the Q4_K_M, or else the smallest.
pub fn propose_file(choices: &[ModelChoice], budget: Option<u64>) -> Option<&ModelChoice> {
    let supported: Vec<&ModelChoice> = choices.iter().filter(|choice| choice.is_supported).collect();
    let named = |name: &str| supported.iter().copied().find(|choice| choice.quantisation.as_deref() == Some(name));
    let Some(budget) = budget else { return named("Q4_K_M").or(supported.first().copied()) };
    let largest = named("Q8_0").map_or(u64::MAX, |choice| choice.bytes);
    // This much beside the weights holds the scratch memory and about the wanted context, in models of every size.
    let room = |bytes: u64| bytes / 10 + (bytes / 2).min(1_500_000_000);
    let roomy = supported.iter().rfind(|it| it.bytes <= largest && it.bytes.saturating_add(room(it.bytes)) <= budget);
    roomy.or(supported.first().filter(|smallest| smallest.bytes < budget)).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proposes_the_finest_gguf_file_that_leaves_room() {
        let choices =
            [("Q2_K", 3.2), ("Q3_K_M", 4.0), ("Q4_K_M", 4.9), ("Q8_0", 8.5), ("F16", 16.1)].map(|(name, gigabytes)| {
                let bytes = (gigabytes * 1e9) as u64;
                ModelChoice { name: name.into(), quantisation: Some(name.into()), bytes, is_supported: name != "Q2_K" }
            });
        let proposal =
            |gigabytes: Option<u64>| propose_file(&choices, gigabytes.map(|it| it * 1_000_000_000)).map(|it| &*it.name);
        let expected = [Some("Q4_K_M"), Some("Q8_0"), Some("Q4_K_M"), Some("Q3_K_M"), None];
        assert_eq!([None, Some(80), Some(8), Some(5), Some(4)].map(proposal), expected);
    }
}
