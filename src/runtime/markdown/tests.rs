use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::chat::testing::seeded;

/// Writes spans with their styles as tags, such as `‹b:bold›`.
fn tagged(spans: &[Span]) -> String {
    let tag = |span: &Span| {
        let flags = [span.is_bold, span.is_italic, span.is_struck, span.is_code, span.is_math, span.link.is_some()];
        let letters: String =
            flags.iter().zip("biscma".chars()).filter(|(is_set, _)| **is_set).map(|it| it.1).collect();
        if letters.is_empty() { span.text.clone() } else { format!("‹{letters}:{}›", span.text) }
    };
    spans.iter().map(tag).collect()
}

fn outline(blocks: &[Block]) -> String {
    let one = |block: &Block| match block {
        Block::Paragraph { spans, .. } => tagged(spans),
        Block::Heading { level, spans, .. } => format!("‹h{level}:{}›", tagged(spans)),
        Block::Code { language, code } => format!("‹code {language}:{code}›"),
        Block::Math { source } => format!("‹math:{source}›"),
        Block::Quote { blocks, .. } => format!("‹quote:{}›", outline(blocks)),
        Block::List { items, .. } => items.iter().map(|item| format!("‹item:{}›", outline(&item.blocks))).collect(),
        Block::Table { rows, .. } => rows.iter().flatten().map(|cell| format!("‹cell:{}›", tagged(cell))).collect(),
        Block::Rule => "‹rule›".into(),
    };
    blocks.iter().map(one).collect::<Vec<_>>().join("¶")
}

fn assert_outlines(cases: &[(&str, &str)]) {
    let got = cases.iter().map(|(text, expected)| (text, outline(&parse(text)), expected));
    let wrong: Vec<_> = got.filter(|(_, got, expected)| got != *expected).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn arithmetic_paths_prices_and_html_are_as_written() {
    let texts = [
        "(2+3)*(4+5)*(6+7)",
        "2*3*4 and 2 * 3 * 4 and a*b*c and 2*π*r and 3*-1*-2",
        "x**2 + y**2 = (a)**(b)**(c)",
        "体积=长*宽*高",
        "x^* and y^*, A* and B*, *p = a*b",
        r"\|x\|_2 + \|y\|_2, \{a\}, 1 \\ 2, a_{i}_{j}",
        "12\n+ 34\n=\n46",
        ">= 5",
        r"C:\Users\me\.ssh\_old and \\server\share\_a_ and .\_build\*.obj",
        "C:\\dir\\\nnext",
        "__init__.py, __main__, pkg/__init__.py, _config_.yml, a/_b_/c, snake_case_name",
        "*.txt, *.*, src/**/*.rs, a/*/b/*/c, .*x.*, /* c */",
        "~/a and ~/b, 5~10 or 20~30",
        "$5 and $10, $5-$10, 5$ or 6$, 5 $ or 6 $, US$5/US$6, $$ or $$$",
        "$HOME/$USER, ${a}${b}, $(pwd)/$(id)",
        r"a[i](x), [a](file:///b), [c](javascript:d), a\[0\], \d+\.\d+",
        "[1]: a source",
        "<img src=x onerror=alert(1)> a Vec<T> b <br>",
        "<script>\nx\n</script>",
        "def f():\n    pass",
    ];
    assert_outlines(&texts.map(|text| (text, text)));
}

#[test]
fn emphasis_is_still_emphasis() {
    assert_outlines(&[
        ("*a* **b** ***c*** _d_ __e f__ ~~g~~ `*h*`", "‹i:a› ‹b:b› ‹bi:c› ‹i:d› ‹b:e f› ‹s:g› ‹c:*h*›"),
        ("**S**mart, **A**/**B**, (*c*), **2*3*4**", "‹b:S›mart, ‹b:A›/‹b:B›, (‹i:c›), ‹b:2*3*4›"),
        ("**a *b* c** and *d **e***", "‹b:a ›‹bi:b›‹b: c› and ‹i:d ›‹bi:e›"),
        ("**注意：**这是重点。用**Python**写*代码*。", "‹b:注意：›这是重点。用‹b:Python›写‹i:代码›。"),
        (r"**C:\dir\** costs **$5** or **$x$**", r"‹b:C:\dir\› costs ‹b:$5› or ‹bm:x›"),
        (r"\*a\* max\_tokens \$5", "*a* max_tokens $5"),
        ("* a\n* *b*\n\n***\n\nT\n===", "‹item:a›‹item:‹i:b››¶‹rule›¶‹h1:T›"),
    ]);
}

#[test]
fn formulas_keep_every_character() {
    assert_outlines(&[
        (
            r"$x^*$ and $y^*$, \(\|x\|_2\), $ a + b $, the $n$th",
            r"‹m:x^*› and ‹m:y^*›, ‹m:\|x\|_2›, ‹m:a + b›, the ‹m:n›th",
        ),
        ("\\[\na \\\\[2pt]\n- 3x\n=\n\nb\n\\]\nso", "‹math:a \\\\[2pt]\n- 3x\n=\n\nb›¶so"),
        ("Then \\[ a\n- 3x\n=\nb \\] holds", "Then¶‹math:a\n- 3x\n=\nb›¶holds"),
        ("$$\na\n+ b $$\n\n# c", "‹math:a\n+ b›¶‹h1:c›"),
        ("1. x\n   $$\n   a\n   $$\n2. y", "‹item:x¶‹math:a››‹item:y›"),
        ("> $$\n> a\n> $$", "‹quote:‹math:a››"),
        ("\\[\na\n- 3x", "‹math:a\n- 3x›"),
        ("`$a$` costs $5, or ($x$)", "‹c:$a$› costs $5, or (‹m:x›)"),
    ]);
}

#[test]
fn code_blocks_hold_their_code() {
    let cases = [
        ("```rust\nlet a = *b * $c$;", "‹code rust:let a = *b * $c$;›"),
        ("```md\na\n```py\nb\n```\nc\n```\nd", "‹code md:a\n```py\nb\n```\nc›¶d"),
        ("````\n```\na\n```\n````", "‹code :```\na\n```›"),
        ("1. a\n   ```py\nif b:\n    c\n```\n2. d", "‹item:a¶‹code py:if b:\n    c››‹item:d›"),
        ("- ```\n  a\n\n    b\n  ```", "‹item:‹code :a\n\n  b››"),
        ("> ```\n> a\n>\n> b\n\nc", "‹quote:‹code :a\n\nb››¶c"),
    ];
    assert_outlines(&cases);
    for (text, expected) in cases {
        assert_eq!(outline(&parse(&(with_closed_fences(text) + "\n\nend"))), format!("{expected}¶end"));
    }
}

#[test]
fn addresses_end_where_the_sentence_goes_on() {
    assert_outlines(&[
        ("见https://a.cn/b，**好**", "见‹a:https://a.cn/b›，‹b:好›"),
        ("https://a.in/b। https://a.cn获取", "‹a:https://a.in/b›। ‹a:https://a.cn›获取"),
        ("(https://a.org/_b_/c_(d)). http://", "(‹a:https://a.org/_b_/c_(d)›). http://"),
        ("[a](https://b) ![](https://c/d.png) <https://e>", "‹a:a› ‹a:https://c/d.png› ‹a:https://e›"),
    ]);
}

#[test]
fn tables_lose_no_cell() {
    assert_outlines(&[
        ("|a|b|\n|-|-|\n|1<br>2|`x|y`|", "‹cell:a›‹cell:b›‹cell:1\n2›‹cell:‹c:x|y››"),
        ("|a|b|\n|-|-|\n|$|x|$|c\\|d|\n|1|2|3|", "‹cell:a›‹cell:b›‹cell:‹m:|x|››‹cell:c|d›‹cell:1›‹cell:2|3›"),
    ]);
}

#[test]
fn the_tree_has_numbers_tasks_alignments_and_directions() {
    let paragraph = |direction, text| json!({"type": "paragraph", "direction": direction, "spans": [{"text": text}]});
    let tree = json!(parse("3. [x] a\n3. b\n\n> Python هي لغة\n\n|**א**|ב|\n|:-:|-|"));
    let items = json!([
        {"checked": true, "blocks": [paragraph("ltr", "a")]},
        {"checked": null, "blocks": [paragraph("ltr", "b")]},
    ]);
    let rows = json!([[[{"text": "א", "bold": true}], [{"text": "ב"}]]]);
    let expected = json!([
        {"type": "list", "direction": "ltr", "start": 3, "items": items},
        {"type": "quote", "direction": "rtl", "blocks": [paragraph("rtl", "Python هي لغة")]},
        {"type": "table", "direction": "rtl", "alignments": ["center", null], "rows": rows},
    ]);
    assert_eq!(tree, expected);
}

/// At this size a quadratic pass would take minutes.
#[test]
fn long_runs_and_deep_nesting_are_no_danger() {
    for unit in [">", "- ", "*a ", "**a", "[", "\\(", "\\[\n", "$a ", "\\_", "__a", "` ``", "http://", "```a\n", "|-"] {
        let shown = outline(&parse(&(unit.repeat(50_000) + "क")));
        assert!(shown.contains('क'), "{unit}");
        assert!(shown.matches("‹quote").count() + shown.matches("‹item").count() <= 12, "{unit}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_letter_of_any_text_is_lost(text in r"(क|[ \n*_~#><$|\\\[\]():`-]|\n\n|1\. |- |\n\|-\|\n|\n```\n){0,40}") {
        // Words after the first on a fence's line are not the text's.
        prop_assume!(!text.lines().any(|line| line.contains('क') && (line.contains("```") || line.contains("~~~"))));
        prop_assert_eq!(outline(&parse(&text)).matches('क').count(), text.matches('क').count());
    }

    #[test]
    fn arithmetic_is_as_written(text in r"so [0-9a-z]((\*|\*\*| \* |[-+/^=<>])([0-9a-z]{1,2}|\([a-z][-+*][0-9]\))){1,8}") {
        prop_assert_eq!(outline(&parse(&text)), text);
    }

    #[test]
    fn paths_are_as_written(text in r"((C:|\\\\a|\.)(\\[._$]{0,2}[a-z]{1,2}_{0,2}){1,4} |~?(/[._]{0,2}[a-z]_{0,2}){1,4} ){1,3}end") {
        prop_assert_eq!(outline(&parse(&text)), text);
    }

    #[test]
    fn a_formula_is_as_written(source in r"x([a-z*_|<>&#~=+ -]|\n|\\\\|\\[a-z|{]){0,20}y", kind in 0..2_usize) {
        let (opening, closing) = [("$$", "$$"), ("\\[", "\\]")][kind];
        prop_assert_eq!(parse(&format!("{opening}\n{source}{closing}")), [Block::Math { source }]);
    }
}
