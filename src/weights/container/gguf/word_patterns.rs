//! The pre-tokenizers that GGUF files name. A file does not say how its text is split into words, only which release
//! splits it in the same way. The patterns are those of the releases' own `tokenizer.json`.

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const BAILING: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+";
const SEED: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}\r\n]+|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// This is Tekken with digits in groups of three, counted from the right.
const TEKKEN_GROUPED_DIGITS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const KIMI: &str = concat!(
    r"[\p{Han}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK_V3: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];
const DEEPSEEK_CODER: [&str; 5] =
    [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+", r"\p{N}"];
const BLOOM: &str = r" ?[^(\s|.,!?…。，、।۔،)]+";

/// The BPE tokenizers that spell a space as `▁` and fall back on bytes, as SentencePiece does.
pub const SPACES_AS_MARKS: [&str; 2] = ["sarvam-moe", "gemma4"];

/// How a byte-level tokenizer prepares a text.
#[derive(Clone, Copy, Default)]
pub struct WordPatterns {
    /// Each pattern in turn splits the pieces that the one before has left.
    pub patterns: &'static [&'static str],
    /// Whether a word that is in the vocabulary is taken whole.
    pub ignore_merges: bool,
    /// Whether a text starts with the beginning-of-text token, if the file does not say.
    pub adds_bos: bool,
    /// Whether the text is put into Unicode's normal form C, if the file does not say.
    pub nfc: bool,
}

impl WordPatterns {
    /// Finds the pre-tokenizer that llama.cpp calls `name`.
    pub fn named(name: &str) -> Option<Self> {
        let plain = |patterns: &'static [&'static str]| Self { patterns, ..Self::default() };
        let whole_words = |patterns: &'static [&'static str]| Self { ignore_merges: true, ..plain(patterns) };
        Some(match name {
            "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "midm-2.0" => {
                Self { adds_bos: true, ..whole_words(&[LLAMA3]) }
            }
            "glm4" | "glm5" => whole_words(&[LLAMA3]),
            "dbrx" | "smaug-bpe" | "chatglm-bpe" => plain(&[LLAMA3]),
            "minicpm5" => whole_words(&[r"\p{N}{1,3}", LLAMA3]),
            "qwen2" | "deepseek-r1-qwen" => Self { nfc: true, ..plain(&[QWEN2]) },
            "stablelm2" | "megrez" | "kormo" => plain(&[QWEN2]),
            "qwen35" => Self { nfc: true, ..plain(&[QWEN35]) },
            "bailingmoe" | "bailingmoe2" => plain(&[BAILING]),
            "seed-coder" => plain(&[SEED]),
            "tekken" | "pixtral" => Self { adds_bos: true, ..whole_words(&[TEKKEN]) },
            "tekken-num3" => Self { adds_bos: true, ..whole_words(&[TEKKEN_GROUPED_DIGITS]) },
            "gpt-4o" | "llama4" | "kanana2" => plain(&[GPT4O]),
            "kimi-k2" => plain(&[KIMI]),
            "deepseek-v3" | "joyai-llm" => plain(&DEEPSEEK_V3),
            "deepseek-coder" => plain(&DEEPSEEK_CODER),
            "gpt-2" | "phi-2" | "gigachat" | "a.x-4.0" | "mellum" | "olmo" | "trillion" => plain(&[GPT2]),
            "smollm" | "starcoder" | "refact" | "command-r" | "minerva-7b" => plain(&[r"\p{N}", GPT2]),
            "poro-chat" | "bloom" | "gpt3-finnish" => plain(&[BLOOM]),
            "viking" => plain(&[BLOOM, r"\p{N}"]),
            "default" => plain(&[r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]"]),
            _ => return None,
        })
    }
}
