//! The ways in which models write a call.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallFormat {
    /// Empty if a call is the whole reply.
    pub open: &'static str,
    pub close: &'static str,
    pub body: Body,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Body {
    Tagged(&'static Tags),
    /// `{"name": …, key: {…}}`
    Object {
        key: &'static str,
    },
    /// `[{"name": …, "arguments": {…}}, …]`
    List,
}

/// What stands before and after each part, with the line breaks that the model writes. Strings are bare and other
/// values are JSON, so only the tool's schema tells `10` from `"10"`.
#[derive(Debug, PartialEq)]
pub struct Tags {
    pub name: [&'static str; 2],
    pub key: [&'static str; 2],
    pub value: [&'static str; 2],
    pub end: &'static str,
}

const XML: Tags = Tags {
    name: ["\n<function=", ">\n"],
    key: ["<parameter=", ">"],
    value: ["\n", "\n</parameter>\n"],
    end: "</function>\n",
};
const PAIRS: Tags =
    Tags { name: ["", ""], key: ["<arg_key>", "</arg_key>"], value: ["<arg_value>", "</arg_value>"], end: "" };

impl CallFormat {
    /// Of Qwen and Ricursive.
    pub const HERMES: Self =
        Self { open: "<tool_call>", close: "</tool_call>", body: Body::Object { key: "arguments" } };
    pub const ZAYA: Self = Self { open: "<zyphra_tool_call>", close: "</zyphra_tool_call>", body: Body::Tagged(&XML) };
    pub const NEMOTRON_3: Self = Self { body: Body::Tagged(&XML), ..Self::HERMES };
    pub const NEMOTRON_2: Self = Self { open: "<TOOLCALL>", close: "</TOOLCALL>", body: Body::List };
    /// Of Sarvam too.
    pub const GLM: Self = Self { body: Body::Tagged(&PAIRS), ..Self::HERMES };
    pub const LLAMA: Self = Self { open: "", close: "", body: Body::Object { key: "parameters" } };

    /// The format in which a template writes earlier calls. `None` if it does not show the model its tools.
    pub fn of_template(source: &str) -> Option<Self> {
        let signs = [
            (Self::ZAYA.open, Self::ZAYA),
            (Self::NEMOTRON_2.open, Self::NEMOTRON_2),
            ("<parameter=", Self::NEMOTRON_3),
            ("<arg_key>", Self::GLM),
            (Self::HERMES.open, Self::HERMES),
            ("\"parameters\": ", Self::LLAMA),
        ];
        signs.into_iter().find(|(sign, _)| source.contains(sign)).map(|(_, format)| format)
    }

    /// Whether `token` is a tag of any format. Some tokenizers count those as special.
    pub fn is_tag(token: &str) -> bool {
        let outer = [Self::HERMES, Self::ZAYA, Self::NEMOTRON_2].map(|format| [format.open, format.close]);
        outer.iter().chain([&PAIRS.key, &PAIRS.value]).any(|tags| tags.contains(&token))
    }

    /// These models may go from their reasoning straight to a call.
    pub fn ends_reasoning(&self) -> Option<&'static str> {
        (self.body == Body::Tagged(&XML)).then_some(self.open)
    }
}
