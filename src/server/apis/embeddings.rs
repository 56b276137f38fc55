//! OpenAI's `/v1/embeddings` and ollama's `/api/embed`.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    api::Api,
    fields::Fields,
    writer::{Heading, Writer},
};
use crate::{
    engine::{Model, Prompt, Report, Request},
    question::Refusal,
};

/// As OpenAI's.
const MAX_INPUTS: usize = 2048;

#[derive(Deserialize)]
#[serde(untagged)]
enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

pub struct Transcript {
    heading: Heading,
    api: Api,
    is_base64: bool,
    dimensions: usize,
    vectors: Vec<Vec<f32>>,
}

pub fn read(
    mut given: Fields,
    model: &Model,
    heading: Heading,
    api: Api,
) -> Result<(Vec<Request>, Transcript), Refusal> {
    model.embedder()?;
    let input = given.take("input");
    let inputs =
        Vec::<Input>::deserialize(&input).or_else(|_| Input::deserialize(&input).map(|one| vec![one]));
    let inputs = inputs.ok().filter(|inputs| (1..=MAX_INPUTS).contains(&inputs.len()));
    let inputs = inputs.ok_or_else(|| {
        Refusal::invalid(
            "input",
            format!("must be a text or its tokens, or a list of 1 to {MAX_INPUTS} of them"),
        )
    })?;
    let format = given.take("encoding_format");
    if !format.is_null() && format != "float" && format != "base64" {
        return Err(Refusal::invalid("encoding_format", "must be \"float\" or \"base64\""));
    }
    let width = u64::from(model.config.text()?.size("hidden_size")?);
    let dimensions = Some(given.take("dimensions"))
        .filter(|count| !count.is_null())
        .map_or(Some(width), |count| count.as_u64());
    let dimensions = dimensions.filter(|count| (1..=width).contains(count));
    let dimensions = dimensions
        .ok_or_else(|| Refusal::invalid("dimensions", format!("must be from 1 to {width}")))?
        as usize;
    given.ignore(&["model", "user", "keep_alive", "options", "truncate"]);
    if let Some((name, _)) = given.0.iter().find(|(_, value)| !value.is_null()) {
        return Err(Refusal::unsupported(name, "leave it out"));
    }
    let request = |input| {
        let prompt = match input {
            Input::Text(text) => Prompt::Raw(text),
            Input::Tokens(ids) => Prompt::Tokens(ids),
        };
        Request { embeds: true, max_tokens: Some(1), ..Request::new(prompt) }
    };
    let vectors = vec![Vec::new(); inputs.len()];
    Ok((
        inputs.into_iter().map(request).collect(),
        Transcript { heading, api, is_base64: format == "base64", dimensions, vectors },
    ))
}

impl Writer for Transcript {
    fn add_embedding(&mut self, index: usize, mut vector: Vec<f32>) {
        vector.truncate(self.dimensions);
        let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
        self.vectors[index] = vector.iter().map(|value| value / length).collect();
    }

    fn finish(&mut self, reports: &[Report]) -> Vec<Value> {
        let tokens: usize = reports.iter().map(|report| report.prompt_ids.len()).sum();
        if self.api == Api::Ollama {
            return vec![
                json!({"model": self.heading.model, "embeddings": self.vectors, "prompt_eval_count": tokens}),
            ];
        }
        let entry = |(index, vector): (usize, &Vec<f32>)| {
            let embedding = if self.is_base64 {
                STANDARD.encode(bytemuck::cast_slice(vector)).into()
            } else {
                json!(vector)
            };
            json!({"object": "embedding", "index": index, "embedding": embedding})
        };
        let data = Value::from_iter(self.vectors.iter().enumerate().map(entry));
        vec![
            json!({"object": "list", "model": self.heading.model, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}),
        ]
    }
}
