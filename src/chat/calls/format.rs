//! The formats in which model families write a tool call.

/// Gemma 4 puts a string between two of these, and escapes nothing in it.
pub const RAW_QUOTE: &str = "<|\"|>";
/// Gemma 4 writes this before a function's name.
pub const NAME_PREFIX: &str = "call:";
/// Mistral writes this before the arguments.
pub const ARGUMENTS_TAG: &str = "[ARGS]";
/// Mistral's older models write this and an id after a function's name.
pub const CALL_ID_TAG: &str = "[CALL_ID]";

/// How one family writes a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallFormat {
    /// The tag before a call. It is empty in a format where the call is the whole reply or a whole message.
    pub open: &'static str,
    /// The tag after a call. It is empty if `open` is, and in Mistral's formats.
    pub close: &'static str,
    pub body: Body,
}

/// What stands between the opening and the closing tag.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    /// Each argument has tags of its own.
    Tagged(&'static Tags),
    /// The body is `{"name": …, ARGUMENTS_KEY: {…}}`.
    Object { arguments_key: &'static str },
    /// The body is `[{"name": …, "arguments": {…}}, …]`.
    List,
    /// The body is `NAME[ARGS]{…}`.
    NameAndJson,
    /// The body is `call:NAME{KEY:VALUE,…}`, with bare keys and with strings between two [`RAW_QUOTE`]s.
    BareKeys,
    /// The call is a message of its own, whose header has the name and whose body is the JSON of the arguments.
    Harmony,
}

/// The tags around each part of a call. A tag that the format lacks is empty.
///
/// Strings are written bare and other values as JSON, so only the tool's schema tells `10` from `"10"`.
#[derive(Debug, PartialEq)]
pub struct Tags {
    pub name_open: &'static str,
    pub name_close: &'static str,
    pub key_open: &'static str,
    pub key_close: &'static str,
    pub value_open: &'static str,
    pub value_close: &'static str,
    /// The tag after the last argument.
    pub function_close: &'static str,
    /// Whether tags and values stand on lines of their own. Those line breaks are no part of a value.
    pub has_line_breaks: bool,
}

impl Tags {
    /// The tags of `<function=NAME><parameter=KEY>VALUE</parameter></function>`.
    pub const XML: Self = Self {
        name_open: "<function=",
        name_close: ">",
        key_open: "<parameter=",
        key_close: ">",
        value_open: "",
        value_close: "</parameter>",
        function_close: "</function>",
        has_line_breaks: true,
    };

    /// The tags of `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`.
    pub const PAIRS: Self = Self {
        name_open: "",
        name_close: "",
        key_open: "<arg_key>",
        key_close: "</arg_key>",
        value_open: "<arg_value>",
        value_close: "</arg_value>",
        function_close: "",
        has_line_breaks: false,
    };
}

impl CallFormat {
    /// Qwen and Ricursive write this format, and so does a model that gets the fallback tool prompt.
    pub const HERMES: Self =
        Self { open: "<tool_call>", close: "</tool_call>", body: Body::Object { arguments_key: "arguments" } };
    pub const ZAYA: Self =
        Self { open: "<zyphra_tool_call>", close: "</zyphra_tool_call>", body: Body::Tagged(&Tags::XML) };
    /// Qwen3.5 writes this format too.
    pub const NEMOTRON_3: Self = Self { body: Body::Tagged(&Tags::XML), ..Self::HERMES };
    pub const NEMOTRON_2: Self = Self { open: "<TOOLCALL>", close: "</TOOLCALL>", body: Body::List };
    /// GLM and Sarvam write this format.
    pub const GLM: Self = Self { body: Body::Tagged(&Tags::PAIRS), ..Self::HERMES };
    pub const LLAMA: Self = Self { open: "", close: "", body: Body::Object { arguments_key: "parameters" } };
    pub const GEMMA_4: Self = Self { open: "<|tool_call>", close: "<tool_call|>", body: Body::BareKeys };
    pub const HARMONY: Self = Self { open: "", close: "", body: Body::Harmony };
    pub const MISTRAL: Self = Self { open: "[TOOL_CALLS]", close: "", body: Body::NameAndJson };
    /// Mistral 7B and Mistral NeMo write this format.
    pub const MISTRAL_LIST: Self = Self { body: Body::List, ..Self::MISTRAL };

    /// The format in which a template writes earlier calls, or `None` if it does not show the model its tools.
    pub fn of_template(source: &str) -> Option<Self> {
        let signs = [
            ("<|channel|>final<|message|>", Self::HARMONY),
            (Self::GEMMA_4.open, Self::GEMMA_4),
            (ARGUMENTS_TAG, Self::MISTRAL),
            (Self::MISTRAL_LIST.open, Self::MISTRAL_LIST),
            (Self::ZAYA.open, Self::ZAYA),
            (Self::NEMOTRON_2.open, Self::NEMOTRON_2),
            (Tags::XML.key_open, Self::NEMOTRON_3),
            (Tags::PAIRS.key_open, Self::GLM),
            (Self::HERMES.open, Self::HERMES),
            ("\"parameters\": ", Self::LLAMA),
        ];
        signs.into_iter().find(|(sign, _)| source.contains(sign)).map(|(_, format)| format)
    }

    /// Whether `token` is a tag of any format. Some tokenizers count those as special tokens.
    pub fn is_tag(token: &str) -> bool {
        let is_outer = |format: &Self| [format.open, format.close].contains(&token);
        let is_inner = |tags: &Tags| {
            let Tags { name_open, key_open, key_close, value_open, value_close, function_close, .. } = *tags;
            [name_open, key_open, key_close, value_open, value_close, function_close].contains(&token)
        };
        !token.is_empty()
            && ([Self::HERMES, Self::ZAYA, Self::NEMOTRON_2, Self::GEMMA_4, Self::MISTRAL].iter().any(is_outer)
                || [Tags::XML, Tags::PAIRS].iter().any(is_inner)
                || [RAW_QUOTE, ARGUMENTS_TAG, CALL_ID_TAG].contains(&token))
    }

    /// The tokens that end a turn in this format. A checkpoint's `config.json` often lacks some of them.
    pub fn end_tokens(&self) -> &'static [&'static str] {
        match self.body {
            // The model itself opens the first result, after its last call.
            Body::BareKeys => &["<eos>", "<turn|>", "<|tool_response>"],
            Body::Harmony => &["<|return|>", "<|call|>", "<|endoftext|>"],
            _ => &[],
        }
    }

    /// Whether a turn may have several calls. Llama's templates refuse a message that has more than one, and in Harmony
    /// a call ends the turn.
    pub fn allows_parallel_calls(&self) -> bool {
        !self.open.is_empty()
    }
}
