//! `/v1/rerank`, as Cohere's and Jina's.

use serde::{Deserialize, Serialize};

use super::embeddings::{InputUsage, check_count, take_truncation};
use super::json::{Object, StringOr, parse, required};
use super::responder::{new_id, to_json};
use super::unknown_keys::refuse_unknown;
use crate::Result;
use crate::embedding::{Preprocessor, RerankOptions};
use crate::engine::PoolingInput;

#[derive(Debug)]
pub struct RerankRequest {
    query: String,
    documents: Vec<String>,
    options: RerankOptions,
    top_n: Option<usize>,
    returns_documents: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Params {
    #[serde(rename = "model")]
    _model: Option<String>,
    query: Option<String>,
    #[serde(alias = "texts")]
    documents: Option<Vec<StringOr<Document<String>>>>,
    #[serde(alias = "top_k")]
    top_n: Option<usize>,
    return_documents: Option<bool>,
    #[serde(flatten)]
    rest: Object,
}

#[derive(Deserialize, Serialize)]
#[serde(expecting = "an object with `text`")]
struct Document<Text> {
    text: Text,
}

#[derive(Serialize)]
struct Body<'a> {
    id: String,
    object: &'static str,
    model: &'a str,
    results: Vec<Ranked<'a>>,
    usage: InputUsage,
}

#[derive(Serialize)]
struct Ranked<'a> {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document<&'a str>>,
}

impl RerankRequest {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let mut params: Params = parse(body)?;
        let truncate = take_truncation(&mut params.rest)?;
        refuse_unknown(&params.rest)?;
        let documents = required(params.documents, "documents")?;
        check_count(documents.len(), "documents")?;
        let texts = documents.into_iter().map(|(StringOr::String(text) | StringOr::Other(Document { text }))| text);
        Ok(Self {
            query: required(params.query, "query")?,
            documents: texts.collect(),
            options: RerankOptions { truncate },
            // vLLM's clients ask for all with 0.
            top_n: params.top_n.filter(|count| *count > 0),
            returns_documents: params.return_documents.unwrap_or(false),
        })
    }

    pub fn prepare(&self, model: &Preprocessor) -> Result<Vec<PoolingInput>> {
        model.pairs(&self.query, &self.documents, &self.options)
    }

    /// The JSON of the response, with the best document first. `scores` are in the order of the documents.
    pub fn response(&self, model: &str, scores: &[f32], tokens: usize) -> String {
        let scored = scores.iter().zip(&self.documents).enumerate().map(|(index, (score, text))| Ranked {
            index,
            relevance_score: *score,
            document: self.returns_documents.then_some(Document { text: text.as_str() }),
        });
        let mut results: Vec<Ranked> = scored.collect();
        results.sort_by(|left, right| right.relevance_score.total_cmp(&left.relevance_score));
        results.truncate(self.top_n.unwrap_or(usize::MAX));
        to_json(&Body { id: new_id("rerank-"), object: "list", model, results, usage: InputUsage::new(tokens) })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_best_documents_come_first_with_their_places() {
        let body = json!({"query": "q", "documents": ["a", {"text": "b"}, "c"], "top_n": 2, "return_documents": true});
        let request = RerankRequest::parse(body.to_string().as_bytes()).unwrap();
        let response: Value = request.response("m", &[0.25, 0.5, 0.25], 9).parse().unwrap();
        let ranked = |index, score, text| json!({"index": index, "relevance_score": score, "document": {"text": text}});
        assert_eq!(response["results"], json!([ranked(1, 0.5, "b"), ranked(0, 0.25, "a")]));
    }
}
